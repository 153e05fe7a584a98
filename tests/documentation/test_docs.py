"""Runs the manual's Python examples, and checks its links and its coverage of the config keys and the API."""

import dataclasses
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import needs_download, require_module, run_optimized_python
from tiny_smolvlm import write_checkpoint

import caption_jax
from caption_jax.config import base_config
from caption_jax.config.items import flatten_config, serialize_config
from caption_jax.data import shapes
from caption_jax.encoders import ENCODERS, Encoder
from caption_jax.encoders.architectures import find_architecture
from caption_jax.models.registry import MODELS

ROOT = Path(__file__).parents[2]
PAGES = [
    *(ROOT / name for name in ("README.md", "CHANGELOG.md", "colab/README.md", "caption_jax/pretrained/README.md")),
    *ROOT.glob("docs/**/*.md"),
]


def read_examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_example(page, index):
    exec(read_examples(page)[index], namespace := {})
    return namespace


def read_prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", read_prose(page).lower())
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.fixture(autouse=True)
def isolate_example(tmp_path, monkeypatch):
    """Run in a temporary directory, and unregister the models that an example registers."""
    monkeypatch.chdir(tmp_path)
    original_names = set(MODELS)
    yield
    for name in MODELS.keys() - original_names:
        del MODELS[name]


def test_python_examples_all_have_a_test():
    counts = {str(page.relative_to(ROOT)): len(examples) for page in PAGES if (examples := read_examples(page))}
    assert counts == {"README.md": 1, "docs/api.md": 3, "docs/extending.md": 3, "docs/training.md": 1}


@pytest.mark.slow
@needs_download
@require_module("skimage")
def test_readme_example_captions_an_image():
    from skimage import data

    Path("photo.jpg").symlink_to(Path(data.__file__).with_name("chelsea.png"))
    output = run_optimized_python("-c", read_examples("README.md")[0] + "print(result.caption)")
    assert re.search(r"\bcat\b", output.splitlines()[-1])
    assert Path("attention.png").exists()


@pytest.mark.slow
def test_api_example_returns_results_and_writes_summary():
    namespace = run_example("docs/api.md", 0)
    assert len(namespace["hits"]) == 5
    assert len(namespace["results"][0].n_best) == 3
    assert Path("runs/soft/summary.html").exists()


@pytest.mark.slow
def test_gradient_example_updates_objective_state():
    namespace = run_example("docs/api.md", 1)
    assert namespace["gradients"]["params"]["query"]["kernel"].any()
    assert namespace["objective_state"]["steps"] == 5
    assert namespace["objective_state"]["baseline"] > 0


@pytest.mark.slow
def test_pmap_example_reduces_loss_and_updates_baseline():
    namespace = run_example("docs/api.md", 2)
    state, losses = namespace["state"], namespace["losses"]
    # The tests use several virtual CPU devices, but a GPU machine can have just one device.
    assert namespace["device_count"] > 1 or namespace["jax"].default_backend() != "cpu"
    assert state.step == len(losses) == 20
    assert losses[-1] < 0.8 * losses[0]
    assert 0 < state.objective_state["baseline"] < losses[0]


def test_config_example_overrides_a_model_field():
    Path("custom.py").write_text(read_examples("docs/training.md")[0])
    assert caption_jax.load_config("custom.py").model.refiner_layers == 3


@pytest.mark.slow
def test_attention_variant_example_trains_and_loads_with_define(scenes, run_command):
    Path("dot_attention.py").write_text(read_examples("docs/extending.md")[0])
    overrides = "encoder=pixels", "epochs=2", "batch_size=8", "log_every=1", "meteor=false", "model.temperature=0.5"
    overrides += "length_buckets=1", "decode.max_length=8"
    assert run_command("train", "dot_attention.py", "--data", scenes, "--out", "run", "--set", *overrides)[0] == 0
    log_entries = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    losses = [entry["loss"] for entry in log_entries if "loss" in entry]
    assert losses[-1] < losses[0] - 0.3

    del MODELS["dot_attention"]
    assert "--define FILE.py" in run_command("evaluate", "run")[2]
    exit_status, stdout, _ = run_command("--define", "dot_attention.py", "evaluate", "run", "--no-meteor")
    assert exit_status == 0 and "CIDEr" in stdout
    assert "attention" not in caption_jax.load("run").models[0].variables["params"]


@pytest.mark.parametrize(("key", "value"), [("model.heads", 0), ("model.heads", 7), ("model.temperature", 10.0)])
def test_field_validation_example_rejects_invalid_values(key, value):
    config_function = '\ndef get_config():\n    return base_config("multi_head_variant")\n'
    source = "from caption_jax.config import base_config\n" + read_examples("docs/extending.md")[1] + config_function
    Path("variant.py").write_text(source)
    assert caption_jax.load_config("variant.py", {"model.score_offset": -2.0}).model.score_offset == -2
    with pytest.raises(caption_jax.UserError, match=key):
        caption_jax.load_config("variant.py", {key: value})


@pytest.mark.slow
def test_encoder_example_computes_the_mean_colors(monkeypatch):
    monkeypatch.setitem(ENCODERS, "mean_colors", None)
    run_example("docs/extending.md", 2)
    [arrays] = Encoder("mean_colors", precision="float32")([np.full((64, 64, 3), 255, np.uint8)])
    assert arrays["regions"].shape == (64, 3) and arrays["regions"][0, 0] == pytest.approx((1 - 0.485) / 0.229, 1e-3)


@pytest.mark.slow
def test_fine_tuning_commands_train_and_export_an_adapter(tmp_path, monkeypatch, run_command):
    write_checkpoint(base := tmp_path / "base")
    architecture = dataclasses.replace(find_architecture("tiny/smolvlm", str(base)), repository=str(base))
    monkeypatch.setitem(ENCODERS, "smolvlm", architecture)
    monkeypatch.setattr("caption_jax.evaluation.java_scores.shutil.which", lambda name: None)
    images = sorted(shapes.generate(tmp_path / "scenes", {"train": 99, "val": 1, "test": 1}).rglob("*.png"))
    Path("photos").mkdir()
    names = [Path(shutil.copy(image, f"photos/{index}.png")).name for index, image in enumerate(images[:100])]
    Path("photos/captions.csv").write_text("image,caption\n" + "".join(f'{name},"A red circle."\n' for name in names))
    shutil.copy(images[100], "new.jpg")
    for command in re.findall(r"(?m)^caption-jax (.*)", (ROOT / "docs/fine-tuning.md").read_text()):
        exit_status, output, errors = run_command(*shlex.split(command))
        assert exit_status == 0, errors
    losses = [entry["loss"] for entry in caption_jax.metrics("runs/mine") if "loss" in entry]
    assert losses[-1] < losses[0] and output.strip() and Path("attention.html").exists()


def test_config_keys_are_documented():
    text = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    configs = [serialize_config(base_config(name)) for name in ("lstm_p", "camera")]
    keys = [key for config in configs for key, _ in flatten_config(config) if not key.startswith("model.")]
    assert [key for key in keys if not re.search(rf"[`. ]{key.rpartition('.')[2]}[`=]", text)] == []


def test_api_reference_lists_all_public_functions():
    documented_names = re.findall(r"(?m)^::: .*\.(\w+)$", (ROOT / "docs/reference/functions.md").read_text())
    assert set(caption_jax.__all__) <= set(documented_names)


def test_relative_links_resolve():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_prose(page)):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            assert not anchor or anchor in list_anchors(target), (page, path, anchor)
