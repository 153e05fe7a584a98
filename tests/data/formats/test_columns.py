"""Tests of the schemas of public data sets, and of how columns are identified in every format."""

import csv
import io
import json

import pytest
from data_files import format_json_lines, read_captions_by_path, write_files

import caption_jax
from caption_jax import UserError
from caption_jax.data.reading import read_dataset

EXPECTED = {"images/a1.jpg": (["A dog, running.", "A pet."], None), "images/b2.jpg": (["A cat."], None)}
PAIRS = [("a1", "A dog, running."), ("a1", "A pet."), ("b2", "A cat.")]
LISTS = {"a1": ["A dog, running.", "A pet."], "b2": ["A cat."]}


def format_csv(*rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


FILES = {
    "json lines suffix": (
        "descriptions.jsonlines",
        format_json_lines(*({"example_id": k, "image_file": f"{k}.jpg", "description": t} for k, t in PAIRS)),
    ),
    "json without suffix": ("captions", format_json_lines(*({"img": f"{k}.jpg", "alt": t} for k, t in PAIRS))),
    "flickr30k csv": (
        "flickr_annotations_30k.csv",
        format_csv(
            ["raw", "sentids", "split", "filename", "img_id"],
            *([json.dumps(texts), "[0, 1]", "", f"{key}.jpg", 0] for key, texts in LISTS.items()),
        ),
    ),
    "other aliases": ("x.csv", format_csv(["pic", "alt", "origin"], *([f"{k}.jpg", t, "web"] for k, t in PAIRS))),
    "unknown image column": ("x.csv", format_csv(["", "Bild", "Text"], *([0, f"{k}.jpg", t] for k, t in PAIRS))),
    "id and path": ("x.csv", format_csv(["image_id", "img_path", "text"], *([7, f"{k}.jpg", t] for k, t in PAIRS))),
    "numbered captions": ("x.csv", format_csv(["id", "caption_1", "caption_2"], *([k, *t] for k, t in LISTS.items()))),
    "language suffix": ("x.csv", format_csv(["image", "caption_id", "caption_en"], *([k, 0, t] for k, t in PAIRS))),
    "workbook": (
        "captions.xlsx",
        {
            "Notes": [["Checked in May"]],
            "Data": [["Holiday"], [], [None, "File Name", "Caption"], *([None, f"{k}.jpg", t] for k, t in PAIRS), []],
        },
    ),
    "workbook without header": ("captions.xlsx", {"Sheet": [[f"{k}.jpg", t] for k, t in PAIRS]}),
    "flickr8k-cn": ("flickr8kzhc.caption.txt", "".join(f"{k}.jpg#zhc#0 {t}\n" for k, t in PAIRS)),
    "flickr8k-cn stems": ("flickr8kzhc.caption.txt", "".join(f"{k}#zhc#0 {t}\n" for k, t in PAIRS)),
    "roco": ("captions.txt", "".join(f"{k}\t {t}\n" for k, t in PAIRS)),
    "roco with title": ("captions.txt", "Radiology captions\n\n" + "".join(f"{k}\t{t}\n" for k, t in PAIRS)),
    "stems without header": ("captions.csv", format_csv(*PAIRS)),
    "line break without header": ("captions.csv", format_csv(*((f"{k}.jpg", t.replace(" ", "\n")) for k, t in PAIRS))),
    "captions first": ("captions.csv", format_csv(*([t, f"{k}.jpg"] for k, t in PAIRS))),
    "colons": ("captions.txt", "".join(f"{k}.jpg: {t}\n" for k, t in PAIRS)),
    "dashes": ("captions.txt", "".join(f"{k}.jpg - {t}\n" for k, t in PAIRS)),
    "unnamed last column": ("x.csv", format_csv(["image", "caption", ""], *([k, t, "web"] for k, t in PAIRS))),
    "id and name": ("x.csv", format_csv(["image_id", "name", "caption"], *([7, f"{k}.jpg", t] for k, t in PAIRS))),
    "json pairs": ("x.json", [[f"{key}.jpg", text] for key, text in PAIRS]),
    "json columns": ("x.json", {"image": [key for key, _ in PAIRS], "caption": [text for _, text in PAIRS]}),
    "pandas columns": ("x.json", {"image": {"0": "a1", "1": "b2"}, "text": dict(enumerate(LISTS.values()))}),
    "mixed keys": ("x.json", [{"image": "a1", "text": json.dumps(LISTS["a1"])}, {"image": "b2", "caption": "A cat."}]),
    "kohya": ("meta_cap.json", {key: {"caption": texts, "tags": "x"} for key, texts in LISTS.items()}),
    "mapping to lists": ("captions.json", {f"{key}.jpg": texts for key, texts in LISTS.items()}),
    "mapping under a key": ("x.json", {"version": 1, "data": {f"{key}.jpg": texts for key, texts in LISTS.items()}}),
    "textcaps": (
        "TextCaps_0.1.json",
        {
            "dataset_name": "textcaps",
            "data": [{"image_id": k, "image_name": k, "caption_str": t, "reference_strs": LISTS[k]} for k, t in PAIRS],
        },
    ),
    "entries under annotations": ("x.json", {"annotations": [{"image": f"{k}.jpg", "caption": t} for k, t in PAIRS]}),
    "entries under images": (
        "x.json",
        {"images": [{"file_name": f"{k}.jpg", "captions": t} for k, t in LISTS.items()]},
    ),
    "hugging face objects": (
        "x.jsonl",
        format_json_lines(*({"image": {"path": f"{k}.jpg"}, "sentences": {"raw": t, "imgid": 1}} for k, t in PAIRS)),
    ),
    "urls": ("x.csv", format_csv(["url", "caption"], *([f"https://example.com/p/{k}.jpg?s=1", t] for k, t in PAIRS))),
    "windows paths": ("x.csv", format_csv(["path", "caption"], *([f"C:\\My set\\{k}.JPG", t] for k, t in PAIRS))),
}


@pytest.mark.parametrize("case", FILES)
def test_schema_is_read_by_path_and_by_directory(tmp_path, case):
    name, content = FILES[case]
    write_files(tmp_path, {name: content, **dict.fromkeys(EXPECTED)})
    assert read_captions_by_path(tmp_path) == read_captions_by_path(tmp_path / name) == EXPECTED


def test_rejected_and_precanned_captions_are_excluded(tmp_path):
    annotations = [
        {"image_id": 0, "caption": "kept", "is_rejected": False, "is_precanned": False},
        {"image_id": 0, "caption": "spam", "is_rejected": True, "is_precanned": False},
        {"image_id": 0, "caption": "Quality issues", "is_rejected": False, "is_precanned": True},
    ]
    write_files(tmp_path, {"a.json": {"images": [{"id": 0, "file_name": "a.jpg"}], "annotations": annotations}})
    write_files(tmp_path, {"b.json": annotations})
    for name in ("a.json", "b.json"):
        dataset = read_dataset(tmp_path / name)
        assert [record.captions for record in dataset.records] == [["kept"]]
        assert "rejected or precanned (2)" in dataset.problems[0]


def test_integer_id_zero_is_an_image(tmp_path):
    entries = [{"image_id": number, "caption": f"number {number}"} for number in (0, 1)]
    write_files(tmp_path, {"captions.json": entries, "0.jpg": None, "1.jpg": None})
    assert read_captions_by_path(tmp_path) == {"0.jpg": (["number 0"], None), "1.jpg": (["number 1"], None)}


def test_caption_sidecars_take_precedence_over_tags(tmp_path):
    write_files(tmp_path, {"a.png": None, "a.caption": "a dog", "a.txt": "dog, grass", "a.npz": b"\0"})
    assert read_captions_by_path(tmp_path) == {"a.png": (["a dog"], None)}


UNCLEAR_ROWS = [["Foto", "Maske", "Inhalt", "Notiz", "Teil"], ["a.jpg", "b.jpg", "a dog", "blurred", "test"]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.csv", format_csv(*UNCLEAR_ROWS, delimiter=";")),
        ("x.json", [dict(zip(*UNCLEAR_ROWS, strict=True))]),
        ("x.jsonl", format_json_lines(dict(zip(*UNCLEAR_ROWS, strict=True)))),
        ("x.xlsx", {"Sheet": UNCLEAR_ROWS}),
    ],
)
def test_unclear_columns_are_listed_and_can_be_named(tmp_path, name, content):
    write_files(tmp_path, {name: content, "a.jpg": None, "b.jpg": None})
    for data in (tmp_path, tmp_path / name):
        with pytest.raises(UserError, match=r"Foto, Maske, Inhalt, Notiz, Teil\. Choose one with --caption-column"):
            read_dataset(data)
        with pytest.raises(UserError, match="--image-column"):
            caption_jax.inspect(data, caption_column="Inhalt")
        with pytest.raises(UserError, match="no split column Part"):
            caption_jax.inspect(data, image_column="Foto", caption_column="Inhalt", split_column="Part")
        columns = {"image_column": "foto", "caption_column": "Inhalt", "split_column": "5"}
        assert read_captions_by_path(data, **columns) == {"a.jpg": (["a dog"], "test")}


@pytest.mark.parametrize("text", ["a.jpg,a dog,web\n", "a dog\ta.jpg\t7\n", "7,a.jpg,a dog\n", "a.jpg,0,a dog\n"])
def test_table_without_a_header_needs_column_numbers(tmp_path, text):
    write_files(tmp_path, {"captions.csv": text * 2, "a.jpg": None})
    with pytest.raises(UserError, match="no header"):
        read_dataset(tmp_path)
    cells = text.replace("\t", ",").strip().split(",")
    columns = {"image_column": str(cells.index("a.jpg") + 1), "caption_column": str(cells.index("a dog") + 1)}
    assert read_captions_by_path(tmp_path, **columns) == {"a.jpg": (["a dog"] * 2, None)}


@pytest.mark.parametrize("header", ["image,text,alt", "image,caption_en,caption_de", "image,comment,description"])
def test_two_kinds_of_caption_column_are_ambiguous(tmp_path, header):
    with pytest.raises(UserError, match="several possible caption columns"):
        read_dataset(write_files(tmp_path, {"captions.csv": f"{header}\na.jpg,one,two\n"}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,caption\na.jpg,a dog,web\nb.jpg,a cat,web\n", "name every column"),
        ("painting,emotion,utterance\nnight,awe,a sky\n", "columns are: painting, emotion, utterance"),
    ],
)
def test_unknown_columns_are_not_read_as_captions(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_dataset(write_files(tmp_path, {"captions.csv": text}))


def test_column_flags_reach_the_commands(tmp_path, run_command):
    write_files(tmp_path, {"x.csv": format_csv(*UNCLEAR_ROWS), "out.json": {"a.jpg": "a dog"}})
    flags = ("--image-column", "Foto", "--caption-column", "Inhalt", "--split-column", "Teil")
    assert json.loads(run_command("inspect", tmp_path / "x.csv", "--records", *flags)[1]) == {
        "image": "a.jpg",
        "split": "test",
        "captions": ["a dog"],
    }
    output = run_command("score", tmp_path / "out.json", "--references", tmp_path, "--no-meteor", "--json", *flags)[1]
    assert json.loads(output)["ROUGE-L"] == 100
