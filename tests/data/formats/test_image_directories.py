"""Tests of Hugging Face and Kaggle directory layouts, sidecar files and non-English captions."""

import csv
import json

import pytest
from data_files import read_captions_by_path, write_files
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import QUICK_RUN

import caption_jax
from caption_jax import UserError
from caption_jax.data.reading import read_dataset


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "metadata.jsonl",
            '{"file_name": "a.jpg", "text": ["NA", "it\'s, two"]}\n\n{"text": "7", "file_name": "b.jpg"}',
        ),
        (
            "metadata.jsonl",
            '\ufeff{"File_Name": "a.jpg", "Caption": "NA"}\r\n{"file_name": "b.jpg", "caption": 7}\r\n'
            '{"file_name": "a.jpg", "caption": "it\'s, two"}',
        ),
        (
            "labels.json",
            '[{"image": "a.jpg", "captions": ["NA", "it\'s, two"]}, {"image": "b.jpg", "captions": ["7"]}]',
        ),
        ("metadata.csv", 'file_name,text\na.jpg,NA\nb.jpg,7\na.jpg,"it\'s, two"\n'),
        ("metadata.csv", 'file_name,caption\na.jpg,"[\'NA\', ""it\'s, two""]"\nb.jpg,[\'7\']\n'),
        ("metadata.csv", 'file_name,caption\na.jpg,"[\'NA\'\n ""it\'s, two""]"\nb.jpg,7\n'),
    ],
)
def test_metadata_file_variants_are_parsed(tmp_path, name, content):
    write_files(tmp_path, {name: content, "a.jpg": None, "b.jpg": None})
    assert (
        read_captions_by_path(tmp_path)
        == read_captions_by_path(tmp_path / name)
        == {"a.jpg": (["NA", "it's, two"], None), "b.jpg": (["7"], None)}
    )


@given(
    st.lists(st.text(st.characters(categories=["L", "P", "S"]), min_size=1), min_size=1, max_size=3),
    st.sampled_from([repr, json.dumps]),
)
def test_caption_list_round_trips_through_a_csv_cell(tmp_path_factory, texts, serialize):
    path = tmp_path_factory.mktemp("cell") / "metadata.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["file_name", "text"], ["a.jpg", serialize(texts)]])
    assert read_dataset(path).records[0].captions == texts


@pytest.mark.parametrize("prefix", ["", "data/"])
def test_split_is_inferred_from_the_metadata_directory(tmp_path, prefix):
    for split in ("train", "validation"):
        line = json.dumps({"file_name": "0.jpg", "text": split})
        write_files(tmp_path, {f"{prefix}{split}/metadata.jsonl": line, f"{prefix}{split}/0.jpg": None})
    assert read_captions_by_path(tmp_path) == {
        f"{prefix}train/0.jpg": (["train"], "train"),
        f"{prefix}validation/0.jpg": (["validation"], "val"),
    }


def test_split_is_inferred_from_the_image_path(tmp_path):
    write_files(
        tmp_path,
        {"metadata.csv": "file_name,text\ntrain/0.jpg,a\ntest/0.jpg,b", "train/0.jpg": None, "test/0.jpg": None},
    )
    assert read_captions_by_path(tmp_path) == {"train/0.jpg": (["a"], "train"), "test/0.jpg": (["b"], "test")}


def test_sidecar_files_are_parsed(tmp_path):
    images = dict.fromkeys(["train/a.JPG", "test/a.png", "caption 1.jpg", "alone.jpg", "empty.jpg"])
    texts = {
        "train/a.TXT": "\ufeffone\r\n\r\ntwo, too\r\n",
        "test/a.png.txt": "三",
        "caption 1.txt": "x.jpg",
        "empty.txt": "",
    }
    write_files(tmp_path, images | texts | {"config.json": "{}", "README.txt": "no caption"})
    assert read_captions_by_path(tmp_path) == {
        "train/a.JPG": (["one", "two, too"], "train"),
        "test/a.png": (["三"], "test"),
        "caption 1.jpg": (["x.jpg"], None),
    }
    problems = " ".join(read_dataset(tmp_path).problems)
    assert "alone.jpg" in problems and "empty.jpg" in problems


def test_table_takes_precedence_over_sidecar_files(tmp_path):
    write_files(tmp_path, {"a.jpg": None, "a.txt": "0 0.5 0.5 0.2 0.2", "sheet.csv": "image,caption\na.jpg,a dog"})
    assert read_captions_by_path(tmp_path) == {"a.jpg": (["a dog"], None)}


def test_duplicate_table_of_kaggle_flickr30k_is_read_once(tmp_path):
    table = "image_name| comment_number| comment\na.jpg| 0| A man , seated .\na.jpg| 4   A dog runs .\n"
    write_files(tmp_path, {"results.csv": table, "flickr30k_images/results.csv": table, "flickr30k_images/a.jpg": None})
    assert read_captions_by_path(tmp_path) == {"flickr30k_images/a.jpg": (["A man , seated .", "A dog runs ."], None)}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"metadata.jsonl": '{"file_name": "a.jpg", "text": "a"}\n{"file_na'}, "line 2"),
        ({"metadata.jsonl": '{"file_name": "a.jpg", "label": 3}'}, "columns are: file_name, label"),
        ({"metadata.jsonl": '{"file_name": "a.jpg", "text": {"en": "a"}}'}, "is a dict, not a string"),
        ({"a.jpg": None, "a.txt": "\n"}, "are empty"),
        ({"a.jpg": None, "a.txt": "a" * 10_001}, "limit of 10,000"),
    ],
)
def test_invalid_directory_is_rejected(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        read_dataset(write_files(tmp_path, files))


@pytest.mark.slow
def test_model_learns_non_english_sidecar_captions(tmp_path, capsys):
    captions = {"red": "un carré très rouge", "green": "एक हरा वर्ग है", "blue": "一个蓝色的方块"}
    for split, copy_count in (("train", 8), ("val", 1)):
        (tmp_path / "data" / split).mkdir(parents=True)
        for color, caption in captions.items():
            for copy in range(copy_count):
                Image.new("RGB", (8, 8 + copy_count), color).save(tmp_path / f"data/{split}/{color}{copy}.png")
                (tmp_path / f"data/{split}/{color}{copy}.txt").write_text(caption, encoding="utf-8")
    settings = QUICK_RUN | {"epochs": 25, "warm_epochs": 24}
    caption_jax.train("sat_soft", tmp_path / "data", tmp_path / "run", overrides=settings)
    assert "0.0% of the text is unknown" in capsys.readouterr().err
    images = [Image.new("RGB", (8, 8), color) for color in captions]
    assert caption_jax.load(tmp_path / "run").caption(images) == list(captions.values())
