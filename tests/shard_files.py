"""Repacks a data set as WebDataset, Parquet and TFDS shards, with the libraries that users write them with."""

import io
import itertools
import json
import tarfile

from caption_jax.data.image_resolution import resolve_images
from caption_jax.data.reading import read_dataset
from caption_jax.data.shards.tfds import _import_tfds


def read_samples(data):
    """Return the (name, image bytes, captions) of each split."""
    dataset = read_dataset(data)
    records = dataset.list_assigned_records()
    samples = {}
    for record, path in zip(records, resolve_images(records, dataset.root), strict=True):
        samples.setdefault(record.split, []).append((record.image, path.read_bytes(), record.captions))
    return samples


def write_tar(path, members, tar_format=tarfile.PAX_FORMAT):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", format=tar_format) as archive:
        for name, content in members:
            content = content if isinstance(content, bytes) else content.encode()
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(content), 1.5
            archive.addfile(info, io.BytesIO(content))
    return path


def list_members(samples, **fields):
    for name, content, captions in samples:
        key = name.rpartition(".")[0]
        yield from ((name, content), (f"{key}.txt", "\n".join(captions)))
        yield f"{key}.json", json.dumps({"url": f"https://example.com/{key}.gif", "status": "success", **fields})


def _divide_samples(samples, shard_sizes):
    iterator = iter(samples)
    return itertools.takewhile(bool, (list(itertools.islice(iterator, size)) for size in itertools.cycle(shard_sizes)))


def write_webdataset(directory, samples, shard_sizes=(16,)):
    for split, split_samples in samples.items():
        for index, group in enumerate(_divide_samples(split_samples, shard_sizes)):
            write_tar(directory / split / f"{index:05}.tar", list_members(group))
    return directory


def write_parquet(directory, samples, shard_sizes=(16,), row_group_size=5):
    import pyarrow.parquet

    (directory / "data").mkdir(parents=True)
    for split, split_samples in samples.items():
        groups = list(_divide_samples(split_samples, shard_sizes))
        for index, group in enumerate(groups):
            rows = [{"image": {"bytes": content, "path": name}, "caption": texts} for name, content, texts in group]
            name = f"{split.replace('val', 'validation')}-{index:05}-of-{len(groups):05}.parquet"
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), directory / "data" / name, row_group_size)
    return directory


def write_tfds(directory, samples, file_format="array_record"):
    tfds = _import_tfds()

    class Photos(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": tfds.features.Image(),
                "image/filename": tfds.features.Text(),
                "captions": tfds.features.Sequence({"text": tfds.features.Text()}),
            }
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, _):
            return {split: self._generate_examples(split) for split in samples}

        def _generate_examples(self, split):
            for name, content, texts in samples[split]:
                yield name, {"image": io.BytesIO(content), "image/filename": name, "captions": {"text": texts}}

    builder = Photos(data_dir=directory, file_format=file_format)
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=2))
    return f"tfds:{builder.data_dir}"
