"""Reads predictions, and aligns them with references."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from caption_jax.common.errors import UserError, format_names
from caption_jax.data.formats.caption_files import read_content, tabulate_content
from caption_jax.data.formats.columns import ReadOptions, Table, convert_to_name, find_columns
from caption_jax.data.formats.spreadsheets import is_workbook, read_worksheets
from caption_jax.data.identity import NameIndex, is_absolute_path, is_container_directory, normalize_id, split_path
from caption_jax.data.records import Record
from caption_jax.data.validation import MAX_CAPTION_CHARACTERS

Predictions = str | os.PathLike | Sequence[Mapping[str, Any]] | Mapping[Any, str]


def _extract_pairs(tables: Sequence[Table], path: Path) -> list[tuple[Any, Any]]:
    if len(tables) != 1:
        raise UserError(f"{path} must contain one table of predictions, but has {len(tables)}.")
    table, options = tables[0], ReadOptions(caption_column="prediction", optional_columns=("caption_column",))
    columns = find_columns(table, options)
    if len(columns.captions) > 1:
        raise UserError(f"{table.source} has several caption columns: {format_names(table.names)}. Keep one.")
    id_column = table.names.index("image_id") if "image_id" in table.names else columns.image
    names = (convert_to_name(row[id_column]) or convert_to_name(row[columns.image]) for row in table.rows)
    return [(name, row[columns.captions[0]]) for name, row in zip(names, table.rows, strict=True)]


def _read_pairs(path: Path) -> list[tuple[Any, Any]]:
    if is_workbook(path):
        return _extract_pairs(read_worksheets(path, ReadOptions()), path)
    content = read_content(path)
    if isinstance(content, dict) and "caption" not in content and all(isinstance(v, str) for v in content.values()):
        return list(content.items())
    return _extract_pairs(tabulate_content(content, path, ReadOptions()), path)


def read_predictions(predictions: Predictions) -> list[tuple[Any, str]]:
    """Read and validate predictions.

    Args:
        predictions: A sequence of entries with `caption` and either `image_id` or `image`; a mapping from image to
            caption; or the path of a file that contains one of these, or a table with those columns.

    Returns:
        The image identifier and the caption of each prediction.

    Raises:
        UserError: The predictions are malformed, or a caption is not a string or is too long.
    """
    if isinstance(predictions, str | os.PathLike):
        pairs = _read_pairs(Path(predictions).expanduser())
    elif isinstance(predictions, Mapping):
        pairs = list(predictions.items())
    else:
        try:
            pairs = [(entry["image_id" if "image_id" in entry else "image"], entry["caption"]) for entry in predictions]
        except (KeyError, TypeError):
            raise UserError('Predictions must be entries such as {"image_id": 42, "caption": "a dog"}.') from None
    invalid_images = [image for image, text in pairs if not isinstance(text, str) or len(text) > MAX_CAPTION_CHARACTERS]
    if invalid_images:
        raise UserError(
            f"Each prediction must be one string of at most {MAX_CAPTION_CHARACTERS:,} characters, "
            f"but those of these images are not: {format_names(invalid_images)}."
        )
    return pairs


class _RecordIndex:
    """Finds the records that a prediction can refer to: by their id, or else by their path or alternative id."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._records = records
        self._by_id, self._by_alternative_id = defaultdict(list), defaultdict(list)
        for index, record in enumerate(records):
            self._by_id[normalize_id(record.id)].append(index)
            if record.alternative_id:
                self._by_alternative_id[normalize_id(record.alternative_id)].append(index)
        self._names = NameIndex(record.relative_path for record in records)

    def find_records(self, image: Any) -> list[int]:
        key = normalize_id(image)
        if indices := self._by_id.get(key):
            return indices
        indices = self._names.find_paths(str(image)) or self._find_relocated(str(image))
        if key.isdigit():
            # If a record has a numeric id, a number in its file name is not that id.
            indices = [index for index in indices[:10] if not self._has_numeric_id(index)]
        return sorted({*indices[:10], *self._by_alternative_id.get(key, ())[:10]})

    def _has_numeric_id(self, index: int) -> bool:
        return normalize_id(self._records[index].id).isdigit()

    def _find_relocated(self, image: str) -> list[int]:
        """Match the path at which `resolve_images` finds an image whose stated directory does not exist."""
        *directories, name = split_path(image)
        if not directories or not is_container_directory(directories[-1]):
            return []
        indices = self._names.find_paths(name)[:10]
        return [
            index for index in indices if is_absolute_path(self._records[index].image) or self._is_in_container(index)
        ]

    def _is_in_container(self, index: int) -> bool:
        record = self._records[index]
        return not record.has_shared_name and is_container_directory(("", *split_path(record.relative_path))[-2])


def align_predictions(pairs: Sequence[tuple[Any, str]], records: Sequence[Record]) -> list[str]:
    """Order predicted captions like the reference records.

    Args:
        pairs: The result of `read_predictions`. An image is identified by its id, or by the rules of `NameIndex`.
        records: The reference records.

    Returns:
        One caption per record.

    Raises:
        UserError: A prediction is missing, duplicated, ambiguous or for an unknown image.
    """
    record_index = _RecordIndex(records)
    matches = [record_index.find_records(image) for image, _ in pairs]
    counts = Counter(indices[0] for indices in matches if len(indices) == 1)
    matched = {index for indices in matches for index in indices[:10]}
    mismatches = {
        "have no prediction": [record.id for index, record in enumerate(records) if index not in matched],
        "are not in the references": [image for (image, _), indices in zip(pairs, matches, strict=True) if not indices],
        "are predicted more than once": [records[index].id for index, count in counts.items() if count > 1],
        "match several images": [image for (image, _), indices in zip(pairs, matches, strict=True) if len(indices) > 1],
    }
    lines = [f"  {len(images)} {reason}: {format_names(images)}" for reason, images in mismatches.items() if images]
    if lines:
        raise UserError(
            "\n".join(["The predictions and the references are not for the same images:", *lines])
            + "\nProvide one prediction per image, and pass --split if they cover only one split."
        )
    captions = {indices[0]: text for indices, (_, text) in zip(matches, pairs, strict=True)}
    return [captions[index] for index in range(len(records))]
