"""Shards give the same records and images as the directory that they were packed from."""

import io
import json
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from shard_files import list_members, read_samples, write_parquet, write_tar, write_tfds, write_webdataset
from support import require_module

import caption_jax
from caption_jax import UserError
from caption_jax.data.formats.columns import ReadOptions
from caption_jax.data.reading import Selection, read_dataset
from caption_jax.data.shards.listing import find_shards
from caption_jax.data.shards.tar_members import iterate_members

needs_pyarrow, needs_tfds = require_module("pyarrow"), require_module("tensorflow_datasets")
WRITERS = [
    write_webdataset,
    pytest.param(write_parquet, marks=needs_pyarrow),
    pytest.param(write_tfds, marks=needs_tfds),
    pytest.param(lambda *arguments: write_tfds(*arguments, "parquet"), marks=[needs_tfds, needs_pyarrow], id="tfds_pq"),
]


@pytest.fixture(scope="module")
def samples(scenes):
    return read_samples(scenes)


def sort_samples(samples):
    return {split: sorted(items) for split, items in samples.items()}


@pytest.mark.parametrize("write_shards", WRITERS)
def test_shards_equal_the_directory_and_resume_at_every_sample(write_shards, scenes, samples, tmp_path):
    data = write_shards(tmp_path, samples)
    assert sort_samples(read_samples(data)) == sort_samples(samples)
    summary, expected = caption_jax.inspect(data), caption_jax.inspect(scenes)
    assert summary | {"format": ""} == expected | {"format": ""}
    for shard in find_shards(data, ReadOptions()).shards:
        whole = list(shard.iterate_samples())
        for index, sample in enumerate(whole):
            assert list(shard.iterate_samples(sample.next_position)) == whole[index + 1 :]


@given(
    st.lists(st.tuples(st.text("ab/é .", min_size=1, max_size=160), st.binary(max_size=1100)), max_size=5),
    st.sampled_from([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
    st.sampled_from(["", "long" * 30 + "/"]),
)
def test_tar_reader_equals_tarfile(members, tar_format, directory):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=tar_format, encoding="utf-8") as archive:
        for name, content in members:
            info = tarfile.TarInfo(f"{directory}x{name[: 40 if tar_format == tarfile.USTAR_FORMAT else None]}x")
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    with tarfile.open(fileobj=io.BytesIO(buffer.getvalue()), encoding="utf-8") as archive:
        expected = [(info.name, archive.extractfile(info).read(), info.offset_data) for info in archive]
    assert [member[:3] for member in iterate_members(buffer, 0)] == expected


def test_directory_glob_range_and_file_list_the_expected_shards(samples, tmp_path):
    write_webdataset(tmp_path, samples)
    (tmp_path / "train/00000.parquet").write_bytes(b"img2dataset's metadata")
    (tmp_path / "train/00000_stats.json").write_text("{}")
    (tmp_path / "train/._00000.tar").write_bytes(b"macOS metadata")
    train = [f"train/0000{index}.tar" for index in range(3)]
    for pattern, expected in {
        "": ["test/00000.tar", *train, "val/00000.tar"],
        "t*/*.tar": ["test/00000.tar", *train],
        "{train,val}/00000.tar": [train[0], "val/00000.tar"],
        "train/{00001..00002}.tar": train[1:],
        train[2]: train[2:],
    }.items():
        shards = find_shards(tmp_path / pattern, ReadOptions()).shards
        assert [shard.path for shard in shards] == [str(tmp_path / name) for name in expected]
    for pattern, message in {
        "train/{00001..00004}.tar": "missing.*00003.tar",
        "{0..999999999999}.tar": "limit",
        "x*.tar": "does not exist",
        "a.tar.gz": "Decompress",
    }.items():
        with pytest.raises(UserError, match=message):
            read_dataset(tmp_path / pattern)


def test_archive_of_images_beside_a_caption_file_is_not_a_shard(samples, tmp_path):
    write_tar(tmp_path / "images.tar", [sample[:2] for sample in samples["val"]])
    (tmp_path / "captions.csv").write_text("image,caption\na.jpg,A dog runs.\n")
    assert [record.captions for record in read_dataset(tmp_path).records] == [["A dog runs."]]


def test_splits_come_from_labels_or_from_the_same_hash_as_for_a_table(samples, tmp_path):
    members = [member for split, items in samples.items() for member in list_members(items, split=split)]
    assert read_samples(write_tar(tmp_path / "labeled/test.tar", members)) == samples
    items = [item for split_items in samples.values() for item in split_items]
    data = write_tar(tmp_path / "plain/00000.tar", list_members(items))
    (tmp_path / "captions.json").write_text(json.dumps([{"image": name, "caption": text} for name, _, text in items]))
    for split in ("train", "val", "test"):
        actual, expected = (
            [record.image for record in read_dataset(source, selection=Selection(split)).select_split(split)]
            for source in (data, tmp_path / "captions.json")
        )
        assert actual == expected


def test_caption_members_and_bad_samples(samples, tmp_path):
    image, other_image = (sample[1] for sample in samples["train"][:2])
    members = {
        "./a.JPG": image,
        "._a.JPG": "macOS metadata",
        "a.txt": "\ufeffOne.\r\n\r\nTwo.\r\n",
        "b.json": json.dumps({"caption": "Line\nbreak."}),
        "b.txt": "Line\nbreak.",
        "b.png": image,
        "c.png": image,
        "c.json": json.dumps({"sentences": [{"raw": "From JSON."}], "cocoid": 7}),
        "d.png": image,
        "e.txt": "No image.",
        "f.png": image,
        "f.txt": b"\xff",
    }
    write_tar(tmp_path / "train-0.tar", members.items())
    write_tar(tmp_path / "train-1.tar", [("b.png", other_image), ("b.txt", "Same key.")])
    dataset = read_dataset(tmp_path, derive_splits=False)
    assert {record.id: record.captions for record in dataset.records} == {
        "a.JPG": ["One.", "Two."],
        "train-0.tar/b.png": ["Line break."],
        7: ["From JSON."],
        "train-1.tar/b.png": ["Same key."],
    }
    assert [problem.rpartition("/")[2] for problem in dataset.problems] == ["d.png", "e", "f.png"]


def test_truncated_or_corrupt_tar_is_reported_wherever_it_is_damaged(samples, tmp_path):
    content = write_tar(path := tmp_path / "train.tar", list_members(samples["val"][:3])).read_bytes()
    end = len(content.rstrip(b"\0"))
    header_offsets = [member.content_offset - 512 for member in iterate_members(io.BytesIO(content), 0)]
    damaged = [content[:size] for size in range(0, end, 256)]
    damaged += [content[:offset] + b"?" + content[offset + 1 :] for offset in header_offsets]
    for variant in damaged:
        path.write_bytes(variant)
        try:
            dataset = read_dataset(path, derive_splits=False)
        except UserError as error:
            assert "train.tar" in str(error)
        else:
            assert "all samples from position" in dataset.problems[0]
            expected = [(name, captions) for name, _, captions in samples["val"][: len(dataset.records)]]
            assert [(record.image, record.captions) for record in dataset.records] == expected


@needs_pyarrow
def test_parquet_columns(samples, tmp_path):
    import pyarrow.parquet

    def write_rows(rows):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
        return tmp_path / "a.parquet"

    first, second = (sample[1] for sample in samples["train"][:2])
    rows = [
        {"jpg": image, "mask": b"?", "Text": text, "split": "Train"}
        for image, text in zip([first, second, first], "abc", strict=True)
    ]
    records = read_dataset(write_rows(rows), derive_splits=False).records
    assert [(record.split, record.captions) for record in records] == [("train", ["a", "c"]), ("train", ["b"])]
    path = write_rows([{"image": first, "short": "a", "long": "b"}])
    assert read_dataset(path, ReadOptions(caption_column="long")).records[0].captions == ["b"]
    with pytest.raises(UserError, match="--caption-column"):
        read_dataset(path)
    with pytest.raises(UserError, match=r"bytes of the images.*url"):
        read_dataset(write_rows([{"url": "https://example.com/a.jpg", "caption": "a"}]))
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match="truncated"):
        read_dataset(path)
