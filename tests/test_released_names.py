"""The names that the manual of version 0.1.0 shows keep their import paths and parameters."""

import inspect
import pkgutil
import subprocess
import sys

import pytest
from support import needs_torch

# Import path -> leading parameter names. Later parameters may be added.
SIGNATURES = {
    "benchmark": "models tasks depth",
    "demo": "out",
    "evaluate": "model data images split beam folds overrides out meteor spice",
    "export": "model out half",
    "inspect": "data images",
    "join_hosts": "coordinator hosts host_index",
    "load": "model overrides beam objects",
    "load_config": "config overrides",
    "metrics": "run",
    "plot_attention": "result columns",
    "plot_benchmark": "rows path",
    "plot_metrics": "runs names",
    "score": "predictions references split held_out meteor spice",
    "summarize": "run out data images",
    "train": "config data out images init overrides",
    "write_gallery": "hits path text",
    "write_report": "results path summary",
    "config.base_config": "model fields",
    "config.load_config": "config overrides",
    "data.shapes.generate": "folder sizes",
    "data.batches.Batch": "features tokens lengths",
    "decoding.options.DecodeOptions": "method beam",
    "decoding.options.decode": "models features options key",
    "training.step.train_step": "state objective batch",
    "training.step.TrainState.create": "variables optimizer objective seed frozen microbatches",
    "training.objectives.HardAttention": "module precision",
    "training.objectives.HardAttention.initial_state": "self",
    "models.BoundCaptioner": "module variables",
    "models.Captioner.encode": "self features noise",
    "models.Captioner.embed": "self tokens noise",
    "models.Captioner.recur": "self memory state word noise",
    "models.Captioner.readout": "self output noise",
    "models.Noise": "key training",
    "models.ShowAttendTell": "vocab_size feature_width word_width",
    "models.ShowAttendTell.attend": "self hidden memory",
    "models.layers.Dense": "width kernel_init use_bias defer",
    "models.register": "name captioner",
    "models.up_down.UpDown": "vocab_size word_width",
}


@pytest.mark.parametrize("path", SIGNATURES)
def test_released_name_keeps_its_parameters(path):
    expected = SIGNATURES[path].split()
    parameters = inspect.signature(pkgutil.resolve_name(f"caption_jax.{path}")).parameters
    assert list(parameters)[: len(expected)] == expected


def test_score_does_not_import_jax():
    program = "import sys, caption_jax; caption_jax.score; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


@needs_torch
def test_train_does_not_import_pytorch_or_prevent_its_import():
    program = "import sys, importlib.util as u, caption_jax; caption_jax.train; print('torch' in sys.modules, "
    output = subprocess.check_output([sys.executable, "-c", program + "bool(u.find_spec('torch')))"], text=True)
    assert output == "False True\n"
