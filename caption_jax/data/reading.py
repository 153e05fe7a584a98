"""Reads a data source into validated records with splits."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from caption_jax.common.errors import UserError
from caption_jax.common.files import is_url
from caption_jax.common.memory import disable_garbage_collection
from caption_jax.data import format_1, shapes, splits
from caption_jax.data.detection import read_caption_files
from caption_jax.data.formats.columns import ReadOptions
from caption_jax.data.image_resolution import resolve_image_directory
from caption_jax.data.records import Dataset
from caption_jax.data.shards import tfds
from caption_jax.data.shards.dataset import read_shard_dataset
from caption_jax.data.shards.listing import find_shards
from caption_jax.data.validation import validate_records


class Selection(NamedTuple):
    """The part of a data set that a caller needs. Only shards are read selectively.

    Attributes:
        split: The split, or `None` for all.
        max_samples: The number of its first samples, or 0 for all.
    """

    split: str | None = None
    max_samples: int = 0


def resolve_data_uri(data: str | os.PathLike) -> str:
    """Make a data source independent of the working directory, so that a run can store it.

    Args:
        data: A directory, a caption file, shards, `tfds:NAME` or `shapes`.

    Returns:
        `data` with any local path made absolute.
    """
    if data == shapes.NAME or is_url(data):
        return str(data)
    prefix = tfds.PREFIX if str(data).startswith(tfds.PREFIX) else ""
    path = Path(str(data).removeprefix(prefix)).expanduser()
    return str(data) if prefix and not (path / "dataset_info.json").exists() else f"{prefix}{path.absolute()}"


def _resolve_local_path(data: str | os.PathLike) -> Path:
    """Return the local path of a data source, after generating it if necessary."""
    if data == shapes.NAME:
        return shapes.generate()
    if not (path := Path(data).expanduser().absolute()).exists():
        raise UserError(
            f"The data source {data} does not exist. "
            f"Pass a local directory, a caption file, .tar or .parquet shards, tfds:NAME or {shapes.NAME}."
        )
    return path


def read_dataset(
    data: str | os.PathLike,
    options: ReadOptions = ReadOptions(),  # noqa: B008
    *,
    derive_splits: bool = True,
    excluded_paths: Collection[Path] = (),
    selection: Selection = Selection(),  # noqa: B008
) -> Dataset:
    """Detect the format of a data source, parse it, validate its records and assign their splits.

    Args:
        data: A directory, a caption file, shards, `tfds:NAME` or `shapes`.
        options: The columns that the user named.
        derive_splits: Whether to derive the splits that the data set does not state.
        excluded_paths: Files in a directory that are known not to be the annotations.
        selection: The part that the caller needs.

    Returns:
        The data set. Its `problems` lists non-fatal defects, which have not been logged.

    Raises:
        UserError: The source does not exist, cannot be parsed or contains invalid records.
    """
    has_val_split = None
    with disable_garbage_collection():
        if data != shapes.NAME and (shard_set := find_shards(data, options)):
            dataset, has_val_split = read_shard_dataset(shard_set, *(Selection() if options.is_format_1 else selection))
            caption_paths = [Path(data)]
        elif options.is_format_1:
            dataset, caption_paths = format_1.read_caption_files(_resolve_local_path(data), options)
        else:
            dataset, caption_paths = read_caption_files(_resolve_local_path(data), options, excluded_paths)
            splits.assign_stated_splits(dataset, caption_paths, options)
        validate_records(dataset, caption_paths)
    if derive_splits and options.is_format_1:
        format_1.derive_splits(dataset)
    elif derive_splits:
        splits.derive_splits(dataset, has_val_split)
    return dataset


def locate_dataset(
    data: str | os.PathLike,
    images: str | os.PathLike | None,
    options: ReadOptions,
    selection: Selection = Selection(),  # noqa: B008
) -> tuple[Dataset, Path]:
    """Read a data set, and choose the directory of its images.

    Args:
        data: A directory, a caption file, shards, `tfds:NAME` or `shapes`.
        images: The value of `--images`, or `None`.
        options: The columns that the user named.
        selection: The part that the caller needs.

    Returns:
        The result of `read_dataset`, and the image directory.

    Raises:
        UserError: `read_dataset` fails, or the directory does not exist.
    """
    dataset = read_dataset(data, options, selection=selection)
    directory = resolve_image_directory(dataset.root, images)
    if options.is_format_1 and directory.is_dir() and dataset.format != "tfds":
        format_1.pin_images(dataset.records, directory)
    return dataset, directory
