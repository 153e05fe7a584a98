"""Converts the named fields of a sample, such as a Parquet row or a JSON object, to a record."""

from collections.abc import Mapping, Sequence
from typing import Any

from caption_jax.common.files import hash_bytes
from caption_jax.data.formats.columns import (
    ReadOptions,
    Table,
    convert_to_name,
    find_caption_columns,
    find_split_column,
    is_image_column,
    normalize_column_name,
)
from caption_jax.data.formats.tables import parse_captions
from caption_jax.data.image_files import has_image_suffix
from caption_jax.data.records import Record

Fields = Mapping[str, Any]


def derive_image_name(content: bytes) -> str:
    """Return a name for an image that has none: the digest of its bytes, with an extension."""
    return f"{hash_bytes(content)}.{'png' if content[1:4] == b'PNG' else 'jpg'}"


class FieldParser:
    """Selects fields by the aliases that all tables share.

    Args:
        source: The shard, for messages.
        rows: The first rows, at least one.
        options: The columns that the user named, or `None` to ignore captions and splits.
        has_captions: Whether the captions are among the fields.

    Raises:
        UserError: The caption field or the split field is unclear.
    """

    def __init__(self, source: str, rows: Sequence[Fields], options: ReadOptions | None, has_captions: bool) -> None:
        names = list(rows[0])
        table = Table(source, names, [list(row.values()) for row in rows])
        self._source = source
        self._caption_names = []
        if options and has_captions:
            # Hugging Face converts the members of a WebDataset to columns that are named after their extensions.
            is_converted = "txt" in names and not options.caption_column
            self._caption_names = ["txt"] if is_converted else [names[i] for i in find_caption_columns(table, options)]
        split_index = find_split_column(table, options) if options else None
        self._split_name = None if split_index is None else names[split_index]
        self._file_names = [
            name for name in names if is_image_column(name, ReadOptions()) and "url" not in name.lower()
        ]
        by_alias = {normalize_column_name(name): name for name in names}
        self._coco_id_name, self._id_name = by_alias.get("cocoid"), by_alias.get("imageid")

    def find_image_name(self, row: Fields) -> str:
        """Return the image's file name, or an empty string if no field has one."""
        return next(filter(has_image_suffix, (convert_to_name(row[name]) for name in self._file_names)), "")

    def parse_record(self, name: str, row: Fields) -> Record:
        """Return the record of the image `name`. It raises `UserError` if a caption is not text."""
        coco_id = row[self._coco_id_name] if self._coco_id_name else None
        return Record(
            name,
            coco_id if isinstance(coco_id, int) else name,
            [text for key in self._caption_names for text in parse_captions(row[key], f"{name} in {self._source}")],
            split_label=convert_to_name(row[self._split_name]) if self._split_name else "",
            alternative_id=convert_to_name(row[self._id_name]) if self._id_name else "",
        )
