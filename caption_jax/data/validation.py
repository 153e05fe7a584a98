"""Normalizes captions, and rejects invalid records."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from caption_jax.common.errors import UserError, format_names
from caption_jax.data.identity import split_path
from caption_jax.data.records import Dataset, add_problem

MAX_CAPTION_CHARACTERS = 10_000
MAX_PATH_CHARACTERS = 4096


def validate_records(dataset: Dataset, paths: Sequence[Path]) -> None:
    """Normalize whitespace, and drop empty captions and images without captions, in place.

    Args:
        dataset: The parsed data set. Dropped captions and images are reported in its `problems`.
        paths: Its caption files, for error messages.

    Raises:
        UserError: No caption remains, a caption is too long, or an image is listed twice.
    """
    _normalize_captions(dataset)
    if not dataset.records:
        raise UserError(f"{format_names(paths)} contains no captions. Check that this is the caption file.")
    _check_duplicates(dataset)
    _mark_shared_names(dataset)


def _normalize_captions(dataset: Dataset) -> None:
    images_with_empty_captions = []
    for record in dataset.records:
        captions = [" ".join(caption.split()) for caption in record.captions]
        if max(map(len, captions), default=0) > MAX_CAPTION_CHARACTERS:
            raise UserError(
                f"A caption of {record.image} exceeds the limit of {MAX_CAPTION_CHARACTERS:,} characters. "
                "Shorten or remove it."
            )
        if len(record.relative_path) > MAX_PATH_CHARACTERS or "\0" in record.relative_path:
            raise UserError(
                f"The image name {record.image[:80]} has a null character, or exceeds the limit of "
                f"{MAX_PATH_CHARACTERS:,} characters. Check the image column."
            )
        record.captions = list(filter(None, captions))
        if len(record.captions) < len(captions):
            images_with_empty_captions.append(record.image)
    add_problem(dataset.problems, "Images whose empty captions were skipped", images_with_empty_captions)
    add_problem(
        dataset.problems,
        "Images skipped because they have no caption",
        (record.image for record in dataset.records if not record.captions),
    )
    dataset.records = [record for record in dataset.records if record.captions]


def _check_duplicates(dataset: Dataset) -> None:
    counts = Counter((record.id, record.directory, record.split) for record in dataset.records)
    if duplicates := [image for (image, _, _), count in counts.items() if count > 1]:
        raise UserError(f"These images are listed more than once: {format_names(duplicates)}. Merge their entries.")


def _mark_shared_names(dataset: Dataset) -> None:
    names = [split_path(record.image)[-1].casefold() for record in dataset.records]
    counts = Counter(names)
    for record, name in zip(dataset.records, names, strict=True):
        record.has_shared_name = counts[name] > 1
