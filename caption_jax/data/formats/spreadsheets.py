"""Reads the worksheets of an `.xlsx` file as tables."""

import warnings
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from caption_jax.common.errors import UserError
from caption_jax.common.files import MAX_TEXT_BYTES
from caption_jax.data.formats.columns import ReadOptions, Table, convert_to_name
from caption_jax.data.formats.delimited import HEADER_SEARCH_ROW_COUNT, rate_header
from caption_jax.data.image_files import has_image_suffix
from caption_jax.data.split_names import parse_split_label

_MAX_COLUMN_COUNT = 1000


def is_workbook(path: Path) -> bool:
    """Return whether a file is a ZIP archive that contains an Excel workbook."""
    try:
        with zipfile.ZipFile(path) as archive:
            return "xl/workbook.xml" in archive.namelist()
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return False


def read_worksheets(path: Path, options: ReadOptions) -> list[Table]:
    """Read the visible worksheets that have any cell. A formula gives its stored result.

    Args:
        path: A file for which `is_workbook` is true.
        options: The user's choices.

    Returns:
        One table per worksheet.

    Raises:
        UserError: The file is corrupt, or exceeds the limit for a caption file when it is unpacked.
    """
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist() if entry.filename.endswith(".xml")) > MAX_TEXT_BYTES:
            raise UserError(f"{path} exceeds the limit of {MAX_TEXT_BYTES // 2**30} GiB when it is unpacked.")
    sheets = {}
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                if sheet.sheet_state == "visible":
                    # The declared size can be wrong, and every row would be padded to it.
                    sheet.reset_dimensions()
                    sheets[sheet.title] = _list_filled_rows(sheet.iter_rows(values_only=True))
    except Exception as error:
        # openpyxl passes on the exceptions of its ZIP and XML parsers, which have no common base class.
        raise UserError(f"{path} is a corrupt workbook ({error}). Download or save it again.") from None
    return [_build_table(f"{path} (sheet {title})", title, rows, options) for title, rows in sheets.items() if rows]


def _list_filled_rows(rows: Iterable[Sequence[Any]]) -> list[tuple[int, list[str]]]:
    numbered = ((number, list(map(convert_to_name, row[:_MAX_COLUMN_COUNT]))) for number, row in enumerate(rows, 1))
    return [(number, cells) for number, cells in numbered if any(cells)]


def _build_table(source: str, title: str, rows: list[tuple[int, list[str]]], options: ReadOptions) -> Table:
    filled = sorted({index for _, cells in rows for index, cell in enumerate(cells) if cell})
    rows = [(number, [cells[index] if index < len(cells) else "" for index in filled]) for number, cells in rows]
    ratings = []
    for _, cells in rows[:HEADER_SEARCH_ROW_COUNT]:
        if any(map(has_image_suffix, cells)):
            break
        ratings.append(rate_header(cells, options))
    if any(ratings):
        header_index = ratings.index(max(ratings))
        names, rows = rows[header_index][1], rows[header_index + 1 :]
    elif len(filled) <= 2 and not options.columns and any(has_image_suffix(cells[0]) for _, cells in rows[:5]):
        names, rows = ["image", "caption"][: len(filled)], rows[len(ratings) :]
    else:
        names = [str(number + 1) for number in range(len(filled))]
    rows = [(number, cells) for number, cells in rows if cells != names]
    label = title if parse_split_label(title) else ""
    return Table(source, names, [cells for _, cells in rows], [number for number, _ in rows], "table", "Row", label)
