"""Tests of `read_dataset` on token files, tables, COCO JSON and Karpathy JSON."""

import csv
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import DATA_DIRECTORY, needs_data

import caption_jax
from caption_jax import UserError
from caption_jax.data.image_resolution import resolve_images
from caption_jax.data.reading import read_dataset

CAPTIONS = {
    "a.jpg": ['Player #4 says " hi " , twice .', "A"],
    "b.jpg": ['" Go " , he says ; she goes', "NA"],
    "c.jpg": ["Un café à côté", "一只狗在跑"],
}
ROWS = [(name, index, text) for name, texts in CAPTIONS.items() for index, text in enumerate(texts)]
TOKEN_FILE = "".join(f"{name}#{index}\t{text}\n" for name, index, text in ROWS)


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return path


def write_table(path, rows, **dialect):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def read_captions(data):
    return {record.image: record.captions for record in read_dataset(data).records}


def test_flickr8k_token_file_and_split_lists_are_parsed(tmp_path):
    write_file(tmp_path / "Flickr8k.token.txt", TOKEN_FILE + "d.jpg.1#0\tA stray\ne.jpg#0\tIn no list\n")
    write_file(tmp_path / "Flickr8k.lemma.token.txt", "a.jpg#0\tlemmas\n")
    for split, name in zip(("train", "dev", "test"), CAPTIONS, strict=True):
        write_file(tmp_path / f"Flickr_8k.{split}Images.txt", f"\ufeff{name}\r\n\r\n")
    dataset = read_dataset(tmp_path)
    assert {record.image: record.captions for record in dataset.list_assigned_records()} == CAPTIONS
    assert [record.split for record in dataset.list_assigned_records()] == ["train", "val", "test"]
    assert "d.jpg.1" in dataset.problems[0] and "e.jpg" in dataset.problems[1]


@needs_data
def test_real_flickr8k_has_the_official_split_sizes():
    dataset = read_dataset(DATA_DIRECTORY / "flickr8k")
    assert [len(dataset.select_split(name)) for name in ("train", "val", "test")] == [6000, 1000, 1000]
    assert {len(record.captions) for record in dataset.records} == {5}


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TOKEN_FILE.replace("\n", "\r\n"),
        "My captions\n\n" + TOKEN_FILE.replace("\n", "\n\t\n"),
        TOKEN_FILE.replace("\t", " "),
        TOKEN_FILE.replace("\t", ";").replace("\n", ";;\n"),
        "image\tcaption\n" + "".join(f"{name}\t{text}\n" for name, _, text in ROWS),
        "image_name| comment_number| comment\n"
        + "".join(f"{name}| {index}| {text}\n" for name, index, text in ROWS).replace("1| A", "1   A"),
    ],
)
def test_text_file_variants_are_parsed(tmp_path, text):
    assert read_captions(write_file(tmp_path / "captions.txt", text)) == CAPTIONS


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_spreadsheet_exports_are_parsed(tmp_path, delimiter):
    rows = [["Holiday photos", ""], [], ["Caption", " File Name"], *([text, name] for name, _, text in ROWS), ["", ""]]
    assert read_captions(write_table(tmp_path / "sheet.csv", rows, delimiter=delimiter)) == CAPTIONS


@given(
    st.lists(st.text("ab \"',;|\t\n#", min_size=1).filter(str.split), min_size=1, max_size=5), st.sampled_from(",;\t")
)
def test_any_caption_round_trips_through_csv(tmp_path_factory, texts, delimiter):
    path = write_table(
        tmp_path_factory.mktemp("csv") / "captions.csv",
        [["image", "caption"], *(["a.jpg", text] for text in texts)],
        delimiter=delimiter,
    )
    assert read_captions(path) == {"a.jpg": [" ".join(text.split()) for text in texts]}


def test_derived_splits_are_stable_as_data_is_added(tmp_path):
    def read_generated_table(count):
        return read_dataset(
            write_table(
                tmp_path / "captions.txt", [["image", "caption"], *([f"{index}.jpg", "x"] for index in range(count))]
            )
        )

    small_dataset, large_dataset = read_generated_table(100), read_generated_table(1000)
    assert [record.split for record in small_dataset.records] == [
        record.split for record in large_dataset.records[:100]
    ]
    assert 750 < len(large_dataset.select_split("train")) < 850
    assert "not the papers' splits" in large_dataset.problems[0]


def test_coco_annotations_are_joined_by_image_id(tmp_path):
    texts = {1: [f"caption {index}" for index in range(7)], 2: ["two lines"]}
    annotations = [{"image_id": "1", "caption": f" {text} "} for text in texts[1]]
    annotations.append({"image_id": 2, "caption": "two\nlines\n"})
    random.Random(0).shuffle(annotations)
    images = [{"id": 2, "file_name": "2.jpg"}, {"id": 1, "file_name": "1.jpg"}, {"id": 3, "file_name": "3.jpg"}]
    for split in ("train", "val"):
        write_file(tmp_path / f"annotations/captions_{split}2017.json", {"images": images, "annotations": annotations})
        write_file(tmp_path / f"annotations/instances_{split}2017.json", {"images": images, "annotations": [{}]})
        (tmp_path / f"{split}2017").mkdir()
        for name in ("1.jpg", "2.JPG"):
            Image.new("RGB", (2, 2), "red" if split == "val" else "blue").save(tmp_path / f"{split}2017" / name)
    dataset = read_dataset(tmp_path)
    assert {record.id: sorted(record.captions) for record in dataset.select_split("val")} == texts
    assert "3.jpg" in dataset.problems[0]
    assert resolve_images(dataset.select_split("val"), dataset.root) == [
        tmp_path / "val2017" / name for name in ("2.JPG", "1.jpg")
    ]


def test_karpathy_json_is_parsed(tmp_path):
    def create_entry(name, split, **fields):
        return {"filename": name, "split": split, "sentences": [{"raw": "A Dog!", "tokens": ["a", "dog"]}], **fields}

    images = [
        create_entry("a.jpg", "restval", cocoid=7, filepath="val2014"),
        create_entry("b.jpg", "val"),
        create_entry("c.jpg", "Test"),
    ]
    records = read_dataset(write_file(tmp_path / "dataset_coco.json", {"images": images})).records
    assert [(r.id, r.split, r.directory) for r in records] == [
        (7, "train", "val2014"),
        ("b.jpg", "val", ""),
        ("c.jpg", "test", ""),
    ]
    assert records[0].captions == ["A Dog!"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
        ("a.json", b'{"images": [{"filename": "a.j', "is truncated"),
        ("a.json", b"", "is empty"),
        ("a.json", b"[1, 2]", "neither COCO"),
        ("a.json", b"[" * 100_000, "not valid JSON"),
        ("a.json", b'{"annotations": [{"image_id": 1, "bbox": []}]}', "no caption column"),
        ("a.txt", b" \n", "is empty"),
        ("a.txt", "a.jpg#0\tcafé".encode("latin-1"), "not UTF-8"),
        ("a.txt", b"some notes\n", "contains no captions"),
        ("a.txt", b"a.jpg#0\t" + b"x" * 20_000, "exceeds the limit"),
        ("a.csv", b'image,caption\na.jpg,"open\nb.jpg,next\n', "Line 2"),
        ("a.csv", b'image,caption\na.jpg,"open\nb.jpg,shut"\n', "Line 2.*extends into"),
        ("a.csv", b"image,caption,split\na.jpg,x,train\na.jpg,y,test\n", "Line 3"),
        ("a.txt", b"a.jpg#0\ta dog\tchecked\n", "third column"),
        ("a.csv", b"a.jpg,0,a dog\n", "no header"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_file_error_states_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_dataset(tmp_path / name)


def test_inspect_reports_every_bad_image(tmp_path):
    write_file(tmp_path / "captions.txt", "image,caption,split\na.jpg,a dog,train\nb.jpg,a cat,val\nc.jpg,a dog,test\n")
    Image.new("RGB", (2, 2)).save(tmp_path / "a.jpg")
    write_file(tmp_path / "b.jpg", "")
    inspection = caption_jax.inspect(tmp_path)
    assert inspection["splits"]["val"] == {"images": 1, "captions": 1, "unknown_word_rate": 0.5}
    assert "empty" in inspection["problems"][0]
    assert inspection["problems"][1] == "c.jpg cannot be used: the file is missing"
