"""Parses delimited text: a table with a header, or lines such as Flickr8k's `name.jpg#0<TAB>caption`."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from caption_jax.common.errors import UserError
from caption_jax.data.formats.columns import (
    ReadOptions,
    Table,
    find_caption_columns,
    has_format_1_header,
    is_caption_column,
    is_image_column,
)
from caption_jax.data.formats.tables import CAPTION_NUMBER
from caption_jax.data.image_files import IMAGE_SUFFIXES
from caption_jax.data.records import NoCaptionsError

HEADER_SEARCH_ROW_COUNT = 50

_MAX_HEADER_CHARACTERS = 20_000
_SEPARATORS = "\t,;|"
_SUFFIX = rf"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})(?:\.\d+)?"
_LINE_END = rf'(?:{CAPTION_NUMBER})?"?(?: *+([{_SEPARATORS}])|:? |$)(.*)'
_FILE_LINE = re.compile(rf'\s*+"?([^\t]{{1,1000}}?{_SUFFIX}){_LINE_END}', re.IGNORECASE)
# A key without an extension is followed by a tab, or has a digit and no space.
_KEY_LINE = re.compile(rf'\s*+"?([^\t"]{{1,255}}?(?=(?:{CAPTION_NUMBER})?"?\t)|[\w./-]{{0,255}}\d[\w./-]*+){_LINE_END}')
_FILE_NAME = re.compile(rf'{_SUFFIX}(?:[#"\s{_SEPARATORS}]|$)', re.IGNORECASE)
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*+)"')
_LETTER = re.compile(r"[^\W\d_]")


class _Header(NamedTuple):
    line_number: int
    separator: str
    names: list[str]


def rate_header(cells: Sequence[str], options: ReadOptions) -> int:
    """Rate how clearly a row is a header.

    Args:
        cells: The row's cells.
        options: The user's choices.

    Returns:
        3 if it names an image and a caption column, 2 if it names one of them, 1 if it only has the form of a header,
        and 0 if it is data or a title.
    """
    names = [cell for cell in cells if cell]
    if any(_FILE_NAME.search(name) for name in names) or not any(cells[1:]):
        return 0
    has_image = any(is_image_column(name, options) for name in names)
    has_caption = any(is_caption_column(name, options) for name in names)
    if len(names) < 2:
        return 2 * has_image
    if has_image and has_caption:
        return 3
    return 0 if re.search(r"\d", cells[0]) else 1 + (has_image or has_caption)


def _split_line(line: str, separator: str) -> list[str]:
    line = line[:_MAX_HEADER_CHARACTERS]
    cells = line.split(separator)
    with suppress(csv.Error):
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    while cells and not cells[-1].strip():
        cells.pop()
    return [cell.strip() for cell in cells]


def _find_header(lines: list[str], options: ReadOptions) -> _Header | None:
    """Return the clearest header above the first file name. A title is followed by no line of the same form."""
    numbered = [pair for pair in enumerate(lines[:1000], 1) if pair[1].strip(_SEPARATORS + ' "')]
    best_rating, best = 0, None
    for position, (line_number, line) in enumerate(numbered[:HEADER_SEARCH_ROW_COUNT]):
        following = numbered[position + 1][1] if position + 1 < len(numbered) else ""
        for separator in _SEPARATORS:
            names = _split_line(line, separator)
            rating = rate_header(names, options)
            if rating == 3:
                return _Header(line_number, separator, names)
            cells = _split_line(following, separator)
            following_rating = rate_header(cells, options)
            # Where keys have no digit, every row has the form of a header. With a tab, two columns are still pairs.
            is_wide = len(cells) == len(names) > 1 + (separator == "\t") and not _FILE_NAME.search(cells[0])
            is_above_data = len(cells) > 1 and (following_rating < rating or (is_wide and position == 0))
            # Two cells with no alias, above `name.jpg#0`, are a title.
            if rating > best_rating and is_above_data and (rating > 1 or not re.search(r"#\d", cells[0])):
                best_rating, best = rating, _Header(line_number, separator, names)
        if _FILE_LINE.match(line):
            break
    return best


def parse_delimited_text(text: str, path: Path, options: ReadOptions) -> Table:
    """Parse a table whose separator is a tab, a comma, a semicolon or a vertical bar.

    Args:
        text: The file's content.
        path: The file, for messages.
        options: The user's choices.

    Returns:
        The table. Without a header, its columns are `image` and `caption`, or numbers if `options` names any.

    Raises:
        UserError: The quotes are malformed, or the lines have no header and are not pairs of an image and a caption.
    """
    lines = text.split("\n")
    header = _find_header(lines, options)
    if options.is_format_1 and not options.columns and not (header and has_format_1_header(header.names)):
        return _parse_pairs(lines, path, _FILE_LINE, join_quoted_lines=False)
    if header:
        return _parse_table(header, lines, path, options)
    sample = [line for line in lines[:1000] if line.strip(_SEPARATORS + ' "')][:HEADER_SEARCH_ROW_COUNT]
    if options.columns and all(map(str.isdecimal, options.columns.values())):
        separator = next((mark for mark in _SEPARATORS if all(mark in line for line in sample[-5:])), "\t")
        column_count = max((len(_split_line(line, separator)) for line in sample), default=0)
        return _parse_table(_Header(0, separator, [str(n + 1) for n in range(column_count)]), lines, path, options)
    for separator in _SEPARATORS:
        rows = [_split_line(line, separator) for line in sample]
        if (
            rows
            and all(len(cells) == 2 and _FILE_NAME.search(cells[1]) for cells in rows)
            and any(" " in cells[0] for cells in rows)
        ):
            return _parse_table(_Header(0, separator, ["caption", "image"]), lines, path, options)
    pattern = _FILE_LINE if any(map(_FILE_LINE.match, sample)) else _KEY_LINE
    matches = list(filter(None, map(pattern.match, sample)))
    _check_pairs(matches, path)
    if pattern is _KEY_LINE and 2 * len(matches) <= len(sample) and not any(match[2] == "\t" for match in matches):
        return Table(str(path), ["image", "caption"])
    table = _parse_pairs(lines, path, pattern)
    if all(match[2] is None and match[3].startswith("- ") for match in matches):
        table.rows = [(name, caption.removeprefix("- ")) for name, caption in table.rows]
    if not any(map(_LETTER.search, table.sample_column(1))):
        table.names = ["image", "label"]
    return table


def _check_pairs(matches: list[re.Match[str]], path: Path) -> None:
    """Reject lines whose cells are more than an image and a caption that contains the separator."""

    def has_surplus_cell(match: re.Match[str]) -> bool:
        separator, rest = match[2], match[3]
        if not separator or len(cells := _split_line(rest, separator)) < 2:
            return False
        # In prose, a space follows a comma or a semicolon.
        is_prose = separator in ",;" and all(re.match(r"\s|\d", part) for part in rest.split(separator)[1:] if part)
        return not is_prose or cells[0].isdigit()

    has_leading_cell = any(re.search(f"[{_SEPARATORS}]", match[1]) for match in matches) and all(
        not match[3].strip(_SEPARATORS) or re.match(rf"\d+[{_SEPARATORS}]", match[1]) for match in matches
    )
    is_name_last = any(_FILE_NAME.search(match[3]) for match in matches if match.re is _KEY_LINE)
    is_tab_separated = all(match[2] == "\t" for match in matches)
    if matches and (has_leading_cell or is_name_last or (all(map(has_surplus_cell, matches)) and not is_tab_separated)):
        raise NoCaptionsError(
            f"{path} has no header, and its lines are not pairs of an image and a caption. Add a header with the "
            "columns image and caption, or pass the column numbers as --image-column and --caption-column."
        )


def _unquote_cell(cell: str) -> str:
    quoted = _QUOTED_CELL.fullmatch(cell := cell.strip())
    return quoted[1].replace('""', '"') if quoted else cell


def _parse_pairs(lines: list[str], path: Path, pattern: re.Pattern[str], join_quoted_lines: bool = True) -> Table:
    """Parse lines of an image and a caption. Quotes are literal unless they enclose a whole caption, as in CSV."""
    table = Table(str(path), ["image", "caption"], format_name="flickr8k")
    open_caption: list[str] = []
    for line_number, line in enumerate(lines, 1):
        match = pattern.match(line)
        if open_caption and not match:
            open_caption.append(line)
            if line.count('"') % 2:
                table.rows[-1] = (table.rows[-1][0], _unquote_cell("\n".join(open_caption).rstrip(_SEPARATORS)))
                open_caption = []
        elif match or line.strip(_SEPARATORS + ' "'):
            cell = match[3].strip().rstrip(match[2] or "") if match else ""
            open_caption = [cell] if join_quoted_lines and cell.startswith('"') and cell.count('"') % 2 else []
            caption = _unquote_cell(cell)
            if "\t" in caption and not _QUOTED_CELL.fullmatch(cell):
                raise UserError(f"Line {line_number} of {path} has a third column. Remove it, or add a header row.")
            table.rows.append((match[1] if match else "", caption))
            table.row_numbers.append(line_number)
    return table


def _parse_table(header: _Header, lines: list[str], path: Path, options: ReadOptions) -> Table:
    # A spreadsheet writes the empty names of its last columns, whose cells are not part of a caption.
    if header.line_number and not options.is_format_1:
        line = lines[header.line_number - 1]
        unnamed_count = line[len(line.rstrip(f"{header.separator} ")) :].count(header.separator)
        header = header._replace(names=header.names + [""] * min(unnamed_count, 100))
    table = Table(str(path), header.names)
    try:
        rows = list(_parse_csv(header, lines, path))
    except UserError:
        if header.separator in ",;":
            raise
        # Tab- and bar-separated files are often written without CSV quoting, so treat quotes as literal text.
        rows = [(number, line.split(header.separator)) for number, line in enumerate(lines, 1)][header.line_number :]
    is_caption_last = False
    with suppress(UserError):
        is_caption_last = find_caption_columns(table, options) == [len(header.names) - 1]
    # A cell that every row has is a column without a name. Prose would have a space after its comma.
    sample = [lines[number - 1].split(header.separator, len(header.names)) for number, cells in rows[:50] if any(cells)]
    if not options.is_format_1 and all(len(cells) > len(header.names) and cells[-1][:1].strip() for cells in sample):
        is_caption_last = False
    for line_number, cells in rows:
        if len(cells) != len(header.names):
            cells = _align_cells(cells, header, lines[line_number - 1], is_caption_last)
            if len(cells) > len(header.names):
                raise UserError(
                    f"Line {line_number} of {path} has {len(cells)} cells, but the header has {len(header.names)}. "
                    "Quote its caption, or name every column."
                )
        cells = list(map(str.strip, cells))
        if any(cells) and cells != header.names:
            table.rows.append(cells)
            table.row_numbers.append(line_number)
    return table


def _parse_csv(header: _Header, lines: list[str], path: Path) -> Iterator[tuple[int, list[str]]]:
    terminated_lines = (f"{line}\n" for line in lines[header.line_number :])
    reader = csv.reader(terminated_lines, delimiter=header.separator, skipinitialspace=True, strict=True)
    line_number = header.line_number + 1
    try:
        for cells in reader:
            next_line_number = header.line_number + reader.line_num + 1
            if any(map(_FILE_LINE.match, lines[line_number : next_line_number - 1])) and any(
                _FILE_LINE.match(line) for cell in cells for line in cell.split("\n")[1:]
            ):
                raise csv.Error("a quoted cell extends into the next image's line")
            yield line_number, cells
            line_number = next_line_number
    except csv.Error as error:
        raise UserError(f"Line {line_number} of {path} cannot be parsed ({error}). Check its quotes.") from None


def _align_cells(cells: list[str], header: _Header, line: str, is_caption_last: bool) -> list[str]:
    """Pad a short row, and merge surplus cells into a final caption column."""
    last_column = len(header.names) - 1
    while len(cells) > len(header.names) and not cells[-1].strip():
        cells.pop()
    if is_caption_last and len(cells) > len(header.names):
        caption = line.split(header.separator, last_column)[-1].rstrip(f"{header.separator} ")
        # A quoted cell ends at its quote, so what follows is an unnamed column and not more of the caption.
        if '"' not in line[: line.find(caption) + 1] or header.separator in "\t|":
            cells[last_column:] = [caption]
    elif (
        is_caption_last and len(cells) == last_column > 1 and (merged := re.fullmatch(r"\s*(\d+)\s+(\S.*)", cells[-1]))
    ):
        # One row of Flickr30k's results.csv lacks the separator between the caption's index and its text.
        cells[-1:] = merged.groups()
    return cells + [""] * (len(header.names) - len(cells))
