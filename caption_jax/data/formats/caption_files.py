"""Selects the parser of one file by its content."""

import re
from pathlib import Path
from typing import Any

from caption_jax.common.files import UnsupportedFormatError, parse_json_values, read_text
from caption_jax.data.formats import scan
from caption_jax.data.formats.columns import ReadOptions, Table
from caption_jax.data.formats.delimited import parse_delimited_text
from caption_jax.data.formats.json_files import parse_benchmark_json, tabulate_json
from caption_jax.data.formats.spreadsheets import is_workbook, read_worksheets
from caption_jax.data.formats.tables import build_dataset
from caption_jax.data.records import Dataset, NoCaptionsError

JSON_SUFFIXES = (".json", ".jsonl", ".jsonlines", ".ndjson")
TABLE_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".xlsx")

_COCO_RESULT_KEYS = {"image_id", "caption", "score", "id"}
# A comment or a code fence above JSON is a syntax error, and does not make the file a table.
_JSON_START = re.compile(r'(?:\s*(?:#|//|/\*|```).*\n){0,20}+\s*(?:\{\s*"|\[\s*(?:\{\s*"|"[^\n]*"\s*[,\]]))')


def read_content(path: Path) -> Any:
    """Read a file that is not a workbook.

    Args:
        path: A JSON, JSON Lines or other text file, with any extension.

    Returns:
        A list or a dictionary for JSON, and otherwise the text.

    Raises:
        UserError: The file is binary, empty, too large, not UTF-8, or malformed JSON.
    """
    try:
        text = read_text(path)
    except UnsupportedFormatError as error:
        raise NoCaptionsError(f"{error} Save the captions as JSON, JSON Lines, CSV, TSV, text or .xlsx.") from None
    if path.suffix.lower() in JSON_SUFFIXES or _JSON_START.match(text):
        values = parse_json_values(text, path)
        return values[0] if len(values) == 1 else values
    return text


def tabulate_content(content: Any, path: Path, options: ReadOptions) -> list[Table]:
    """Convert the result of `read_content` to tables.

    Args:
        content: The text or the JSON document of the file.
        path: The file, for messages.
        options: The user's choices.

    Returns:
        The file's tables.

    Raises:
        UserError: The content is malformed, or is not tabular.
    """
    if isinstance(content, str):
        return [parse_delimited_text(content, path, options)]
    return tabulate_json(content, path, options)


def parse_caption_file(path: Path, options: ReadOptions) -> Dataset:
    """Parse one caption file. This opens no image, and sets each record's `split_label` but not its `split`.

    Args:
        path: A file in any supported format.
        options: The user's choices.

    Returns:
        The file's records, with image names as the file states them.

    Raises:
        NoCaptionsError: The file is not a caption file.
        UserError: The file is malformed, or a column is ambiguous.
    """
    if scan.is_caption_file(path):
        return scan.read_captions(path)
    if is_workbook(path):
        return build_dataset(read_worksheets(path, options), path, options)
    content = read_content(path)
    if dataset := parse_benchmark_json(content, path, options):
        return dataset
    dataset = build_dataset(tabulate_content(content, path, options), path, options)
    if isinstance(content, list) and isinstance(content[0], dict) and content[0].keys() <= _COCO_RESULT_KEYS:
        dataset.format = "coco_results"
    return dataset
