"""Random data sets are written in each format and read back. Corrupted files raise only `UserError`.

`CAPTION_JAX_TEST_FUZZ_EXAMPLES` sets the number of corrupted files per format, for a longer run.
"""

import csv
import io
import os
from functools import partial

import pytest
from data_files import format_json_lines, write_files
from hypothesis import given, settings
from hypothesis import strategies as st

import caption_jax
from caption_jax import UserError
from caption_jax.data.reading import read_dataset

WORDS = st.text(st.sampled_from("abNA7é犬'\",;|#\\{}<>=-.") | st.characters(categories=["L"]), min_size=1, max_size=6)
CAPTIONS = st.lists(WORDS, max_size=4).map(lambda words: " ".join(["a", *words, "z"]))
NAMES = st.from_regex(r"([a-cé]{1,2}/)?[a-c0-2é犬][a-c0-2 _-]{0,4}[0-9]\.(jpg|png)", fullmatch=True)
DATASETS = st.dictionaries(
    NAMES,
    st.tuples(st.lists(CAPTIONS, min_size=1, max_size=3), st.sampled_from(["train", "val", "test"])),
    min_size=1,
    max_size=6,
)


def list_rows(dataset):
    return [(name, text, split) for name, (texts, split) in dataset.items() for text in texts]


def list_entries(dataset):
    return [{"file_name": name, "caption": text, "split": split} for name, text, split in list_rows(dataset)]


def group_by_split(dataset):
    splits = {split for _, split in dataset.values()}
    return {split: {name: texts for name, (texts, own) in dataset.items() if own == split} for split in splits}


def format_lists(dataset):
    return {f"{split}.txt": "\n".join(images) for split, images in group_by_split(dataset).items()}


def format_delimited(dataset, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows([("image", "caption", "split"), *list_rows(dataset)])
    return {"captions.csv": text.getvalue()}


def format_list_cells(dataset):
    rows = [(repr(texts), split, name) for name, (texts, split) in dataset.items()]
    csv.writer(text := io.StringIO()).writerows([("raw", "split", "filename"), *rows])
    return {"captions.csv": text.getvalue()}


def format_coco(dataset):
    return {
        f"annotations/captions_{split}2017.json": {
            "images": [{"id": number, "file_name": name} for number, name in enumerate(images)],
            "annotations": [
                {"image_id": n, "caption": text} for n, texts in enumerate(images.values()) for text in texts
            ],
        }
        for split, images in group_by_split(dataset).items()
    }


def format_karpathy(dataset):
    images = [
        {"filename": name, "split": split, "sentences": [{"raw": text} for text in texts]}
        for name, (texts, split) in dataset.items()
    ]
    return {"dataset_x.json": {"images": images}}


def format_token_file(dataset):
    lines = [f"{name}#{n}\t{text}\n" for name, (texts, _) in dataset.items() for n, text in enumerate(texts)]
    return {"x.token.txt": "".join(lines)} | format_lists(dataset)


def format_sidecars(dataset):
    sidecars = {f"{name}.txt": "\n".join(texts) for name, (texts, _) in dataset.items()}
    return dict.fromkeys(dataset) | sidecars | format_lists(dataset)


def format_worksheets(dataset):
    sheets = {
        split: [("Image", "Caption"), *((name, text) for name, texts in images.items() for text in texts)]
        for split, images in group_by_split(dataset).items()
    }
    return {"captions.xlsx": sheets}


FORMATS = {
    "csv": format_delimited,
    "semicolons": partial(format_delimited, delimiter=";", quoting=csv.QUOTE_ALL),
    "tsv": partial(format_delimited, delimiter="\t"),
    "bars": partial(format_delimited, delimiter="|"),
    "list cells": format_list_cells,
    "json": lambda dataset: {"captions.json": list_entries(dataset)},
    "json under a key": lambda dataset: {"captions.json": {"version": 1, "data": list_entries(dataset)}},
    "json by image": lambda dataset: {
        "captions.json": {n: {"caption": t, "split": s} for n, (t, s) in dataset.items()}
    },
    "json by split": lambda dataset: {"captions.json": group_by_split(dataset)},
    "json lines": lambda dataset: {"metadata.jsonl": format_json_lines(*list_entries(dataset))},
    "coco": format_coco,
    "karpathy": format_karpathy,
    "token file": format_token_file,
    "sidecars": format_sidecars,
    "xlsx": format_worksheets,
}


@pytest.mark.parametrize("format_name", FORMATS)
@given(dataset=DATASETS)
def test_dataset_round_trips(tmp_path_factory, format_name, dataset):
    directory = write_files(tmp_path_factory.mktemp("round_trip"), FORMATS[format_name](dataset))
    records = read_dataset(directory, derive_splits=False).records
    assert {record.image: (record.captions, record.split) for record in records} == dataset


FRAGMENTS = [*(bytes([byte]) for byte in b"\0\t\n\r \"',;|#[]{}:\\/.0\xff"), b"null", b"[]", b"{}", b"true", b"1e999"]
FRAGMENTS += [b"\\ud800", b"\\u0000", b".jpg", b"../", b'"image"', b'"caption"', b'"split"', b'"id"', "²".encode()]
EDITS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 12), st.sampled_from(FRAGMENTS)), min_size=1, max_size=4)


@pytest.mark.parametrize("format_name", FORMATS)
@settings(max_examples=int(os.environ.get("CAPTION_JAX_TEST_FUZZ_EXAMPLES", 15)))
@given(dataset=DATASETS, edits=EDITS, file_index=st.integers(0, 9))
def test_corrupted_file_is_read_or_rejected_without_a_traceback(
    tmp_path_factory, format_name, dataset, edits, file_index
):
    files = FORMATS[format_name](dataset)
    directory = write_files(tmp_path_factory.mktemp("corrupted"), files)
    path = directory / list(files)[file_index % len(files)]
    content = bytearray(path.read_bytes())
    for position, length, fragment in edits:
        start = int(position * len(content))
        content[start : start + length] = fragment
    path.write_bytes(content)
    try:
        assert all(
            split["captions"] >= split["images"] > 0 for split in caption_jax.inspect(directory)["splits"].values()
        )
    except UserError as error:
        assert str(error).endswith(".")
