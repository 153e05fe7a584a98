"""Locates a prepared TensorFlow Datasets data set, and lists its shards and the features to read."""

import importlib.util
import json
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from caption_jax.common import console
from caption_jax.common.errors import UserError, format_names
from caption_jax.common.files import is_url
from caption_jax.data import format_1
from caption_jax.data.formats.columns import ReadOptions, is_caption_column, normalize_column_name
from caption_jax.data.records import UNLISTED, Record
from caption_jax.data.shards.files import get_file_system
from caption_jax.data.shards.shard import Shard
from caption_jax.data.shards.tfds_files import ArrayRecordShard, FeatureKeys, ParquetExampleShard, TFRecordShard
from caption_jax.data.split_names import infer_split, parse_split_label, split_name

PREFIX = "tfds:"

_COCO_NAME = "coco_captions"
_SHARD_CLASSES = {"array_record": ArrayRecordShard, "tfrecord": TFRecordShard, "parquet": ParquetExampleShard}
_NAME_ALIASES = ("imagefilename", "filename", "imagename")

KeyPath = tuple[str, ...]


def list_tfds_shards(name: str, options: ReadOptions | None) -> list[Shard]:
    """List the shards of a data set's splits.

    `coco_captions` is downloaded and prepared on first use. Any other data set must already be prepared.

    Args:
        name: The name of a data set in `TFDS_DATA_DIR`, or the directory of one version of it, without `tfds:`.
        options: The user's choices, or `None` to read only images. A column is the path of a feature, such as
            `captions/text`.

    Returns:
        The shards, in the order of the splits.

    Raises:
        UserError: A required library is missing, or the data set is not prepared, has no usable split, or does not have
            exactly one image feature and one caption feature.
    """
    builder = _load_builder(name)
    is_format_1 = bool(options and options.is_format_1)
    parse_split = format_1.infer_split if is_format_1 else parse_split_label
    splits = {
        split: info
        for split, info in builder.info.splits.items()
        if not options or any(map(infer_split, split_name(split)))
    }
    if options and not any(map(parse_split, splits)):
        raise UserError(
            f"{PREFIX}{name} has no train, validation or test split, only {format_names(builder.info.splits)}."
        )
    file_format = builder.info.file_format.value if builder.info.file_format else "tfrecord"
    if file_format not in _SHARD_CLASSES:
        raise UserError(f"{PREFIX}{name} has the format {file_format}. Prepare it with --file_format=array_record.")
    keys, directory = _find_feature_keys(builder.info.features, name, options), str(builder.data_dir).rstrip("/")
    if is_format_1:
        keys = keys._replace(name="")
    entries = get_file_system(directory).ls(directory, detail=True)
    sizes = {entry["name"].rpartition("/")[2]: entry["size"] for entry in entries}
    shards: list[Shard] = []
    for split, info in splits.items():
        for file_name in info.filenames:
            if file_name not in sizes:
                raise UserError(f"The shard {file_name} is missing from {directory}. Prepare the data set again.")
            path, stated_split = f"{directory}/{file_name}", parse_split(split) or UNLISTED
            shards.append(
                shard := _SHARD_CLASSES[file_format](path, sizes[file_name], file_name, stated_split, options)
            )
            shard.keys = keys
    return shards


def sort_as_karpathy(records: list[Record]) -> list[Record]:
    """Restore the image order that defines COCO's five folds, which TFDS shuffles.

    Args:
        records: Records of `coco_captions`.

    Returns:
        The records, in the order of the `dataset_coco.json` that TFDS downloaded.

    Raises:
        UserError: That file has been deleted.
    """
    assert records[0].embedded_image
    # A shard is in DATA_DIR/coco_captions/CONFIG/VERSION.
    data_directory = records[0].embedded_image.shard.path.rsplit("/", 4)[0]
    file_system = get_file_system(data_directory)
    for path in file_system.glob(f"{data_directory}/downloads/**/dataset_coco.json", maxdepth=4):
        images = json.loads(file_system.cat_file(path))["images"]
        positions = {image["filename"]: index for index, image in enumerate(images)}
        positions |= {image["cocoid"]: index for index, image in enumerate(images) if "cocoid" in image}
        if all(record.id in positions or record.image in positions for record in records):
            return sorted(records, key=lambda record: positions.get(record.id) or positions.get(record.image, 0))
    raise UserError(
        f"TFDS shuffles the images, and the dataset_coco.json that defines the folds is not in "
        f"{data_directory}/downloads. Pass that file as --data, with --images."
    )


def is_coco_record(record: Record) -> bool:
    """Return whether a record is from a shard of `coco_captions`."""
    return bool(record.embedded_image and record.embedded_image.shard.name.startswith(f"{_COCO_NAME}-"))


def _import_tfds() -> Any:
    if not all(map(importlib.util.find_spec, ("tensorflow_datasets", "importlib_resources"))):
        raise UserError(
            "tfds: needs TensorFlow Datasets. Install it with: pip install tensorflow-datasets importlib-resources"
        )
    import tensorflow_datasets as tfds

    # Otherwise TFDS queries its Cloud Storage bucket for every data set, with a long timeout when offline.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    return tfds


def _load_builder(name: str) -> Any:
    tfds = _import_tfds()
    try:
        if is_url(name) or (Path(name).expanduser() / "dataset_info.json").exists():
            return tfds.builder_from_directory(tfds.core.Path(name).expanduser())
        # TFDS would resolve `namespace:name` through its online registry of community data sets.
        if ":" in name and not name.partition(":")[2][:1].isdigit():
            raise UserError(
                f"The namespaced name {name} is not supported. Pass the directory of the prepared data set."
            )
        return tfds.core.read_only_builder.builder_from_files(name)
    except (tfds.core.DatasetNotFoundError, FileNotFoundError, ValueError):
        if name.partition(":")[0] not in (_COCO_NAME, f"{_COCO_NAME}/2014"):
            raise UserError(
                f"There is no prepared data set {name} in {tfds.core.constants.DATA_DIR}. Prepare it with "
                f"`tfds build {name} --file_format=array_record`, or set TFDS_DATA_DIR."
            ) from None
    return _prepare_coco(tfds)


def _prepare_coco(tfds: Any) -> Any:
    from tensorflow_datasets.object_detection import coco, coco_captions

    if importlib.util.find_spec("tensorflow") is None:
        # The builder uses TensorFlow only for this dtype.
        coco.tf = types.SimpleNamespace(int64=np.int64)
    builder = coco_captions.CocoCaptions(file_format="array_record")
    console.log_info(f"Preparing {_COCO_NAME} in {builder.data_dir}. This downloads about 38 GB on first use.")
    try:
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    except (OSError, tfds.download.DownloadError) as error:
        raise UserError(f"{_COCO_NAME} could not be prepared: {error}") from None
    return tfds.builder_from_directory(builder.data_dir)


def _iterate_leaf_features(feature: Any, keys: KeyPath = ()) -> Iterator[tuple[KeyPath, Any, bool]]:
    """Yield the key path of each leaf feature, the feature, and whether it is inside a sequence."""
    features = _import_tfds().features
    if isinstance(feature, features.Sequence):
        yield from ((path, leaf, True) for path, leaf, _ in _iterate_leaf_features(feature.feature, keys))
    elif isinstance(feature, features.FeaturesDict):
        for key, part in feature.items():
            yield from _iterate_leaf_features(part, (*keys, key))
    else:
        yield keys, feature, False


def _find_feature_keys(features: Any, name: str, options: ReadOptions | None) -> FeatureKeys:
    has_captions, options = options is not None, options or ReadOptions()
    leaves = list(_iterate_leaf_features(features))
    image_type = _import_tfds().features.Image
    images = [
        keys[0]
        for keys, leaf, is_in_sequence in leaves
        if isinstance(leaf, image_type) and len(keys) == 1 and not is_in_sequence
    ]
    texts = [keys for keys, leaf, _ in leaves if np.dtype(leaf.np_dtype).kind in "OSU"]
    file_names = [keys for keys in texts if normalize_column_name("".join(keys)) in _NAME_ALIASES]
    texts = [keys for keys in texts if keys not in file_names]
    if options.image_column and "image_column" not in options.optional_columns:
        images = [key for key in images if key == options.image_column]
    if options.caption_column and "caption_column" not in options.optional_columns:
        texts = [keys for keys in texts if "/".join(keys) == options.caption_column]
    images = [key for key in images if key == (options.image_column or "image")] or images
    texts = [keys for keys in texts if "/".join(keys) == options.caption_column] or texts
    texts = [keys for keys in texts if is_caption_column(keys[-1], options)] or texts
    if len(images) != 1 or (has_captions and len(texts) != 1):
        raise UserError(
            f"{PREFIX}{name} needs one image feature, and one text feature named like caption or text. "
            f"Its features are: {format_names(('/'.join(keys) for keys, _, _ in leaves), 30)}. "
            "Choose them with --image-column and --caption-column."
        )
    caption_key = "/".join(texts[0]) if has_captions else ""
    return FeatureKeys(images[0], caption_key, "/".join(file_names[0]) if file_names else "")
