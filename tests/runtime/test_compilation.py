"""The persistent compilation cache."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from caption_jax.runtime import compilation

PROGRAM = """
import sys, jax
from caption_jax.runtime import compilation
compilation.MAX_CACHE_BYTES = int(sys.argv[1])
compilation.configure_process()
for size in range(1, int(sys.argv[2]) + 1):
    print(compilation.compile_function(lambda: jax.numpy.arange(size).sum())())
"""


def run_program(cache_directory, max_bytes, function_count):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    command = [sys.executable, "-c", PROGRAM, str(max_bytes), str(function_count)]
    environment["CAPTION_JAX_CACHE"] = str(cache_directory)
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)


@pytest.mark.slow
def test_cache_replaces_a_truncated_entry_and_stays_within_its_limit(tmp_path):
    run_program(tmp_path, 10**8, 1)
    [entry] = tmp_path.glob("compiled/*-cache")
    size = entry.stat().st_size
    entry.write_bytes(entry.read_bytes()[: size // 2])
    process = run_program(tmp_path, 10**8, 1)
    assert process.stdout == "0\n" and "cache" not in process.stderr
    assert entry.stat().st_size > 0.9 * size

    assert run_program(tmp_path, 4 * size, 12).stdout.split()[-1] == "66"
    sizes = [path.stat().st_size for path in tmp_path.glob("compiled/*-cache")]
    assert len(sizes) < 12 and 0 < sum(sizes) <= 4 * size


@pytest.mark.parametrize(("backend", "has_cache"), [("gpu", False), ("tpu", True)])
def test_gpu_hosts_get_no_private_compilation_cache(monkeypatch, backend, has_cache):
    values = {"jax_compilation_cache_dir": None, "jax_compilation_cache_max_size": -1}
    mock_jax = SimpleNamespace(
        config=SimpleNamespace(values=values, update=values.__setitem__),
        distributed=SimpleNamespace(is_initialized=lambda: True),
        default_backend=lambda: backend,
    )
    monkeypatch.setattr(compilation, "jax", mock_jax)
    monkeypatch.setattr(compilation, "remove_incomplete_entries", lambda directory: None)
    compilation.configure_process.__wrapped__()
    assert bool(values["jax_compilation_cache_dir"]) == has_cache
