"""Tests of how names are matched to image files, and predictions to references."""

import unicodedata

import pytest
from data_files import format_json_lines, read_captions_by_path, write_files

import caption_jax
from caption_jax import UserError
from caption_jax.data.image_resolution import resolve_images
from caption_jax.data.reading import read_dataset


def write_dataset(directory, stated_names, files):
    rows = "".join(f"{name},caption {number}\n" for number, name in enumerate(stated_names))
    return write_files(directory, {"captions.csv": f"image,caption\n{rows}"} | dict.fromkeys(files))


def resolve_first_image(directory):
    path = resolve_images(read_dataset(directory).records, directory)[0]
    return path.relative_to(directory).as_posix() if path.exists() else None


@pytest.mark.parametrize(
    ("stated_names", "files", "expected"),
    [
        (["cats/001.png"], ["dogs/001.png"], None),
        (["cats/001.png", "dogs/001.png"], ["dogs/001.png"], None),
        (["/home/me/cats/001.png"], ["dogs/001.png"], None),
        (["cats/001.png"], ["cats/002.png", "001.png"], None),
        (["cats/001.png"], ["cats/002.png", "images/001.png"], None),
        (["cats/images/001.png"], ["dogs/images/001.png"], None),
        (["cats/001.png", "dogs/001.png"], ["001.png"], None),
        (["train/001.png"], ["test/001.png"], None),
        (["/up/1/x.png", "/up/2/x.png"], ["images/x.png"], None),
        (["a.jpg"], ["a.png"], None),
        (["1.jpg"], ["01.jpg"], None),
        (["/data/upload/3/x.png"], ["images/x.png"], "images/x.png"),
        (["/home/me/cats/001.png"], ["dogs/001.png", "cats/001.png"], "cats/001.png"),
        (["cats/001.png"], ["set/dogs/001.png", "set/cats/001.png"], "set/cats/001.png"),
        (["val2014/x.png"], ["x.png"], "x.png"),
        (["x"], ["photos/x.PNG"], "photos/x.PNG"),
        (["1"], ["val2017/000000000001.jpg", "val2017/000000000011.jpg"], "val2017/000000000001.jpg"),
        (["1"], ["COCO_val2014_000000000001.jpg"], "COCO_val2014_000000000001.jpg"),
        (["1"], ["01.jpg", "1.jpg"], "1.jpg"),
        (["a.jpg"], ["sub/A.jpg", "sub/a.jpg"], "sub/a.jpg"),
    ],
)
def test_stated_name_resolves_only_to_its_own_file(tmp_path, stated_names, files, expected):
    assert resolve_first_image(write_dataset(tmp_path, stated_names, files)) == expected


@pytest.mark.parametrize(
    ("name", "files"),
    [("x", ["x.jpg", "x.png"]), ("1", ["01.jpg", "001.jpg"]), ("x.png", ["train/x.png", "val/x.png", "test/x.png"])],
)
def test_name_that_matches_different_files_is_an_error(tmp_path, name, files):
    with pytest.raises(UserError, match="matches several different files"):
        resolve_first_image(write_dataset(tmp_path, [name], files))


@pytest.mark.parametrize(("stated_form", "stored_form"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_unicode_normalization_form_is_ignored(tmp_path, stated_form, stored_form):
    stated, stored = (unicodedata.normalize(form, "é/crème_1.png") for form in (stated_form, stored_form))
    assert resolve_first_image(write_dataset(tmp_path, [stated], [stored])) == stored
    assert caption_jax.score({stored: "caption 0"}, tmp_path, meteor=False)["ROUGE-L"] == 100


def test_missing_image_is_not_replaced_by_that_of_another_split(tmp_path):
    table = "image,caption\n0.jpg,a dog\n"
    write_files(tmp_path, {"train.csv": table, "test.csv": table, "test/0.jpg": None})
    assert "0.jpg cannot be used: the file is missing" in caption_jax.inspect(tmp_path)["problems"]


def test_localized_narratives_ids_resolve_to_padded_names(tmp_path):
    entry = {"dataset_id": "mscoco_val2017", "image_id": "1", "annotator_id": 9, "caption": "a dog"}
    write_files(tmp_path, {"narratives.jsonl": format_json_lines(entry), "val2017/000000000001.jpg": None})
    assert read_captions_by_path(tmp_path) == {"val2017/000000000001.jpg": (["a dog"], None)}


@pytest.mark.parametrize(
    ("stated_names", "predicted_names"),
    [
        (["val2014/COCO_val2014_000000000001.jpg", "val2014/COCO_val2014_000000000021.jpg"], [1, 21]),
        (["cats/1.png", "dogs/1.png"], ["/set/cats/1.png", "dogs\\1.png"]),
        (["/upload/3/x.png", "/upload/4/y.png"], ["set/images/x.png", "y"]),
        (["x", "7"], ["images/x.png", "images/000007.jpg"]),
    ],
)
def test_predictions_match_references_by_the_same_rules(tmp_path, stated_names, predicted_names):
    predictions = [{"image_id": name, "caption": f"caption {number}"} for number, name in enumerate(predicted_names)]
    write_dataset(tmp_path, stated_names, [])
    assert caption_jax.score(predictions[::-1], tmp_path, meteor=False)["ROUGE-L"] == 100


def test_predictions_match_the_id_column_of_a_table(tmp_path):
    write_files(tmp_path, {"captions.csv": "img_id,filename,caption\n0,a.jpg,one\n1,b.jpg,two\n"})
    assert caption_jax.score({1: "two", 0: "one"}, tmp_path, meteor=False)["ROUGE-L"] == 100
    write_files(tmp_path, {"captions.csv": "img_id,filename,caption\n0,1.jpg,one\n1,0.jpg,two\n"})
    with pytest.raises(UserError, match="2 match several images"):
        caption_jax.score({1: "two", 0: "one"}, tmp_path, meteor=False)


@pytest.mark.parametrize(
    ("stated_names", "predictions", "message"),
    [
        (["dogs/1.png"], '{"cats/1.png": "a"}', "not in the references: cats/1.png"),
        (["dogs/1.png", "cats/1.png"], '{"1.png": "a", "cats/1.png": "b"}', "match several images: 1.png"),
        (["a.png", "b.png"], '{"a.png": "x", "b.png": "y", "a.png": "z"}', "repeats the key 'a.png'"),
    ],
)
def test_unclear_prediction_is_an_error(tmp_path, stated_names, predictions, message):
    write_files(write_dataset(tmp_path, stated_names, []), {"results.json": predictions})
    with pytest.raises(UserError, match=message):
        caption_jax.score(tmp_path / "results.json", tmp_path / "captions.csv")
