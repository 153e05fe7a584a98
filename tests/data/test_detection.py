"""Tests of how the caption files of a directory are chosen."""

import gzip
import pickle

import pytest
from data_files import format_json_lines, read_captions_by_path, write_files

import caption_jax
from caption_jax import UserError
from caption_jax.data.reading import read_dataset

TABLE = "image,caption\n1.jpg,a dog runs\n2.jpg,a cat sits\n"
IMAGES = {"1.jpg": None, "2.jpg": None}
EXPECTED = {"1.jpg": (["a dog runs"], None), "2.jpg": (["a cat sits"], None)}
RESULTS = [{"image_id": 1, "caption": "one thing"}, {"image_id": 2, "caption": "other stuff"}]


def create_coco(split, has_annotations=True):
    images = {"info": {"description": "x"}, "images": [{"id": 0, "file_name": f"{split}_0.jpg"}]}
    return images | ({"annotations": [{"image_id": 0, "caption": split}]} if has_annotations else {})


def test_split_without_annotations_is_skipped_and_reported(tmp_path):
    files = {f"annotations/{split}.json": create_coco(split, split != "test") for split in ("train", "val", "test")}
    write_files(tmp_path, files | {"train/train_0.jpg": None, "val/val_0.jpg": None, "test/test_0.jpg": None})
    assert read_captions_by_path(tmp_path) == {
        "train/train_0.jpg": (["train"], "train"),
        "val/val_0.jpg": (["val"], "val"),
    }
    assert "test.json" in read_dataset(tmp_path).problems[0]


@pytest.mark.parametrize(
    ("caption_file", "image_file", "stated_name"),
    [
        ("{}/captions.csv", "{}/0.jpg", "0.jpg"),
        ("{}/captions.csv", "{}/images/0.jpg", "0.jpg"),
        ("{}/captions.csv", "{}/0.jpg", "{}/0.jpg"),
        ("{}/captions.csv", "images/{}/0.jpg", "0.jpg"),
        ("data/{}/radiology/captions.csv", "data/{}/radiology/images/0.jpg", "0"),
        ("{}.csv", "{}/0.jpg", "0.jpg"),
        ("annotations/{}.csv", "images/{}/0.jpg", "../images/{}/0.jpg"),
        ("data/{}-00000-of-00001.csv", "{}_images/0.jpg", "0.jpg"),
    ],
)
def test_one_caption_file_per_split_is_combined(tmp_path, caption_file, image_file, stated_name):
    splits = ("train", "val", "test")
    for split in splits:
        table = f"image,caption\n{stated_name.format(split)},{split}\n"
        write_files(tmp_path, {caption_file.format(split): table, image_file.format(split): None})
    assert read_captions_by_path(tmp_path) == {image_file.format(split): ([split], split) for split in splits}


@pytest.mark.parametrize(
    "other_files",
    [
        {"results.json": RESULTS},
        {"captions_val2014_model_results.json": RESULTS},
        {"model_a.json": RESULTS, "test-1234abcd.json": RESULTS},
        {"predictions.csv": "image,caption\n1.jpg,x\n2.jpg,y\n"},
        {"test_predictions.jsonl": format_json_lines({"image": "1.jpg", "caption": "x"})},
        {"config.json": {"name": "run", "epochs": 3}, "README.txt": "1. Download\n2. Train\n", "x.zip": b"PK\0"},
        {"classes.csv": "image,label\n1.jpg,3\n", "~$labels.xlsx": b"\x05me\0"},
        {"backup/labels.csv": TABLE},
        {"train_features.tsv": f"1\t640\t480\t2\t{'A' * 44}\t{'B' * 88}\n", "instances_val2017.json": "{"},
    ],
)
@pytest.mark.parametrize("name", ["labels.csv", "sheet.csv"])
def test_other_files_are_not_the_annotations(tmp_path, other_files, name):
    assert read_captions_by_path(write_files(tmp_path, {name: TABLE} | IMAGES | other_files)) == EXPECTED


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"results.json": RESULTS}, "looks like predictions"),
        ({"captions.csv": TABLE, "labels.csv": TABLE.replace("dog", "fox")}, "several caption files"),
        ({"a.csv": TABLE, "b.csv": TABLE.replace("dog", "fox")}, "several caption files"),
        ({"v1/captions.csv": TABLE, "v2/captions.csv": TABLE.replace("dog", "fox")}, "several caption files"),
        ({"train.csv": TABLE, "val.json": '[{"image": "3.j'}, "val.json is truncated"),
        ({"captions.parquet": b"PAR1\x15\x04\0\xff"}, r"unsupported binary format \(.parquet\)"),
        ({"captions.xls": b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0"}, r"unsupported binary format \(.xls\)"),
        ({"captions.csv.gz": gzip.compress(TABLE.encode())}, r"unsupported binary format \(.gz\)"),
        ({"captions.csv": pickle.dumps({"1.jpg": "é"})}, "unsupported binary format"),
        ({"captions.csv": TABLE.encode("utf-16")}, "Save it as UTF-8"),
        ({"captions.json": '{"1.jpg": "a", "1.jpg": "b"}'}, "repeats the key '1.jpg'"),
        (
            {"captions.xlsx": {"A": [["image", "text"], ["1.jpg", "a"]], "B": [["image", "text"], ["1.jpg", "b"]]}},
            "sheet B",
        ),
        ({"captions.txt": '```json\n{"image": "1.jpg", "caption": "a"}\n```'}, "not valid JSON"),
        ({"captions.json": '// notes\n[{"image": "1.jpg", "caption": "a"}]'}, "not valid JSON"),
        ({"1.txt": "0 0.5 0.5 0.2 0.2"}, "only numbers"),
        ({"1.txt": "a dog", "1.png": None}, "match several images"),
    ],
)
def test_unclear_directory_error_states_the_cause(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        read_dataset(write_files(tmp_path, IMAGES | files))


@pytest.mark.parametrize("name", ["results.json", "captions.json"])
def test_predictions_are_never_scored_against_themselves(tmp_path, name):
    write_files(tmp_path, {name: RESULTS})
    for references in (tmp_path, tmp_path / name):
        with pytest.raises(UserError, match="predictions"):
            caption_jax.score(tmp_path / name, references, meteor=False)
    write_files(tmp_path, {"labels.csv": TABLE})
    assert caption_jax.score(tmp_path / name, tmp_path, meteor=False)["ROUGE-L"] == 0
