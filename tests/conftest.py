import gc
import os
import sys
import tempfile

# These must be set before JAX and the package are imported.
os.environ["JAX_PLATFORMS"] = os.environ.get("CAPTION_JAX_TEST_PLATFORM", "cpu")
os.environ["XLA_FLAGS"] = (
    "--xla_force_host_platform_device_count=4 --xla_backend_optimization_level=0"
    if os.environ["JAX_PLATFORMS"] == "cpu"
    # Several tests compare two runs bit for bit.
    else "--xla_gpu_deterministic_ops=true"
)
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
# The tests' own reference computations need exact float32 too.
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "float32"
# transformers downloads without `common.hub`, which limits this timeout to a value that the HTTP client accepts.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 10)), 86_400))
_cache = tempfile.TemporaryDirectory(prefix="caption-jax-tests-")
os.environ["CAPTION_JAX_CACHE"] = _cache.name
# The workers of pytest-xdist inherit their controller's directory, so that each program is compiled once.
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{_cache.name}/compiled"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

import jax  # noqa: E402
import jaxtyping  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

# The axis names in these signatures are checked on every call. NumPy arrays count as arrays.
jaxtyping.Array = jaxtyping.Array | np.ndarray
jaxtyping.install_import_hook(["caption_jax.models", "caption_jax.decoding", "caption_jax.ops"], "beartype.beartype")

from support import QUICK_RUN  # noqa: E402

import caption_jax  # noqa: E402
from caption_jax import cli  # noqa: E402
from caption_jax.data import shapes  # noqa: E402
from caption_jax.runtime.compilation import configure_process  # noqa: E402

configure_process()
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_runtest_teardown(item, nextitem):
    # JAX's in-memory caches would otherwise keep every test's executables and constants alive.
    if nextitem and nextitem.path.parent != item.path.parent:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    return shapes.generate(tmp_path_factory.mktemp("scenes"), {"train": 40, "val": 7, "test": 7})


@pytest.fixture(scope="session")
def trained(scenes, tmp_path_factory):
    """A finished run of two epochs, and its result. Tests that change it work on a copy."""
    run = tmp_path_factory.mktemp("trained") / "run"
    return run, caption_jax.train("sat_hard", scenes, run, overrides=QUICK_RUN)


@pytest.fixture
def run_command(monkeypatch, capsys):
    def invoke_main(*arguments):
        monkeypatch.setattr(sys, "argv", ["caption-jax", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return invoke_main
