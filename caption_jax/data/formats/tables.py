"""Converts the rows of a table to records, whichever file format they come from."""

import ast
import json
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from caption_jax.common.errors import UserError
from caption_jax.data.formats.columns import (
    Columns,
    ReadOptions,
    Table,
    convert_to_name,
    find_columns,
    is_caption_column,
)
from caption_jax.data.identity import split_path
from caption_jax.data.records import Dataset, NoCaptionsError, Record, add_problem
from caption_jax.data.split_names import normalize_label, parse_split_label

# Flickr8k numbers an image's captions as `name.jpg#0`, and Flickr8k-CN as `name.jpg#zhc#0`.
CAPTION_NUMBER = r"(?:#[A-Za-z]{1,8})?#\d{1,9}"

_CAPTION_NUMBER_SUFFIX = re.compile(rf"{CAPTION_NUMBER}$")
_NUMBERED_COPY = re.compile(r"\.[A-Za-z]{1,8}\.\d{1,9}$")
_STRING_LITERAL = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_MAX_LIST_CHARACTERS = 2**20


def is_flag_set(cell: Any) -> bool:
    """Return whether a cell is true, as JSON, Python or a spreadsheet writes it."""
    return bool(cell) and str(cell).strip().lower() in ("true", "1", "1.0", "yes")


def parse_captions(cell: Any, location: str) -> list[str]:
    """Parse a cell that contains one caption or a list of them.

    Args:
        cell: Text, a number, `None`, an object with one caption key, or a list of those.
        location: The image and the file, for the error message.

    Returns:
        The captions. An empty cell gives one empty caption.

    Raises:
        UserError: The cell has another structure.
    """
    captions = []
    for value in (cell or [""]) if isinstance(cell, list) else [cell]:
        if isinstance(value, dict):
            keys = [key for key in value if is_caption_column(key, ReadOptions())]
            value = value[keys[0]] if len(keys) == 1 else value
        if isinstance(value, list | dict):
            raise UserError(
                f"A caption of {location} is a {type(value).__name__}, not a string. "
                "Put each caption in a separate entry."
            )
        captions.append(value if isinstance(value, str) else convert_to_name(value))
    return captions


def _parse_list_literal(text: str) -> list[Any] | str:
    """Return the elements of a cell that contains a JSON, Python or NumPy list of strings, or else the cell."""
    if len(text) < _MAX_LIST_CHARACTERS and re.match(r"""\[\s*["'\]]""", text) and text.endswith("]"):
        with suppress(ValueError, RecursionError):
            values = json.loads(text)
            if all(isinstance(value, str) for value in values):
                return values
        with suppress(ValueError, SyntaxError, TypeError), warnings.catch_warnings(action="ignore"):
            # NumPy prints arrays without commas, and Python would concatenate the adjacent string literals.
            if re.fullmatch(rf"\[(?:\s*(?:{_STRING_LITERAL.pattern})\s*,?)++\s*\]", text):
                texts = ast.literal_eval(f"[{','.join(_STRING_LITERAL.findall(text))}]")
                return [text.encode("utf-16", "surrogatepass").decode("utf-16") for text in texts]
    return text


def remove_caption_number(name: str) -> str:
    """Return an image name without a suffix such as `#0`."""
    return _CAPTION_NUMBER_SUFFIX.sub("", name) if "#" in name else name


def build_dataset(tables: Sequence[Table], path: Path, options: ReadOptions) -> Dataset:
    """Group the rows of a file's tables into one record per image.

    Args:
        tables: The file's tables. Those without captions are ignored. Several must each be named after a split.
        path: The file.
        options: The user's choices.

    Returns:
        The data set. Rows without a valid image name are skipped and reported in its `problems`.

    Raises:
        UserError: No table or several tables have captions, a column is unclear, or an image has two splits.
    """
    selected, errors = [], []
    for table in tables:
        try:
            selected.append((table, find_columns(table, options)))
        except NoCaptionsError as error:
            errors.append(error)
    if len(selected) > 1 and not all(table.split_label for table, _ in selected):
        sources = "; ".join(table.source for table, _ in selected[:10])
        raise UserError(f"There are several caption tables: {sources}. Keep one, or name each after its split.")
    if errors and not selected:
        raise errors[0]
    dataset = Dataset(selected[0][0].format_name if selected else "table", [], path.parent)
    for table, columns in selected:
        _add_records(dataset, table, columns, options)
    if not dataset.records:
        raise NoCaptionsError(
            f"{path} contains no captions. It needs a header with the columns image and caption, "
            "or lines of the form name.jpg#0<TAB>caption."
        )
    return dataset


def _add_records(dataset: Dataset, table: Table, columns: Columns, options: ReadOptions) -> None:
    records: dict[Any, Record] = {}
    records_by_cell: dict[str, Record] = {}
    listed_captions: dict[str, list[list[str]]] = {}
    skipped_rows, excluded_images = [], []
    parses_lists = table.format_name == "table" or not options.is_format_1
    for row_number, row in zip(table.row_numbers, table.rows, strict=True):
        cell = convert_to_name(row[columns.image] or None if options.is_format_1 else row[columns.image])
        if not cell:
            skipped_rows.append(row_number)
            continue
        if (record := records_by_cell.get(cell)) is None:
            name = remove_caption_number(cell)
            key = name if options.is_format_1 else (name.count(".."), split_path(name), name.partition("?")[2])
            record = records_by_cell[cell] = records.setdefault(key, Record(name, name, split_label=table.split_label))
            if columns.id is not None and not record.alternative_id:
                record.alternative_id = convert_to_name(row[columns.id])
        if columns.split is not None and (label := convert_to_name(row[columns.split])) != record.split_label:
            _set_split_label(record, label, f"{table.row_noun} {row_number} of {table.source}")
        if columns.exclusion_flags and any(is_flag_set(row[index]) for index in columns.exclusion_flags):
            excluded_images.append(record.image)
            continue
        for index in columns.captions:
            value = row[index]
            if isinstance(value, str) and value.startswith("[") and parses_lists:
                value = _parse_list_literal(value)
            if not value and value != 0 and len(columns.captions) > 1:
                continue
            if isinstance(value, str):
                record.captions.append(value)
            elif isinstance(value, list) and not options.is_format_1:
                captions = parse_captions(value, f"{record.image} in {table.source}")
                listed_captions.setdefault(record.image, []).append(captions)
            else:
                record.captions += parse_captions(value, f"{record.image} in {table.source}")
    for record in records.values():
        if lists := listed_captions.get(record.image):
            _merge_caption_lists(record, lists, is_one_column=len(columns.captions) == 1)
    invalid_names = dict.fromkeys(record.image for record in records.values() if _NUMBERED_COPY.search(record.image))
    dataset.records += [record for record in records.values() if record.image not in invalid_names]
    description = f"Rows of {table.source} skipped because they have no image name"
    add_problem(dataset.problems, description, skipped_rows)
    add_problem(dataset.problems, "Entries skipped because they are not image file names", invalid_names)
    add_problem(dataset.problems, "Captions skipped because they are marked as rejected or precanned", excluded_images)


def _merge_caption_lists(record: Record, lists: list[list[str]], is_one_column: bool) -> None:
    """Count each caption once where, as in TextCaps, every row has one caption and repeats the list of all of them."""
    listed = [caption for captions in dict.fromkeys(map(tuple, lists)) for caption in captions]
    duplicates = set() if is_one_column else {caption.strip() for caption in listed}
    record.captions = listed + [caption for caption in record.captions if caption.strip() not in duplicates]


def _set_split_label(record: Record, label: str, location: str) -> None:
    if not label:
        return
    previous = record.split_label
    if previous and len({parse_split_label(text) or normalize_label(text) for text in (previous, label)}) > 1:
        raise UserError(
            f"{location} assigns {record.image} to {label}, but an earlier row assigns it to {previous}. "
            "Use one split per image."
        )
    record.split_label = label
