"""Reads a shard from a disk or a bucket by byte ranges, and retries those that fail."""

import io
import time
from typing import Any

import fsspec

from caption_jax.common import console
from caption_jax.common.errors import UserError
from caption_jax.common.files import is_url
from caption_jax.common.paths import resolve_path

RETRY_DELAYS_SECONDS = (0.5, 1, 2, 4, 8, 16, 32, 64)
_PERMANENT_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError)
# A bucket's latency requires large requests.
_LOCAL_BUFFER_BYTES, _BUCKET_BUFFER_BYTES = 2**20, 2**24


def get_file_system(path: str) -> Any:
    """Return the fsspec file system of a local path or a `gs://` URL, or raise `UserError` for another URL."""
    if not is_url(path):
        return fsspec.filesystem("file")
    resolve_path(path)
    return fsspec.filesystem("gcs")


def read_range(path: str, offset: int, size: int) -> bytes:
    """Read part of a file.

    Args:
        path: A local path or a `gs://` URL.
        offset: The position of the first byte.
        size: The number of bytes, all of which must be within the file.

    Returns:
        The bytes.

    Raises:
        UserError: The file is missing or forbidden, or the read has failed after each of `RETRY_DELAYS_SECONDS`.
    """
    file_system, delays = get_file_system(path), iter(RETRY_DELAYS_SECONDS)
    while size:
        try:
            if len(content := file_system.cat_file(path, start=offset, end=offset + size)) == size:
                return content
            raise OSError(f"{len(content)} of {size} bytes were returned")
        # Each client library has its own exceptions for network failures.
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            if isinstance(error, _PERMANENT_ERRORS) or (delay := next(delays, None)) is None:
                raise UserError(f"The shard {path} cannot be read ({reason}).") from None
            console.log_warning(f"Reading {path} failed ({reason}). Retrying in {delay} s.")
            time.sleep(delay)
    return b""


class _RangeReader(io.RawIOBase):
    def __init__(self, path: str, size: int) -> None:
        self._path, self._size, self._offset = path, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def readinto(self, buffer: Any) -> int:
        size = max(0, min(len(buffer), self._size - self._offset))
        buffer[:size] = read_range(self._path, self._offset, size)
        self._offset += size
        return size


def open_shard_file(path: str, size: int) -> io.BufferedReader:
    """Open a file of `size` bytes for buffered reading through `read_range`."""
    return io.BufferedReader(_RangeReader(path, size), _BUCKET_BUFFER_BYTES if is_url(path) else _LOCAL_BUFFER_BYTES)
