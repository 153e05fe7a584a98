"""Tests of stated splits, split lists, derived splits and images that are in several splits."""

import shutil
from collections import Counter

import pytest
from data_files import format_json_lines, read_splits, write_files
from hypothesis import given
from hypothesis import strategies as st

import caption_jax
from caption_jax import UserError
from caption_jax.data.reading import read_dataset

TABLE = "image,caption\n" + "".join(f"images/{name}.jpg,caption {name}\n" for name in ("a", "b", "c", "d"))
LISTED = {"images/a.jpg": "train", "images/b.jpg": "train", "images/c.jpg": "val", "images/d.jpg": "test"}


def format_table(labels):
    return "image,caption,split\n" + "".join(f"{name},x,{label}\n" for name, label in labels.items())


def test_derived_split_hashes_the_relative_path(tmp_path):
    write_files(tmp_path, {"captions.csv": format_table({f"product_{n}/front.png": "" for n in range(200)})})
    counts = Counter(read_splits(tmp_path).values())
    assert 145 <= counts["train"] <= 175 and 10 <= counts["val"] <= 30 and 10 <= counts["test"] <= 30


def test_derived_split_does_not_depend_on_how_the_data_is_named(tmp_path):
    names = [f"{number}.png" for number in range(40)]
    write_files(tmp_path, {"set/captions.csv": format_table(dict.fromkeys(names, "")), "set/0.png": None})
    assert read_splits(tmp_path) == read_splits(tmp_path / "set") == read_splits(tmp_path / "set/captions.csv")


@pytest.mark.parametrize(
    ("directory", "expected"),
    [("eval", "test"), ("Evaluation", "test"), ("dev", "val"), ("val2017", "val"), ("latest", None), ("trains", None)],
)
def test_directory_names_follow_hugging_face(tmp_path, directory, expected):
    entry = format_json_lines({"file_name": "0.jpg", "text": "x"})
    write_files(tmp_path, {"train/metadata.jsonl": entry, f"{directory}/metadata.jsonl": entry})
    splits = {record.id: record.split for record in read_dataset(tmp_path, derive_splits=False).records}
    assert splits == {"train/0.jpg": "train", f"{directory}/0.jpg": expected}


def test_unknown_labels_are_excluded_and_reported(tmp_path):
    labels = {"a.jpg": "Train", "b.jpg": "test", "c.jpg": "qual_dev", "d.jpg": "qual_test", "e.jpg": "validation"}
    dataset = read_dataset(write_files(tmp_path, {"captions.csv": format_table(labels)}))
    assert [(r.image, r.split) for r in dataset.list_assigned_records()] == [
        ("a.jpg", "train"),
        ("b.jpg", "test"),
        ("e.jpg", "val"),
    ]
    assert "qual_dev (1), qual_test (1)" in dataset.problems[0]
    with pytest.raises(UserError, match="only unknown split labels: 0"):
        read_dataset(write_files(tmp_path, {"captions.csv": format_table({"a.jpg": "0"})}))


@given(st.lists(st.sampled_from(["", "train", "test", "qual_dev"]), min_size=1, max_size=4))
def test_added_rows_never_change_other_rows(tmp_path_factory, added_labels):
    labels = {f"{number}.jpg": "train" if number < 150 else "test" for number in range(180)}
    directory = write_files(tmp_path_factory.mktemp("rows"), {"captions.csv": format_table(labels)})
    expected = read_splits(directory)
    added = {f"new{number}.jpg": label for number, label in enumerate(added_labels)}
    write_files(directory, {"captions.csv": format_table(labels | added)})
    assert "val" in expected.values() and expected.items() <= read_splits(directory).items()


@pytest.mark.parametrize(
    "lists",
    [
        {
            "train.csv": "image\nimages/a.jpg\nimages/b.jpg\n",
            "val.csv": "image\nimages/c.jpg",
            "test.csv": "image\nd.jpg",
        },
        {"train.txt": "\ufeffa\r\nb\r\n\r\n", "valid.txt": "c\n", "test.txt": "d\n"},
        {"splits/train.txt": "a.jpg 0\nb.jpg 1\n", "splits/dev.txt": "c.jpg 0\n", "splits/eval.txt": "d.jpg 1\n"},
        {"val.csv": ",file_name\n7,c.jpg\n", "test_images.csv": "Test photos;\nImage;Label\nd.jpg;cat\n"},
        {
            "train.json": ["a.jpg", "b.jpg"],
            "val.json": [{"image": "c.jpg"}],
            "test.xlsx": {"S": [["image"], ["d.jpg"]]},
        },
        {"splits.json": {"train": ["a", "b"], "val": ["c"], "test": ["d"]}},
        {"split.csv": "image,split\na.jpg,train\nb.jpg,train\nc.jpg,val\nd.jpg,test\n"},
        {"val.csv": "image,caption\nimages/c.jpg,caption c\n", "test.csv": "image,caption\nimages/d.jpg,caption d\n"},
    ],
)
def test_split_lists_are_honored(tmp_path, lists):
    write_files(tmp_path, {"captions.csv": TABLE} | lists)
    assert read_splits(tmp_path) == read_splits(tmp_path / "captions.csv") == LISTED


def test_split_lists_apply_to_sidecar_files(tmp_path):
    sidecars = {name.replace(".jpg", ".txt"): "a dog" for name in LISTED}
    assert (
        read_splits(write_files(tmp_path, dict.fromkeys(LISTED) | sidecars | {"val.txt": "c", "test.txt": "d"}))
        == LISTED
    )


def test_image_directories_give_the_splits_of_bare_names(tmp_path):
    files = dict.fromkeys(f"images/{split}/{name[-5:]}" for name, split in LISTED.items())
    write_files(tmp_path, {"captions.csv": TABLE.replace("images/", "")} | files)
    assert list(read_splits(tmp_path).values()) == list(LISTED.values())


def test_empty_split_list_is_reported(tmp_path):
    assert "test.txt" in read_dataset(write_files(tmp_path, {"captions.csv": TABLE, "test.txt": ""})).problems[0]


def test_image_in_two_lists_is_an_error(tmp_path):
    with pytest.raises(UserError, match="two split lists"):
        read_dataset(write_files(tmp_path, {"captions.csv": TABLE, "train.txt": "a.jpg", "test.txt": "a.jpg"}))


def test_flickr_without_its_lists_is_marked_as_not_comparable(tmp_path):
    names = [f"{1000268201 + number}_693b08cb0e.jpg" for number in range(60)]
    write_files(tmp_path, {"captions.txt": format_table(dict.fromkeys(names, ""))})
    assert "official training split" in caption_jax.inspect(tmp_path)["problems"][0]
    predictions = {name: "x" for name, split in read_splits(tmp_path).items() if split == "test"}
    assert caption_jax.score(predictions, tmp_path, "test", meteor=False)["derived_split"] is True


def test_inspect_reports_identical_images_in_different_splits(tmp_path):
    labels = {"a.jpg": "train", "b.jpg": "train", "c.jpg": "val", "d.jpg": "test"}
    write_files(tmp_path, {"captions.csv": format_table(labels)} | dict.fromkeys(labels))
    shutil.copy(tmp_path / "a.jpg", tmp_path / "b.jpg")
    assert caption_jax.inspect(tmp_path)["problems"] == []
    shutil.copy(tmp_path / "a.jpg", tmp_path / "d.jpg")
    [problem] = caption_jax.inspect(tmp_path)["problems"]
    assert problem.endswith("(1): a.jpg (train) = d.jpg (test)")
