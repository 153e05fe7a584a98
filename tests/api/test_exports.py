"""Exports, loaded from a directory, from Hugging Face and from the package."""

import json
import shutil
from pathlib import Path

import huggingface_hub.constants
import pytest
from mock_servers import create_hub_handler, serve_requests
from support import (
    DATA_DIRECTORY,
    QUICK_MATCHING,
    QUICK_RUN,
    assert_close,
    assert_equal,
    needs_data,
    needs_download,
    require_module,
    run_optimized_python,
)

import caption_jax
from caption_jax import UserError
from caption_jax.common.files import PRETRAINED_DIRECTORY
from caption_jax.storage.model_directory import ModelDirectory, find_model


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    caption_jax.export(trained[0], out := tmp_path_factory.mktemp("export"))
    return out


@pytest.mark.slow
def test_export_equals_run_and_omits_local_paths(scenes, trained, exported, tmp_path, run_command):
    assert sorted(path.name for path in exported.iterdir()) == ["model.json", "weights.safetensors"]
    assert str(scenes) not in (exported / "model.json").read_text()
    assert_equal(ModelDirectory(exported).load_best_variables(), ModelDirectory(trained[0]).load_best_variables())
    assert caption_jax.evaluate(exported, scenes, split="val", meteor=False) | {"resumed_from_step": 0} == trained[1]
    assert len(list(exported.iterdir())) == 2

    assert run_command("export", trained[0], tmp_path / "half", "--half")[0] == 0
    half_size, full_size = ((path / "weights.safetensors").stat().st_size for path in (tmp_path / "half", exported))
    assert half_size < 0.7 * full_size
    assert_close(
        ModelDirectory(tmp_path / "half").load_best_variables(), ModelDirectory(exported).load_best_variables(), 1e-3
    )

    caption_jax.train("sat_hard", scenes, tmp_path / "continued", init=exported, overrides=QUICK_RUN)
    assert caption_jax.metrics(tmp_path / "continued")[0]["CIDEr"] == trained[1]["CIDEr"]


@pytest.mark.slow
def test_exported_retrieval_model_returns_same_hits(scenes, tmp_path):
    caption_jax.train("camera", scenes, tmp_path / "run", overrides=QUICK_MATCHING)
    caption_jax.export(tmp_path / "run", tmp_path / "export")
    run_hits, export_hits = (
        caption_jax.load(tmp_path / name).search("a red circle", scenes) for name in ("run", "export")
    )
    assert [(hit.image, hit.score) for hit in run_hits] == [(hit.image, hit.score) for hit in export_hits]
    assert run_hits._repr_html_().count("data:image/jpeg") == 10
    assert "Its own caption ranks" in caption_jax.summarize(tmp_path / "run").read_text()


@pytest.mark.slow
def test_invalid_export_use_raises_actionable_error(scenes, trained, exported, tmp_path):
    for out in (exported, trained[0], scenes):
        with pytest.raises(UserError, match="not empty"):
            caption_jax.export(trained[0], out)
    with pytest.raises(UserError, match="is not a run"):
        caption_jax.train("sat_hard", scenes, exported, overrides=QUICK_RUN)
    with pytest.raises(UserError, match="Give --data"):
        caption_jax.evaluate(exported)
    weights = shutil.copytree(exported, tmp_path / "truncated") / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(UserError, match="is truncated or corrupt"):
        caption_jax.load(tmp_path / "truncated")


@pytest.mark.slow
def test_hub_download_is_logged_and_loads(scenes, exported, tmp_path, monkeypatch, capsys):
    image, constants = scenes / "images/00000.png", huggingface_hub.constants
    monkeypatch.chdir(tmp_path)
    with serve_requests(create_hub_handler(exported)) as address:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://{address}")
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", f"http://{address}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        assert caption_jax.load("someone/captioner").caption(image) == caption_jax.load(exported).caption(image)
        assert "weights.safetensors of someone/captioner from Hugging Face, once: 0.0 MB" in capsys.readouterr().err
        with pytest.raises(UserError, match="neither a local directory nor"):
            caption_jax.load("someone/else")
        (tmp_path / "runs").mkdir()
        with pytest.raises(UserError, match=r"has no model\.json"):
            caption_jax.load("runs/typo")


def test_packaged_models_are_small_and_complete():
    assert sum(path.stat().st_size for path in PRETRAINED_DIRECTORY.rglob("*")) <= 20e6
    assert find_model(None).load_best_variables()["params"]["output_up"].any()
    assert find_model("pretrained:smolvlm-base").load_best_variables() == {}
    model = caption_jax.load("pretrained:aoanet")
    assert model.vocabulary.vocab_size == len(model.models[0].variables["params"]["logits"]["bias"]) > 2000


@pytest.mark.slow
@needs_download
@require_module("skimage")
def test_packaged_aoanet_captions_image():
    from skimage import data

    arguments = "caption", Path(data.__file__).with_name("astronaut.png"), "--model", "pretrained:aoanet", "--json"
    assert "woman" in json.loads(run_optimized_python("-m", "caption_jax", *arguments))["caption"]


@pytest.mark.slow
@needs_download
@needs_data
def test_packaged_aoanet_generalizes_to_coco():
    options = "--data", DATA_DIRECTORY / "coco_tiny", "--split", "val", "--no-meteor", "--json"
    assert (
        json.loads(run_optimized_python("-m", "caption_jax", "evaluate", "pretrained:aoanet", *options))["CIDEr"] >= 35
    )
