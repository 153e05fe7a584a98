"""Tests of bulk captioning, which writes as it goes and resumes."""

import csv
import json
import shutil
import signal

import pytest
from support import start_command, wait_until

import caption_jax
from caption_jax import UserError
from caption_jax.inference.caption_files import open_caption_file
from caption_jax.inference.results import CaptionResult

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(trained):
    return caption_jax.load(trained[0], {"decode.method": "sample"})


@pytest.fixture
def images(scenes, tmp_path):
    (directory := tmp_path / "images").mkdir()
    for index, path in enumerate(sorted((scenes / "images").iterdir())[:11]):
        shutil.copy(path, directory / ('a,"b"\né.png' if index == 4 else path.name))
    return directory


def read_entries(path):
    if path.suffix == ".csv":
        with path.open(newline="", encoding="utf-8") as file:
            return [(row["image"], row["caption"]) for row in csv.DictReader(file)]
    if path.suffix == ".json":
        return [(entry["image_id"], entry["caption"]) for entry in json.loads(path.read_text())]
    return [(entry["image"], entry["caption"]) for entry in map(json.loads, path.read_text().splitlines())]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".json"])
def test_file_that_is_cut_anywhere_resumes_to_the_same_content(model, images, tmp_path, suffix):
    path = tmp_path / f"captions{suffix}"
    assert model.write_captions(images, path) == 11
    assert [name for name, _ in read_entries(path)] == sorted(map(str, images.iterdir()))
    assert len({caption for _, caption in read_entries(path)}) > 5
    expected = path.read_bytes()
    for length in [1, *range(0, len(expected), len(expected) // 13), len(expected) - 1]:
        path.write_bytes(expected[:length])
        model.write_captions(images, path)
        assert path.read_bytes() == expected
    assert model.write_captions(images, path) == 0


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".json"])
def test_score_reads_the_written_file(model, scenes, tmp_path, suffix):
    model.write_captions(sorted((scenes / "images").iterdir())[-7:], tmp_path / f"captions{suffix}")
    assert caption_jax.score(tmp_path / f"captions{suffix}", scenes, "test", meteor=False)["images"] == 7


def test_killed_command_resumes_to_the_uninterrupted_file(trained, scenes, tmp_path, run_command):
    (images := tmp_path / "images").mkdir()
    for index in range(8):
        (images / str(index)).symlink_to(scenes / "images")
    path, arguments = tmp_path / "killed.jsonl", ("caption", images, "--model", trained[0], "--out")
    process = start_command(*arguments, path)
    wait_until(lambda: path.exists() and path.stat().st_size, process)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    assert 0 < len(read_entries(path)) < 8 * 54
    assert run_command(*arguments, path)[0] == run_command(*arguments, tmp_path / "whole.jsonl")[0] == 0
    assert path.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


def test_file_with_other_content_is_left_unchanged(model, images, tmp_path):
    path = tmp_path / "captions.jsonl"
    path.write_text(annotations := '{"image": "a.png", "caption": "mine"}\n')
    with pytest.raises(UserError, match="did not write it"):
        model.write_captions(images, path)
    assert path.read_text() == annotations
    path.unlink()
    model.write_captions(images, path)
    with pytest.raises(UserError, match="different decode setting"):
        model.write_captions(images, path, seed=1)
    path.write_text(reformatted := json.dumps(dict(read_entries(path)), indent=1))
    with pytest.raises(UserError, match="reformatted"):
        model.write_captions(images, path)
    assert path.read_text() == reformatted


def test_unreadable_image_is_reported_last_and_retried(model, images, tmp_path):
    (images / "0.png").write_bytes(b"")
    with pytest.raises(UserError, match=r"cannot be read: \S+0\.png"):
        model.write_captions(images, tmp_path / "captions.csv")
    assert len(read_entries(tmp_path / "captions.csv")) == 11
    shutil.copy(max(images.iterdir()), images / "0.png")
    assert model.write_captions(images, tmp_path / "captions.csv") == 1


def test_sidecars_never_replace_a_file_and_are_read_back(model, images):
    first, second = sorted(images.iterdir())[:2]
    first.with_suffix(".txt").write_text("mine")
    shutil.copy(second, second.with_suffix(".jpg"))
    assert model.write_captions(images, sidecar=True) == 11
    assert model.write_captions(images, sidecar=True) == 0
    assert first.with_suffix(".txt").read_text() == "mine"
    assert sum(split["images"] for split in caption_jax.inspect(images)["splits"].values()) == 12


def test_csv_cells_are_not_formulas_and_coco_names_are_ids(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["=a.png", "'=b.png", "'c.png", "COCO_val2014_000000000042.jpg"]
    for path in (tmp_path / "a.csv", tmp_path / "a.json"):
        with open_caption_file(path, {}) as writer:
            for name in names:
                writer.add_result(CaptionResult(name, "-1 + cmd"))
            with pytest.raises(UserError, match="Another process"), open_caption_file(path, {}):
                pass
        with open_caption_file(path, {}) as writer:
            assert writer.written_images == {str(tmp_path / name) for name in names}
    assert read_entries(tmp_path / "a.csv")[0] == ("'=a.png", "'-1 + cmd")
    assert read_entries(tmp_path / "a.json")[3] == (42, "-1 + cmd")
