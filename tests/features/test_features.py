"""Tests extraction into the feature store, from images and from precomputed region files."""

import base64
import itertools

import numpy as np
import pytest
from PIL import Image
from support import DATA_DIRECTORY, needs_data

from caption_jax import UserError
from caption_jax.data.reading import read_dataset
from caption_jax.data.records import Record
from caption_jax.encoders import Encoder
from caption_jax.features import extraction
from caption_jax.features.extraction import ImageFeatureSource
from caption_jax.features.inputs import identify_inputs
from caption_jax.features.region_files import RegionFiles

ARRAY_NAMES = ["regions", "boxes"]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPTION_JAX_CACHE", str(tmp_path / "cache"))


def extract_features(source, records, directory, array_names, max_failures=0):
    return extraction.extract_features(source, identify_inputs(source, records, directory), array_names, max_failures)


class CountingImageSource(ImageFeatureSource):
    """Counts the images that it encodes, and raises `KeyboardInterrupt` after `stop_after` of them."""

    def __init__(self, stop_after=None, image_size=16):
        super().__init__(Encoder("pixels", image_size=image_size, precision="float32"))
        self.encoded_count, self.stop_after = 0, stop_after

    def compute_features(self, locations):
        for arrays in super().compute_features(locations):
            if self.encoded_count == self.stop_after:
                raise KeyboardInterrupt
            self.encoded_count += 1
            yield arrays


@pytest.fixture
def records(tmp_path):
    for level in range(10):
        Image.new("L", (9, 9), 25 * level).save(tmp_path / f"{level}.png")
    return [Record(f"{level}.png", level) for level in range(10)]


def read_gray_levels(result):
    first_pixels = result.features.read_batch(range(len(result.records)))["regions"][:, 0, 0]
    return np.rint((first_pixels + 1) * 127.5 / 25).tolist()


def test_extraction_resumes_and_encodes_each_image_once(records, tmp_path, monkeypatch):
    monkeypatch.setattr(extraction, "_SHARD_IMAGES", 3)
    with pytest.raises(KeyboardInterrupt):
        extract_features(CountingImageSource(stop_after=7), records, tmp_path, ARRAY_NAMES)
    for expected_count in (3, 0):
        source = CountingImageSource()
        assert read_gray_levels(extract_features(source, records, tmp_path, ARRAY_NAMES)) == list(range(10))
        assert source.encoded_count == expected_count


def test_extraction_recomputes_stale_or_corrupt_features(records, tmp_path):
    store = extract_features(CountingImageSource(), records, tmp_path, ARRAY_NAMES).features.store
    [shard] = store.directory.glob("*.safetensors")
    Image.new("L", (9, 9), 250).save(tmp_path / "0.png")
    source = CountingImageSource()
    assert read_gray_levels(extract_features(source, records, tmp_path, ARRAY_NAMES)) == [10, *range(1, 10)]
    assert source.encoded_count == 1
    assert (
        extract_features(CountingImageSource(image_size=32), records, tmp_path, ARRAY_NAMES).features.max_region_count
        == 16
    )
    shard.write_bytes(shard.read_bytes()[:-100])
    assert read_gray_levels(extract_features(source, records, tmp_path, ARRAY_NAMES)) == [10, *range(1, 10)]
    assert source.encoded_count == 10


def test_extraction_error_lists_all_unusable_images(records, tmp_path):
    (tmp_path / "2.png").unlink()
    (tmp_path / "5.png").write_bytes(b"")
    (tmp_path / "7.png").write_bytes((tmp_path / "7.png").read_bytes()[:45])
    with pytest.raises(UserError, match=r"(?s)3 of 10.*2\.png.*missing.*5\.png.*7\.png"):
        extract_features(CountingImageSource(), records, tmp_path, ARRAY_NAMES, max_failures=2)
    usable = extract_features(CountingImageSource(), records, tmp_path, ARRAY_NAMES, max_failures=3)
    assert read_gray_levels(usable) == [record.id for record in usable.records] == [0, 1, 3, 4, 6, 8, 9]


REGIONS = {
    image_id: np.random.default_rng(image_id).random((count, 16), np.float32)
    for image_id, count in [(7, 10), (42, 100), (9, 12)]
}
RECORDS = [Record(f"COCO_{image_id}.jpg", image_id) for image_id in REGIONS]


def format_tsv_line(image_id, regions):
    boxes = np.tile(np.float32([10, 20, 50, 100]), (len(regions), 1))
    return "\t".join(
        [
            str(image_id),
            "100",
            "200",
            str(len(regions)),
            *(base64.b64encode(array).decode() for array in (boxes, regions)),
        ]
    )


def test_tsv_files_and_npz_directories_give_equal_batches(tmp_path):
    lines = list(itertools.starmap(format_tsv_line, reversed(REGIONS.items())))
    (tmp_path / "tsv").mkdir()
    (tmp_path / "tsv/train.tsv.0").write_bytes(f"\ufeff{lines[0]}\r\n\r\n{lines[1]}\r\n".encode())
    (tmp_path / "tsv/train.tsv.1").write_text(lines[2])
    (tmp_path / "cocobu_att").mkdir()
    for image_id, regions in REGIONS.items():
        np.savez_compressed(tmp_path / f"cocobu_att/{image_id}.npz", feat=regions)
    batches = [
        extract_features(RegionFiles(), RECORDS, directory, ARRAY_NAMES).features.read_batch([0, 1, 2])
        for directory in (tmp_path / "tsv", tmp_path)
    ]
    for batch in batches:
        for row, regions in enumerate(REGIONS.values()):
            assert (batch["regions"][row][batch["mask"][row]] == regions.astype(np.float16)).all()
    np.testing.assert_allclose(batches[0]["boxes"][0, 0], [0.1, 0.1, 0.5, 0.5], atol=1e-3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (format_tsv_line(9, REGIONS[9])[:-7], r"line 3 of a\.tsv \(id 9\) is truncated"),
        (format_tsv_line(9, REGIONS[9])[:-64], r"line 3 of a\.tsv \(id 9\) is truncated"),
        (format_tsv_line(9, REGIONS[9][:, :8].copy()), "differ in width"),
        (format_tsv_line(7, REGIONS[9]), "Line 3 .* repeats the id 7 of line 1"),
        (format_tsv_line(9, REGIONS[9] * np.nan), r"COCO_9\.jpg: its features contain NaN"),
        (format_tsv_line(9, REGIONS[9][:0]), r"COCO_9\.jpg: line 3"),
        ("", r"COCO_9\.jpg: no TSV line has its id"),
    ],
    ids=["truncated", "truncated at base64 boundary", "width mismatch", "duplicate id", "nan", "no regions", "missing"],
)
def test_invalid_tsv_line_raises_descriptive_error(tmp_path, line, message):
    (tmp_path / "a.tsv").write_text("\n".join([format_tsv_line(7, REGIONS[7]), format_tsv_line(42, REGIONS[42]), line]))
    with pytest.raises(UserError, match=message):
        extract_features(RegionFiles(), RECORDS, tmp_path / "a.tsv", ARRAY_NAMES)


@needs_data
def test_published_bottom_up_features_match_their_archive():
    dataset = read_dataset(DATA_DIRECTORY / "bottom_up")
    batch = extract_features(RegionFiles(), dataset.records, dataset.root, ARRAY_NAMES).features.read_batch([0])
    expected = np.load(DATA_DIRECTORY / f"bottom_up/cocobu_att/{dataset.records[0].id}.npz")["feat"]
    np.testing.assert_allclose(batch["regions"][batch["mask"]], expected, rtol=1e-3, atol=1e-4)
    assert 0.9 < batch["boxes"].max() <= 1
