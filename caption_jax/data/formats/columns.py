"""Identifies the image, caption and split columns of a table. All formats share these aliases."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from caption_jax.common.errors import UserError, format_names
from caption_jax.data.identity import split_path
from caption_jax.data.image_files import has_image_suffix
from caption_jax.data.records import NoCaptionsError
from caption_jax.data.split_names import parse_split_label

# In order of precedence. The first nine are those of format version 1.
_IMAGE_ALIASES = (
    *("filename", "imagename", "image", "imagefile", "imagepath", "file", "photo", "path", "imageid"),
    *("imagefilename", "filepath", "imgname", "imgfile", "imgpath", "img", "picture", "pic", "imgid", "photoid"),
)
_GENERIC_IMAGE_ALIASES = ("id", "key", "name", "imageurl", "url", "cocourl")
_ID_ALIASES = ("cocoid", "imageid", "imgid", "id")
_SPLIT_ALIASES = ("split", "splits", "set", "subset", "partition", "datasplit", "splitname", "phase")
_EXCLUSION_FLAGS = ("isrejected", "isprecanned")
_CAPTION_NAME = re.compile(r"captions?\d*|captionstr|referencestrs")
_TEXT_NAME = re.compile(
    r"(comment|text|sentence|description|raw|alt|alttext|reference|prompt)s?\d*"
    r"|\w+captions?|captions?(?!\w*(?:ids?|number|no|index|count|length|len|tokens|score|type|source)$)\w+"
)
_FORMAT_1_TEXT_NAME = re.compile(r"(comment|text|sentence|description)\d*")
_SAMPLE_ROW_COUNT = 200


@dataclass(frozen=True)
class ReadOptions:
    """The user's choices for reading a data set. A column is a name, or a number that starts at 1.

    Attributes:
        image_column: The column of image names, or `None` to identify it by its alias.
        caption_column: Likewise, the column of captions.
        split_column: Likewise, the column of split labels.
        optional_columns: The names of those fields for which a table that lacks the column falls back to the aliases.
        is_format_1: Whether to read the data as version 0.1.0 did, for a run that it wrote.
    """

    image_column: str | None = None
    caption_column: str | None = None
    split_column: str | None = None
    optional_columns: tuple[str, ...] = ()
    is_format_1: bool = False

    @property
    def columns(self) -> dict[str, str]:
        """The columns that the user named, by field name."""
        return {name: value for name, value in vars(self).items() if name.endswith("_column") and value}


@dataclass
class Table:
    """The cells of a delimited file, a worksheet or a list of JSON entries.

    Attributes:
        source: The file, and the worksheet or key, for messages.
        names: The column names.
        rows: The cells of each row, one per name.
        row_numbers: The one-based position of each row in the file.
        format_name: The value of `Dataset.format`.
        row_noun: What `row_numbers` counts, for messages.
        split_label: The split that the worksheet's name or the key gives to all rows, if any.
    """

    source: str
    names: Sequence[str]
    rows: list[Sequence[Any]] = field(default_factory=list)
    row_numbers: list[int] = field(default_factory=list)
    format_name: str = "table"
    row_noun: str = "Line"
    split_label: str = ""

    def sample_column(self, index: int) -> list[str]:
        """Return the first non-empty cells of a column, as text."""
        return [text for row in self.rows[:_SAMPLE_ROW_COUNT] if (text := convert_to_name(row[index]))]


class Columns(NamedTuple):
    """The column indices of a caption table.

    Attributes:
        image: The column of image names.
        captions: The columns of captions.
        split: The column of split labels, or `None`.
        id: A column of ids other than `image`, or `None`.
        exclusion_flags: The columns in which a true value excludes the row's caption.
    """

    image: int
    captions: list[int]
    split: int | None
    id: int | None
    exclusion_flags: list[int]


def normalize_column_name(name: str) -> str:
    """Return a column name without case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def convert_to_name(cell: Any) -> str:
    """Convert a cell to an image name, id or label. A Hugging Face image object gives its `path`."""
    if isinstance(cell, str):
        return cell.strip()
    if isinstance(cell, dict):
        return str(cell.get("path") or "").strip()
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() else "" if cell != cell else str(cell)
    return "" if cell is None or isinstance(cell, list) else str(cell)


def is_image_column(name: str, options: ReadOptions) -> bool:
    """Return whether `name` is an alias of the image column, or the column that `options` names."""
    aliases = (*_IMAGE_ALIASES, *_GENERIC_IMAGE_ALIASES, normalize_column_name(options.image_column or "image"))
    return normalize_column_name(name) in aliases


def is_caption_column(name: str, options: ReadOptions) -> bool:
    """Return whether `name` is an alias of the caption column, or the column that `options` names."""
    key = normalize_column_name(name)
    is_named = key == normalize_column_name(options.caption_column or "caption")
    return is_named or (len(key) < 40 and bool(_CAPTION_NAME.fullmatch(key) or _TEXT_NAME.fullmatch(key)))


def has_format_1_header(names: Sequence[str]) -> bool:
    """Return whether version 0.1.0 recognized an image column and a caption column among `names`."""
    keys = list(map(normalize_column_name, names))
    has_caption = any(_CAPTION_NAME.fullmatch(key) or _FORMAT_1_TEXT_NAME.fullmatch(key) for key in keys)
    return has_caption and any(key in _IMAGE_ALIASES[:9] for key in keys)


def _format_advice(table: Table, kind: str) -> str:
    return f"Its columns are: {format_names(table.names, 40)}. Choose one with --{kind}-column."


def _find_named_column(table: Table, kind: str, options: ReadOptions) -> int | None:
    name = getattr(options, f"{kind}_column")
    if not name:
        return None
    for names, target in (
        (list(table.names), name),
        (list(map(normalize_column_name, table.names)), normalize_column_name(name)),
        ([str(number) for number in range(1, len(table.names) + 1)], name),
    ):
        if target in names:
            return names.index(target)
    if f"{kind}_column" not in options.optional_columns:
        raise NoCaptionsError(f"{table.source} has no {kind} column {name}. {_format_advice(table, kind)}")
    return None


def _find_aliases(table: Table, aliases: Sequence[str]) -> list[int]:
    keys = list(map(normalize_column_name, table.names))
    return [index for alias in aliases for index, key in enumerate(keys) if key == alias]


def _contains_file_names(table: Table, index: int) -> bool:
    names = [split_path(name)[-1].partition("#")[0] for name in table.sample_column(index)]
    return 2 * sum(map(has_image_suffix, names)) > len(names)


def find_image_column(table: Table, options: ReadOptions) -> int:
    """Identify the image column. An alias that contains file names takes precedence over one that contains ids.

    Args:
        table: The table.
        options: The user's choices.

    Returns:
        The column's index.

    Raises:
        UserError: No column, or more than one, can be the image column.
    """
    if (named := _find_named_column(table, "image", options)) is not None:
        return named
    aliases = _find_aliases(table, _IMAGE_ALIASES)
    if options.is_format_1 and aliases:
        return aliases[0]
    files = [index for index in aliases if _contains_file_names(table, index)]
    if not files:
        others = _find_aliases(table, ("id", "key", "name")) if aliases else range(len(table.names))
        files = [index for index in others if _contains_file_names(table, index)]
    base_names = {tuple(split_path(name)[-1] for name in table.sample_column(index)) for index in files}
    if len(base_names) > 1:
        raise UserError(f"{table.source} has several possible image columns. {_format_advice(table, 'image')}")
    if len(files) > 1:
        # A path distinguishes images that have the same file name.
        return max(files, key=lambda index: len({convert_to_name(row[index]) for row in table.rows}))
    candidates = files or aliases or _find_aliases(table, _GENERIC_IMAGE_ALIASES)
    if not candidates:
        raise NoCaptionsError(f"{table.source} has no image column. {_format_advice(table, 'image')}")
    return next((index for index in candidates if table.sample_column(index)), candidates[0])


def _are_alternative_keys(table: Table, indices: Sequence[int]) -> bool:
    """Return whether each JSON entry has exactly one of these keys, as after the merge of two data sets."""
    is_json = table.format_name == "json_rows" and len(indices) > 1
    return is_json and all(sum(row[index] is not None for index in indices) == 1 for row in table.rows)


def find_caption_columns(table: Table, options: ReadOptions) -> list[int]:
    """Identify the caption columns. Numbered columns, such as `caption_1` and `caption_2`, are all read.

    Args:
        table: The table.
        options: The user's choices.

    Returns:
        Their indices.

    Raises:
        UserError: No column, or more than one kind of column, can contain the captions.
    """
    if (named := _find_named_column(table, "caption", options)) is not None:
        return [named]
    keys = [normalize_column_name(name[:100]) for name in table.names]
    captions = [index for index, key in enumerate(keys) if _CAPTION_NAME.fullmatch(key)]
    pattern = _FORMAT_1_TEXT_NAME if options.is_format_1 and has_format_1_header(table.names) else _TEXT_NAME
    texts = [index for index, key in enumerate(keys) if pattern.fullmatch(key) and index not in captions]
    if _are_alternative_keys(table, captions + texts):
        return captions + texts
    if captions:
        return captions
    if len({keys[index].rstrip("0123456789") for index in texts}) > 1:
        raise UserError(f"{table.source} has several possible caption columns. {_format_advice(table, 'caption')}")
    if not texts:
        raise NoCaptionsError(f"{table.source} has no caption column. {_format_advice(table, 'caption')}")
    return texts


def find_split_column(table: Table, options: ReadOptions) -> int | None:
    """Identify the split column. An alias other than `split` counts only if it contains the label of a split.

    Args:
        table: The table.
        options: The user's choices.

    Returns:
        The column's index, or `None`.

    Raises:
        UserError: The table lacks the column that `options` names, or has several split columns that differ.
    """
    if (named := _find_named_column(table, "split", options)) is not None:
        return named
    if (exact := _find_aliases(table, ["split"])) or options.is_format_1:
        return exact[0] if exact else None
    aliases = _find_aliases(table, _SPLIT_ALIASES)
    labeled = [index for index in aliases if any(map(parse_split_label, table.sample_column(index)))]
    if len(labeled) > 1:
        raise UserError(f"{table.source} has several possible split columns. {_format_advice(table, 'split')}")
    return labeled[0] if labeled else None


def find_exclusion_flags(table: Table, options: ReadOptions) -> list[int]:
    """Return the columns that mark a caption as unusable, such as VizWiz's `is_rejected`."""
    return [] if options.is_format_1 else _find_aliases(table, _EXCLUSION_FLAGS)


def find_columns(table: Table, options: ReadOptions) -> Columns:
    """Identify all columns of a caption table.

    Args:
        table: The table.
        options: The user's choices.

    Returns:
        The column indices.

    Raises:
        UserError: A column is missing or ambiguous. The message lists the table's columns.
    """
    captions, image = find_caption_columns(table, options), find_image_column(table, options)
    if image in captions:
        raise UserError(f"{table.source} needs separate image and caption columns. {_format_advice(table, 'image')}")
    id_column = next((index for index in _find_aliases(table, _ID_ALIASES) if index != image), None)
    return Columns(image, captions, find_split_column(table, options), id_column, find_exclusion_flags(table, options))
