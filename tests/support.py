"""Tiny models and data for the tests, and the marks of those that need more than a fresh machine has."""

import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import caption_jax
from caption_jax.data.batches import Batch
from caption_jax.models import LSTMP, SCACNN, AoANet, ShowAttendTell, Transformer, UpDown
from caption_jax.storage.checkpoints import Checkpoints
from caption_jax.storage.run_directory import RunDirectory

DATA_DIRECTORY = Path(os.environ.get("CAPTION_JAX_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")

needs_data = pytest.mark.skipif(not DATA_DIRECTORY.is_dir(), reason="needs the real data sets in CAPTION_JAX_TEST_DATA")
needs_java = pytest.mark.skipif(not shutil.which("java"), reason="needs Java")
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
needs_download = pytest.mark.skipif(
    not os.environ.get("CAPTION_JAX_TEST_DOWNLOADS"), reason="downloads weights; set CAPTION_JAX_TEST_DOWNLOADS=1"
)

QUICK_RUN = {
    "encoder": "pixels",
    "precision": "float32",
    "epochs": 2,
    "warm_epochs": 0,
    "batch_size": 8,
    # Each bucket is compiled separately, which is most of the time of a test.
    "length_buckets": 1,
    "meteor": False,
    "log_every": 1,
    "optimizer.learning_rate": 0.02,
    "decode.beam": 3,
    "decode.max_length": 14,
    **{f"model.{name}_width": 16 for name in ("feature", "word", "state", "attention")},
}

QUICK_MATCHING = {
    **{key: QUICK_RUN[key] for key in ("encoder", "precision", "epochs", "batch_size", "length_buckets", "log_every")},
    "text_encoder": "words",
    "model.width": 16,
    "model.heads": 2,
    "model.views": 2,
    "model.summary_width": 4,
}


def require_module(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


def start_command(*arguments, settings=None, prefix=(), **environment):
    """Start `caption-jax` in a subprocess."""
    pairs = [word for key, value in (settings or {}).items() for word in ("--set", f"{key}={value}")]
    command = [*prefix, sys.executable, "-m", "caption_jax", *map(str, arguments), *pairs]
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def run_optimized_python(*arguments):
    """Return the output of a process with one device and XLA's optimizations, which pretrained models need."""
    command, environment = [sys.executable, *map(str, arguments)], os.environ | {"XLA_FLAGS": ""}
    return subprocess.check_output(command, text=True, env=environment)


def wait_until(condition, *processes):
    while not condition():
        for process in processes:
            assert process.poll() is None, process.communicate()
        time.sleep(0.005)


def read_log_entries(run, split):
    lines = [line for line in caption_jax.metrics(run) if line["split"] == split]
    return [{key: value for key, value in line.items() if key != "steps_per_second"} for line in lines]


def read_latest_arrays(run):
    return Checkpoints(RunDirectory(run).latest).restore_arrays()


def assert_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


VOCAB_SIZE = 11
_WIDTHS = {"word_width": 5, "state_width": 8, "attention_width": 6}
_SCA = _WIDTHS | {"channel_width": 3, "small_weights": False}
CAPTIONERS = {
    "sat_soft": ShowAttendTell(VOCAB_SIZE, **_WIDTHS),
    "sat_hard": ShowAttendTell(VOCAB_SIZE, **_WIDTHS, feature_width=7, key_layers=1, initializer_layers=1, hard=True),
    "sca_cnn": SCACNN(VOCAB_SIZE, **_SCA),
    "sca_cnn_three_layers": SCACNN(VOCAB_SIZE, **_SCA, layers=3, order="spatial_channel", feature_width=7),
    "up_down": UpDown(VOCAB_SIZE, **_WIDTHS),
    "aoanet": AoANet(VOCAB_SIZE, width=8, heads=2, refiner_layers=1),
    "transformer": Transformer(VOCAB_SIZE, 8, 2, 12, encoder_layers=1, decoder_layers=2, output_dropout=0.2),
    "lstm_p": LSTMP(VOCAB_SIZE, word_width=5, state_width=8, max_objects=4),
    "lstm_p_open": LSTMP(
        VOCAB_SIZE,
        5,
        8,
        4,
        copy_layer="open",
        standardize=True,
        object_dropout=0.5,
        vector_dropout=0.2,
        channel_dropout=0.2,
    ),
}


def create_random_features(images=2, seed=0):
    generator = np.random.default_rng(seed)
    widths = {"regions": 12, "shortcut": 12, "inner1": 3, "inner2": 3}
    arrays = {name: generator.random((images, 4, width), np.float32) for name, width in widths.items()}
    return arrays | {"mask": np.ones((images, 4), bool)}


def create_random_batch(images=2, captions=3, steps=5, seed=0):
    generator = np.random.default_rng(seed)
    lengths = generator.integers(2, steps + 1, (images, captions), np.int32)
    lengths[0, -1] = 0
    words = generator.integers(2, VOCAB_SIZE, (images, captions, steps), np.int32)
    return Batch(create_random_features(images, seed), words * (np.arange(steps) < lengths[..., None] - 1), lengths)


@functools.cache
def create_random_variables(module):
    """Return large random parameters, so that every part of the model affects its output."""
    generator = np.random.default_rng(1)
    variables = jax.device_get(jax.jit(module.init)(jax.random.key(0), create_random_features(8)))
    params = jax.tree.map(lambda leaf: 0.5 * generator.standard_normal(leaf.shape, np.float32), variables["params"])
    return variables | {"params": params}


def disable_dropout(module):
    return module.clone(**{name: 0.0 for name in vars(module) if name.endswith("dropout")})


def assert_close(actual, expected, tolerance=1e-4):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance), actual, expected)
