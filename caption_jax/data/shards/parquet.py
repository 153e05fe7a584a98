"""Parquet shards with embedded images, as Hugging Face Datasets writes them."""

import functools
import importlib.util
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from caption_jax.common.errors import UserError, format_names
from caption_jax.data.formats.columns import convert_to_name
from caption_jax.data.image_files import has_image_suffix
from caption_jax.data.shards.fields import FieldParser, derive_image_name
from caption_jax.data.shards.files import open_shard_file
from caption_jax.data.shards.shard import Sample, Shard

_ROWS_PER_READ = 64
_PAGE_BUFFER_BYTES = 2**20
_row_group_lock = threading.Lock()


@contextmanager
def _open_parquet(path: str, size: int) -> Iterator[Any]:
    if importlib.util.find_spec("pyarrow") is None:
        raise UserError(f"Reading {path} requires PyArrow. Install it with: pip install pyarrow")
    import pyarrow.parquet

    with open_shard_file(path, size) as file:
        try:
            yield pyarrow.parquet.ParquetFile(file, buffer_size=_PAGE_BUFFER_BYTES, pre_buffer=False)
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(f"{path} is truncated, corrupt or not a Parquet file ({error}). Copy it again.") from None


@functools.lru_cache(2)
def _read_row_group(path: str, size: int, group_index: int, column: str, _shard: object) -> Any:
    with _open_parquet(path, size) as file:
        return file.read_row_group(group_index, [column], use_threads=False).column(0)


class ParquetRows(Shard):
    """The base class of shards in Parquet files, whose positions are row indices."""

    @functools.cached_property
    def _metadata(self) -> Any:
        with _open_parquet(self.path, self.size) as file:
            return file.metadata

    @property
    def end_position(self) -> int:
        """The number of rows."""
        return self._metadata.num_rows

    def _iterate_rows(self, position: int) -> Iterator[tuple[list[dict[str, Any]], int, int]]:
        """Yield runs of rows, each with its row group and the index of its first row in that group."""
        with _open_parquet(self.path, self.size) as file:
            self._metadata = file.metadata
            for group_index in range(file.num_row_groups):
                row_count, start = file.metadata.row_group(group_index).num_rows, 0
                if position < row_count:
                    for batch in file.iter_batches(_ROWS_PER_READ, [group_index], use_threads=False):
                        if (skipped_count := max(position - start, 0)) < len(batch):
                            yield batch.slice(skipped_count).to_pylist(), group_index, start + skipped_count
                        start += len(batch)
                position = max(position - row_count, 0)

    def _read_cell(self, group_index: int, row_index: int, column: str) -> Any:
        # The lock makes concurrent readers of one row group share it.
        with _row_group_lock:
            return _read_row_group(self.path, self.size, group_index, column, self)[row_index].as_py()


def _get_image_bytes(cell: Any) -> bytes:
    return (cell.get("bytes") if isinstance(cell, dict) else cell) or b""


class ParquetShard(ParquetRows):
    """A `Shard` with a binary column, or a column of `{bytes, path}` structures, for its images."""

    def _find_image_column(self) -> str:
        with _open_parquet(self.path, self.size) as file:
            types = {field.name: _get_bytes_type(field.type) for field in file.schema_arrow}
        names: Sequence[str] = [name for name, kind in types.items() if "binary" in str(kind) and not kind.num_fields]
        chosen = self.options and self.options.image_column
        names = [name for name in names if name == chosen] or names
        if len(names) > 1:
            names = [name for name in names if name.lower() == "image" or has_image_suffix(f".{name}")]
        if len(names) != 1:
            raise UserError(
                f"{self.path} needs one column with the bytes of the images. Its columns are: "
                f"{format_names(types, 40)}. Choose one with --image-column, or save a table of file names "
                "as CSV."
            )
        return names[0]

    def iterate_samples(self, position: int = 0) -> Iterator[Sample]:
        """Implement `Shard.iterate_samples`."""
        column, parser = self._find_image_column(), None
        for rows, group_index, first_index in self._iterate_rows(position):
            images = [row.pop(column) for row in rows]
            parser = parser or FieldParser(self.path, rows, self.options, has_captions=True)
            for row_index, (image, row) in enumerate(zip(images, rows, strict=True), first_index):
                content, position = _get_image_bytes(image), position + 1
                stored_name = convert_to_name(image) if isinstance(image, dict) else ""
                name = parser.find_image_name(row) or stored_name or derive_image_name(content)
                record = parser.parse_record(name, row)
                yield self._create_sample(record, content, (group_index, row_index, column), position)

    def read_image(self, location: Any) -> bytes:
        """Implement `Shard.read_image` for a row group, a row and a column."""
        return _get_image_bytes(self._read_cell(*location))


def _get_bytes_type(arrow_type: Any) -> Any:
    """Return the type of a structure's field `bytes`, or else the type itself."""
    fields = map(arrow_type.field, range(arrow_type.num_fields))
    return next((field.type for field in fields if field.name == "bytes"), arrow_type)
