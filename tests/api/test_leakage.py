"""Tests that training excludes held-out images, that test scores exclude training images, and what a run remembers."""

import shutil

import pytest
from data_files import write_files
from support import DATA_DIRECTORY, QUICK_RUN, needs_data

import caption_jax
from caption_jax import UserError
from caption_jax.data.fingerprints import ImageFingerprints
from caption_jax.data.reading import read_dataset
from caption_jax.data.records import Record
from caption_jax.storage.model_directory import find_model

SETTINGS = QUICK_RUN | {"epochs": 1, "decode.beam": 1}
COLUMNS = {"image_column": "Foto", "caption_column": "Inhalt", "split_column": "Teil"}
SPLITS = {f"{number}.png": split for number, split in enumerate(["train"] * 10 + ["val"] * 2 + ["test"] * 3)}


def write_dataset(directory, splits, header="Foto,Inhalt,Teil"):
    rows = "".join(f"{name},a small thing,{split}\n" for name, split in splits.items())
    return write_files(directory, {"captions.csv": f"{header}\n{rows}"} | dict.fromkeys(splits))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("leakage")
    data = write_dataset(directory / "data", SPLITS)
    shutil.copy(data / "10.png", data / "0.png")
    shutil.copy(data / "12.png", data / "1.png")
    caption_jax.train("sat_soft", data, directory / "run", overrides=SETTINGS, **COLUMNS)
    return directory / "run"


@pytest.mark.slow
def test_run_remembers_its_columns_and_omits_copies_of_held_out_images(run, capsys, monkeypatch):
    hashed_paths = []
    # Files that were hashed just after they were written are hashed once more.
    caption_jax.train("sat_soft", run.parent / "data", run, overrides=SETTINGS)
    monkeypatch.setattr("caption_jax.data.images.hash_file", hashed_paths.append)
    assert caption_jax.train("sat_soft", run.parent / "data", run, overrides=SETTINGS)["resumed_from_step"] == 1
    messages = capsys.readouterr().err
    assert "2 training images are identical to a validation or test image: 0.png, 1.png" in messages
    assert "8 training images, 8 captions" in messages and hashed_paths == []
    scores = caption_jax.evaluate(run, meteor=False)
    assert scores["images"] == 3 and "excluded_images" not in scores


@pytest.mark.slow
def test_test_score_omits_images_that_the_model_or_its_parent_trained_on(run, tmp_path, capsys):
    other_splits = {"a.png": "train", "b.png": "val", "c.png": "test", "d.png": "test", "renamed.png": "test"}
    other = write_dataset(tmp_path / "other", other_splits, "image,caption,split")
    shutil.copy(run.parent / "data/5.png", other / "renamed.png")
    caption_jax.export(run, tmp_path / "export")
    caption_jax.train("sat_soft", other, tmp_path / "child", init=run, overrides=SETTINGS)
    for model in (run, tmp_path / "export", tmp_path / "child"):
        scores = caption_jax.evaluate(model, other, meteor=False)
        assert (scores["images"], scores["excluded_images"]) == (2, 1)
        assert "trained on 1 of the 3 test images: renamed.png" in capsys.readouterr().err
    with pytest.raises(UserError, match="trained on 2 of the 2 test images"):
        caption_jax.evaluate(run, write_dataset(tmp_path / "seen", {"5.png": "test", "6.png": "test"}))


def test_public_names_identify_resized_copies():
    names = ["1000268201_693b08cb0e.jpg", "COCO_val2014_000000000042.jpg", "000000000007.jpg", "a.jpg"]
    encoded = ImageFingerprints().add_images([Record(name, name) for name in names], ["digest"]).encode()
    expected = {
        "Images/1000268201_693b08cb0e.png": True,
        "1000268201.jpg": True,
        "train2017/000000000042.jpg": True,
        "1000268202_693b08cb0e.jpg": False,
        "000000000007.jpg": False,
        "a.jpg": False,
    }
    records = [Record(name, name) for name in expected]
    assert ImageFingerprints(encoded).find_members(records, ["other"] * len(records)) == list(expected.values())


@needs_data
def test_packaged_model_knows_its_flickr8k_training_images():
    directory = find_model("pretrained:aoanet")
    records = read_dataset(DATA_DIRECTORY / "flickr8k").records
    fingerprints = directory.open_training_data(directory.read_description()).load_fingerprints()
    assert fingerprints.find_members(records, [""] * len(records)) == [record.split == "train" for record in records]
