"""Corrupt exports, feature shards and best checkpoints are repaired or rejected, and never used."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import QUICK_MATCHING, QUICK_RUN

import caption_jax
from caption_jax import UserError
from caption_jax.common.files import PRETRAINED_DIRECTORY
from caption_jax.features.store import FeatureStore

ORIGIN = {"name": "test"}
ARRAYS = {"regions": np.ones((16, 16), np.float16)}


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPTION_JAX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def corrupt_file(path):
    """Modify 64 bytes near the end, where a safetensors file has array data."""
    content = path.read_bytes()
    path.write_bytes(content[:-96] + bytes(byte ^ 1 for byte in content[-96:-32]) + content[-32:])


def add_shard(key):
    store = FeatureStore(ORIGIN)
    existing = set(store.directory.glob("*.safetensors"))
    store.add_shard({key: ARRAYS})
    [shard] = set(store.directory.glob("*.safetensors")) - existing
    return shard


@pytest.mark.slow
def test_modified_export_is_rejected_by_every_command(scenes, trained, tmp_path, run_command):
    caption_jax.export(trained[0], export := tmp_path / "export")
    corrupt_file(export / "weights.safetensors")
    settings = [f"{key}={value}" for key, value in QUICK_RUN.items()]
    for arguments in (
        ("evaluate", export, "--data", scenes),
        ("caption", scenes / "images/00000.png", "--model", export),
        ("export", export, tmp_path / "copy"),
        ("train", "sat_hard", "--data", scenes, "--out", tmp_path / "run", "--init", export, "--set", *settings),
    ):
        code, stdout, stderr = run_command(*arguments)
        assert (code, stdout) == (1, "") and f"{export / 'weights.safetensors'} is corrupt" in stderr


def test_modified_packaged_model_is_rejected(tmp_path):
    corrupt_file(shutil.copytree(PRETRAINED_DIRECTORY / "aoanet", tmp_path / "model") / "weights.safetensors")
    with pytest.raises(UserError, match="SHA-256"):
        caption_jax.load(tmp_path / "model")


@pytest.mark.slow
def test_corrupt_image_text_and_index_shards_are_extracted_again(scenes, tmp_path, cache_directory, capsys):
    def compute_outputs():
        hits = caption_jax.load(tmp_path / "run").search("a red circle", scenes / "images", top=54)
        return caption_jax.evaluate(tmp_path / "run"), {hit.image: hit.score for hit in hits}

    caption_jax.train("camera", scenes, tmp_path / "run", overrides=QUICK_MATCHING)
    shutil.rmtree(cache_directory)
    compute_outputs()
    expected = compute_outputs()
    contents = {shard: shard.read_bytes() for shard in cache_directory.glob("features/*/*.safetensors")}
    assert len({shard.parent for shard in contents}) == 3
    for shard in contents:
        corrupt_file(shard)
    capsys.readouterr()
    assert compute_outputs() == expected
    assert capsys.readouterr().err.count("is corrupt") == len(contents)
    assert {shard: shard.read_bytes() for shard in contents} == contents
    assert compute_outputs() == expected and "Extracting" not in capsys.readouterr().err


def test_only_used_shards_are_verified_once(monkeypatch):
    used_shard, unused_shard = add_shard("used"), add_shard("unused")
    corrupt_file(unused_shard)
    opened_paths, open_path = [], Path.open
    monkeypatch.setattr(Path, "open", lambda path, *mode: opened_paths.append(path) or open_path(path, *mode))
    store = FeatureStore(ORIGIN)
    assert opened_paths == []
    for _ in range(2):
        assert np.array_equal(store.read_arrays("used", ["regions"])["regions"], ARRAYS["regions"])
    assert opened_paths == [used_shard]


def test_reading_corrupt_shard_raises():
    corrupt_file(add_shard("image"))
    store = FeatureStore(ORIGIN)
    for _ in range(2):
        with pytest.raises(UserError, match=r"corrupt.*Run the same command again"):
            store.read_arrays("image", ["regions"])
    assert FeatureStore(ORIGIN).get_array_names("image") == set()


def test_corrupt_shard_header_is_detected():
    shard = add_shard("image")
    shard.write_bytes(shard.read_bytes().replace(b'"F16"', b'"I16"'))
    assert FeatureStore(ORIGIN).get_array_names("image") == set()


def test_shard_repaired_by_another_process_is_mapped_again():
    corrupt_file(add_shard("image"))
    store = FeatureStore(ORIGIN)
    FeatureStore(ORIGIN).add_shard({"image": ARRAYS})
    np.testing.assert_array_equal(store.read_arrays("image", ["regions"])["regions"], ARRAYS["regions"])


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "run")


def train_run(scenes, run, epochs):
    return caption_jax.train("sat_hard", scenes, run, overrides=QUICK_RUN | {"epochs": epochs})


@pytest.mark.slow
@pytest.mark.parametrize("epochs", [2, 3], ids=["finished", "resumed"])
@pytest.mark.parametrize("corrupt", [corrupt_file, Path.unlink])
def test_train_rejects_corrupt_best_checkpoint(scenes, run, corrupt, epochs):
    for path in run.glob("checkpoints/best/*/arrays/**/d/*"):
        corrupt(path)
    with pytest.raises(UserError, match=r"best/\d+ is corrupt.*epochs above 2"):
        train_run(scenes, run, epochs)


@pytest.mark.slow
def test_missing_best_checkpoint_needs_more_epochs(scenes, run, capsys):
    shutil.rmtree(run / "checkpoints/best")
    with pytest.raises(UserError, match=r"best checkpoint is missing.*epochs above 2"):
        train_run(scenes, run, epochs=2)
    result = train_run(scenes, run, epochs=3)
    assert "best checkpoint is missing" in capsys.readouterr().err
    assert caption_jax.evaluate(run, split="val", meteor=False) | {"resumed_from_step": 10} == result


@pytest.mark.slow
@pytest.mark.parametrize("content", ['{"step": ', "[]"])
def test_malformed_result_file_is_computed_again(scenes, trained, run, content):
    (run / "result.json").write_text(content)
    assert train_run(scenes, run, epochs=2) == trained[1] | {"resumed_from_step": 10}
    assert json.loads((run / "result.json").read_text())["scores"]["CIDEr"] == trained[1]["CIDEr"]
