"""Tests of the TFDS reader, with real TFDS builders and local files instead of downloads."""

import hashlib
import io
import json
import shutil

import pytest
from PIL import Image
from support import QUICK_RUN, require_module

import caption_jax
from caption_jax import UserError
from caption_jax.data.formats.columns import ReadOptions
from caption_jax.data.image_resolution import resolve_images
from caption_jax.data.images import load_image
from caption_jax.data.reading import read_dataset
from caption_jax.data.shards import tfds as tfds_format

pytestmark = require_module("tensorflow_datasets")


@pytest.fixture
def tfds(tmp_path, monkeypatch):
    library = tfds_format._import_tfds()
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr(library.core.constants, "DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr(library.download.DownloadManager, "download_and_extract", None)
    return library


def write_coco_downloads(scenes, directory):
    """Write the extracted COCO and Karpathy archives, and return each image's split and captions by id."""
    entries = json.loads((scenes / "dataset_shapes.json").read_text())["images"]
    images = {"train2014": [], "val2014": []}
    for index, entry in enumerate(entries):
        entry["split"] = "restval" if 30 <= index < 40 else entry["split"]
        part = "train2014" if entry["split"] == "train" else "val2014"
        (directory / part).mkdir(exist_ok=True, parents=True)
        name = f"COCO_{part}_{index + 100:012}.jpg"
        Image.open(scenes / "images" / entry["filename"]).save(directory / part / name)
        images[part].append({"id": index + 100, "file_name": name, "width": 128, "height": 128})
        entry |= {
            "filename": name,
            "sentences": [{"sentid": 0, "raw": f"{sentence['raw']} é"} for sentence in entry["sentences"]],
        }
    (directory / "annotations").mkdir()
    for part, image_entries in images.items():
        categories = [{"id": index, "name": str(index)} for index in range(80)]
        document = {"images": image_entries, "annotations": [], "categories": categories}
        (directory / f"annotations/instances_{part}.json").write_text(json.dumps(document))
    (directory / "dataset_coco.json").write_text(json.dumps({"images": entries}))
    return {
        index + 100: (entry["split"].replace("restval", "train"), [sentence["raw"] for sentence in entry["sentences"]])
        for index, entry in enumerate(entries)
    }


@pytest.mark.slow
def test_coco_captions_is_prepared_trained_on_and_scored(tfds, scenes, tmp_path, monkeypatch):
    expected = write_coco_downloads(scenes, tmp_path / "downloads")
    name = "tfds:coco_captions"

    def get_local_paths(_, urls):
        return dict.fromkeys(urls, tmp_path / "downloads")

    with monkeypatch.context() as patch:
        patch.setattr(tfds.download.DownloadManager, "download_and_extract", get_local_paths)
        assert {record.id: (record.split, record.captions) for record in read_dataset(name).records} == expected
    records = read_dataset(name).select_split("test")
    with pytest.raises(UserError, match=r"dataset_coco.json.*Pass that file"):
        tfds_format.sort_as_karpathy(records)
    (extracted := tmp_path / "tfds/downloads/extracted/ZIP.caption_datasets.zip").mkdir(parents=True)
    shutil.move(tmp_path / "downloads/dataset_coco.json", extracted)
    expected_ids = [image_id for image_id, (split, _) in expected.items() if split == "test"]
    assert tfds_format.is_coco_record(records[0]) and [record.id for record in records] != expected_ids
    assert [record.id for record in tfds_format.sort_as_karpathy(records)] == expected_ids
    shutil.rmtree(tmp_path / "downloads")
    assert caption_jax.train("sat_hard", name, tmp_path / "run", overrides=QUICK_RUN)["images"] == 7
    scores = caption_jax.evaluate(tmp_path / "run", out=tmp_path / "predictions.json", meteor=False)
    assert scores["BLEU-1"] > 10
    assert caption_jax.score(tmp_path / "predictions.json", name, "test", meteor=False) == scores


def prepare_custom_dataset(tfds, text_features, file_format="array_record", dataset_name="custom_dataset"):
    class CustomDataset(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        name, VERSION = dataset_name, tfds.core.Version("1.0.0")

        def _info(self):
            features = {"frame": tfds.features.Image(), **{key: tfds.features.Text() for key in text_features}}
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, _):
            return {"train": self._generate_examples([0, 0, 1]), "validation": self._generate_examples([2])}

        def _generate_examples(self, shades):
            for key, shade in enumerate(shades):
                Image.new("RGB", (4, 4), (shade, 0, 0)).save(buffer := io.BytesIO(), "PNG")
                yield key, {"frame": io.BytesIO(buffer.getvalue()), **dict.fromkeys(text_features, f"影 {shade}")}

    builder = CustomDataset(file_format=file_format)
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    return builder.data_path


def test_dataset_with_image_and_text_features_is_read(tfds):
    directory = prepare_custom_dataset(tfds, ["url", "caption"])
    for name in ("custom_dataset", "custom_dataset:1.0.0", directory):
        dataset = read_dataset(f"tfds:{name}")
        shades = [load_image(image).getpixel((0, 0))[0] for image in resolve_images(dataset.records, dataset.root)]
        actual = sorted(
            (shade, record.split, record.captions) for shade, record in zip(shades, dataset.records, strict=True)
        )
        assert actual == [(0, "train", ["影 0", "影 0"]), (1, "train", ["影 1"]), (2, "val", ["影 2"])]


def test_unusable_dataset_error_states_the_fix(tfds):
    for name, message in [
        ("custom_dataset", "tfds build custom_dataset"),
        ("someone:custom_dataset", "Pass the directory"),
    ]:
        with pytest.raises(UserError, match=message):
            read_dataset(f"tfds:{name}")
    directory = prepare_custom_dataset(tfds, ["url", "title"])
    with pytest.raises(UserError, match=r"one text feature.*title"):
        read_dataset("tfds:custom_dataset")
    shutil.rmtree(directory)
    directory = prepare_custom_dataset(tfds, ["text"])
    next(directory.glob("*-train.*")).unlink()
    with pytest.raises(UserError, match="is missing from"):
        read_dataset("tfds:custom_dataset")


def test_tfrecord_and_array_record_yield_equal_records(tfds):
    from array_record.python.array_record_module import ArrayRecordReader
    from tensorboardX.record_writer import RecordWriter

    def read_contents():
        records = read_dataset("tfds:custom_dataset").records
        return [(record.image, record.split, record.captions, record.embedded_image.read_bytes()) for record in records]

    directory, expected = prepare_custom_dataset(tfds, ["text"]), read_contents()
    # TensorBoard's event files have the TFRecord framing, and their writer needs no TensorFlow.
    for path in list(directory.glob("*.array_record-*")):
        writer = RecordWriter(str(path.with_name(path.name.replace("array_record", "tfrecord"))))
        for message in ArrayRecordReader(str(path)).read_all():
            writer.write(message)
        writer.close()
        path.unlink()
    info_path = directory / "dataset_info.json"
    info_path.write_text(info_path.read_text().replace('"array_record"', '"tfrecord"'))
    assert read_contents() == expected and len(expected) == 3


def test_run_of_version_1_keeps_its_names_and_order(tfds):
    prepare_custom_dataset(tfds, ["caption", "filename"])
    source = tfds.data_source("custom_dataset", split="train", decoders={"frame": tfds.decode.SkipDecoding()})
    expected = dict.fromkeys(f"{hashlib.sha256(example['frame']).hexdigest()[:32]}.png" for example in source)
    records = read_dataset("tfds:custom_dataset", ReadOptions(is_format_1=True)).select_split("train")
    assert [record.image for record in records] == list(expected)
