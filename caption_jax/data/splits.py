"""Assigns each record its split: the one that the data set states, or else one that is derived from a hash."""

import os
import re
import zlib
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from caption_jax.common.errors import UserError, format_names
from caption_jax.data.formats.columns import ReadOptions
from caption_jax.data.identity import is_absolute_path, split_path
from caption_jax.data.image_resolution import resolve_images
from caption_jax.data.records import UNLISTED, Dataset, Record
from caption_jax.data.split_lists import apply_split_lists
from caption_jax.data.split_names import infer_directory_split, infer_split, parse_split_label

DERIVED_VAL_MESSAGE = (
    "The data has no val split, so about 10% of train was moved to val by a hash of the relative path."
)

_FLICKR_NAME = re.compile(r"[1-9]\d{5,10}(_[0-9a-f]{10})?\.jpg")


def _format_label_counts(label_counts: Counter[str]) -> str:
    return format_names(f"{label} ({count})" for label, count in label_counts.items())


def report_unknown_labels(dataset: Dataset, label_counts: Counter[str]) -> None:
    """Add the number of images with each unknown split label, if there are any, to the data set's problems."""
    if label_counts:
        labels = _format_label_counts(label_counts)
        dataset.problems.append(f"Images skipped because their split is not train, val or test: {labels}")


def assign_stated_splits(dataset: Dataset, caption_paths: Collection[Path], options: ReadOptions) -> None:
    """Assign the splits that the data set states, in place.

    In order of precedence, they come from a record's label, its caption file, a split list, or its image's directory.

    Args:
        dataset: The data set. Labels that name no split are reported in its `problems`.
        caption_paths: Its caption files.
        options: The user's choices.

    Raises:
        UserError: No label names a split, or a split list is invalid.
    """
    unknown_labels: Counter[str] = Counter()
    for record in dataset.records:
        if record.split_label:
            record.split = parse_split_label(record.split_label) or UNLISTED
            if record.split == UNLISTED:
                unknown_labels[record.split_label] += 1
    if unknown_labels and all(record.split == UNLISTED for record in dataset.records):
        raise UserError(
            f"{format_names(caption_paths)} has only unknown split labels: {_format_label_counts(unknown_labels)}. "
            "Use train, val or test."
        )
    report_unknown_labels(dataset, unknown_labels)
    apply_split_lists(dataset, caption_paths, options)
    for record in dataset.records:
        if record.split is None:
            directories = split_path(record.image)[:-1]
            # The outer directories of an absolute path, such as /home/dev, are not part of the data set.
            record.split = infer_directory_split(directories[-1:] if is_absolute_path(record.image) else directories)
    _assign_image_directory_splits(dataset)


def _assign_image_directory_splits(dataset: Dataset) -> None:
    """Use the directories of the image files, if they are those of several splits."""
    if not (records := [record for record in dataset.records if record.split is None]):
        return
    directories = [*dataset.root.glob("[!.]*/"), *dataset.root.glob("[!.]*/[!.]*/")]
    if len({infer_split(directory.name) for directory in directories} - {None}) < 2:
        return
    # An ambiguous name is reported by the commands that need the images.
    with suppress(UserError):
        splits = [
            infer_directory_split(path.relative_to(dataset.root).parts[:-1])
            if path.is_relative_to(dataset.root) and os.path.isfile(path)  # noqa: PTH113
            else None
            for path in resolve_images(records, dataset.root)
        ]
        if len(set(splits) - {None}) > 1:
            for record, split in zip(records, splits, strict=True):
                record.split = split


def compute_hash_bucket(name: str) -> int:
    """Return a number from 0 to 9 that depends only on `name`, and not on its case."""
    return zlib.crc32(name.lower().encode(errors="replace")) % 10


def _hash_record(record: Record) -> int:
    is_prefixed = record.id != record.image and record.id == "/".join(split_path(record.relative_path))
    return compute_hash_bucket("/".join(split_path(str(record.id) if is_prefixed else record.image)))


def get_derived_split(record: Record, has_val_split: bool) -> str:
    """Return a record's stated split, or else one that depends only on a hash of its relative path.

    Args:
        record: The record. Without a split, it has an 80% chance of train, and 10% each of val and test.
        has_val_split: Whether the data set states a val split. If not, about 10% of train moves to val.
    """
    if record.split is None:
        return {0: "val", 1: "test"}.get(_hash_record(record), "train")
    return "val" if record.split == "train" and not has_val_split and _hash_record(record) == 0 else record.split


def derive_split(record: Record, has_val_split: bool) -> None:
    """Assign the result of `get_derived_split` to `record`."""
    if (split := get_derived_split(record, has_val_split)) != record.split:
        record.split, record.is_split_derived = split, True


def derive_splits(dataset: Dataset, has_val_split: bool | None = None) -> None:
    """Apply `derive_split` to each record.

    Args:
        dataset: The data set to modify. A note about any derived split is added to its `problems`.
        has_val_split: Whether the whole data set states a val split, or `None` if `dataset` has all of its records.
    """
    stated_splits = {record.split for record in dataset.records}
    has_val_split = "val" in stated_splits if has_val_split is None else has_val_split
    if "train" in stated_splits and not has_val_split:
        dataset.problems.append(DERIVED_VAL_MESSAGE)
    if unassigned := [record for record in dataset.records if record.split is None]:
        dataset.problems.append(describe_derived_splits(unassigned))
    for record in dataset.records:
        derive_split(record, has_val_split)


def describe_derived_splits(records: Sequence[Record]) -> str:
    """Return the warning for records whose splits are derived."""
    message = (
        f"{len(records)} images have no split, so they were split by a hash of the relative path (about 80% train, 10% "
        "val and 10% test). These are not the papers' splits, so scores are not comparable with published results."
    )
    if all(_FLICKR_NAME.fullmatch(split_path(record.image)[-1]) for record in records[:100]):
        message += (
            " For Flickr8k or Flickr30k, most of this test split is in the official training split. Put the official "
            "lists, such as Flickr_8k.testImages.txt, beside the captions, or use Karpathy's dataset_flickr30k.json."
        )
    return message
