"""Text and JSON input, atomic writes, content hashes, and the paths of package data and the cache."""

import errno
import hashlib
import importlib.resources
import json
import os
import re
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs

from caption_jax.common.errors import UserError

PathLike = str | os.PathLike

_PACKAGE_DIRECTORY = Path(str(importlib.resources.files("caption_jax")))
# The configs are inside the package in a wheel, and beside it in a checkout.
CONFIG_DIRECTORY = (
    _PACKAGE_DIRECTORY if (_PACKAGE_DIRECTORY / "configs").is_dir() else _PACKAGE_DIRECTORY.parent
) / "configs"

PRETRAINED_DIRECTORY = _PACKAGE_DIRECTORY / "pretrained"

CACHE_VARIABLE = "CAPTION_JAX_CACHE"
MAX_TEXT_BYTES = 2 * 1024**3

# Editors and `cat` leave byte order marks between the lines of a JSON Lines file.
_NON_WHITESPACE = re.compile(r"[^\s\ufeff]")
_BINARY_SIGNATURE = re.compile(rb"%PDF|\x1f\x8b|(?!\xff\xfe|\xfe\xff)[^\0]*\0")


class UnsupportedFormatError(UserError):
    """A file that should be text is in a binary format."""


def get_cache_directory() -> Path:
    """Return the directory in `CAPTION_JAX_CACHE`, or else the platform's user cache directory."""
    return Path(os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("caption-jax"))


def is_url(path: PathLike) -> bool:
    """Test whether a path is a URL.

    Args:
        path: A local path or a URL.

    Returns:
        Whether `path` has a scheme, such as `gs://`.
    """
    return "://" in os.fspath(path)


def read_text(path: Path, allow_empty: bool = False) -> str:
    """Read a UTF-8 text file.

    Args:
        path: A local file.
        allow_empty: Whether to accept a file that is empty or contains only whitespace.

    Returns:
        The text, without a byte order mark.

    Raises:
        UserError: The file is missing, empty, binary, larger than `MAX_TEXT_BYTES`, not UTF-8, or a Git LFS pointer.
    """
    if not path.is_file():
        raise UserError(f"There is no file {path}. Check the path.")
    with path.open("rb") as file:
        if _BINARY_SIGNATURE.match(file.read(8192)):
            raise UnsupportedFormatError(
                f"{path} is in an unsupported binary format ({path.suffix or 'no extension'}), or has null bytes."
            )
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise UserError(
            f"{path} exceeds the limit of {MAX_TEXT_BYTES // 1024**3} GiB for a text file. Use a smaller file."
        )
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    if (not text or text.isspace()) and not allow_empty:
        raise UserError(f"{path} is empty. Download or save it again.")
    if text.startswith("version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")
    return text


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise KeyError(next(key for key, count in Counter(key for key, _ in pairs).items() if count > 1))
    return result


def parse_json_values(text: str, path: Path) -> list[Any]:
    """Parse JSON or JSON Lines.

    Args:
        text: The content of a file.
        path: The file, for messages.

    Returns:
        The top-level values. A JSON file has exactly one.

    Raises:
        UserError: The text is not valid JSON, or an object repeats a key, which would lose one of its values.
    """
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_build_object)
    values, position = [], 0
    try:
        while match := _NON_WHITESPACE.search(text, position):
            value, position = decoder.raw_decode(text, match.start())
            values.append(value)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path} is truncated or is not valid JSON ({error.msg}: line {error.lineno}, "
            f"column {error.colno}). Download or save it again."
        ) from None
    except KeyError as error:
        raise UserError(f"An object in {path} repeats the key {error}. Keep one of its values.") from None
    except (RecursionError, ValueError):
        raise UserError(f"{path} is not valid JSON for caption-jax: it is too deep, or a number is too long.") from None
    return values


def read_json(path: Path) -> Any:
    """Read a JSON file.

    Args:
        path: A local file.

    Returns:
        The parsed value.

    Raises:
        UserError: The file is not valid JSON in UTF-8, or contains more than one value.
    """
    values = parse_json_values(read_text(path), path)
    if len(values) > 1:
        raise UserError(f"{path} contains {len(values)} JSON values, but one is expected. Use JSON, not JSON Lines.")
    return values[0]


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Replace a file atomically when the block succeeds. If the block fails, the file is unchanged.

    Args:
        path: A local file. Missing parent directories are created.

    Yields:
        A temporary path in the same directory, at which the block must write the new file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes(path: Any, content: bytes) -> None:
    """Write a file atomically.

    Args:
        path: A local path, or an `epath.Path` in a bucket, where every write is atomic.
        content: The file's content.
    """
    if is_url(path):
        path.write_bytes(content)
        return
    with replace_atomically(Path(path)) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: PathLike, text: str) -> None:
    """Write a UTF-8 text file atomically.

    Args:
        path: As in `write_bytes`.
        text: The file's content. Surrogates are written as escape sequences.
    """
    write_bytes(path, text.encode(errors="backslashreplace"))


def encode_json(value: Any) -> bytes:
    """Serialize a value as `write_json` does.

    Args:
        value: A JSON-serializable value.

    Returns:
        Indented JSON in UTF-8, with a final newline.
    """
    return (json.dumps(value, ensure_ascii=False, indent=1) + "\n").encode(errors="backslashreplace")


def write_json(path: PathLike, value: Any) -> None:
    """Write a JSON file atomically.

    Args:
        path: As in `write_bytes`.
        value: A JSON-serializable value.
    """
    write_bytes(path, encode_json(value))


def describe_os_error(error: OSError) -> str:
    """Describe an `OSError` for an error message.

    Args:
        error: The exception.

    Returns:
        The cause, without the error number and the file name.
    """
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"the disk is full ({error.strerror})"
    return error.strerror or str(error) or type(error).__name__


def hash_bytes(content: bytes) -> str:
    """Hash a byte string.

    Args:
        content: The bytes to hash.

    Returns:
        The first 32 hexadecimal digits of the SHA-256 digest.
    """
    return hashlib.sha256(content).hexdigest()[:32]


def hash_json(value: Any) -> str:
    """Hash a value independently of the order of its dictionary keys.

    Args:
        value: A JSON-serializable value.

    Returns:
        The `hash_bytes` digest of its JSON serialization.
    """
    return hash_bytes(json.dumps(value, sort_keys=True).encode())


def hash_file(path: Path) -> str:
    """Hash a file without reading all of it into memory.

    Args:
        path: A local file.

    Returns:
        The `hash_bytes` digest of its content.
    """
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]
