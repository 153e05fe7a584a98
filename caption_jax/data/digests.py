"""Caches file digests, so that a file is hashed again only when its metadata changes."""

import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from caption_jax.common import console
from caption_jax.common.errors import UserError
from caption_jax.common.files import get_cache_directory, hash_file, hash_json, write_text
from caption_jax.common.prefetch import map_in_chunks
from caption_jax.data.images import BadImageError, capture_image_error, compute_image_key


def _read_file_signature(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ino} {status.st_ctime_ns}"


def _is_settled(signature: str, now_ns: int) -> bool:
    """Return whether a later write would change the timestamps, whose resolution is a clock tick or whole seconds."""
    change_ns = int(signature.rpartition(" ")[2])
    return not 0 <= now_ns - change_ns <= (10**7 if change_ns % 10**9 else 2 * 10**9)


def hash_files_cached(
    paths: Sequence[Path],
    scope: Any,
    hash_function: Callable[[Path], Any] = compute_image_key,
    label: str = "Hashing files",
) -> list[Any]:
    """Hash files in parallel, reusing the digests of files whose size, timestamps and inode are unchanged.

    Args:
        paths: The files to hash.
        scope: A JSON-serializable key, such as the directory of `paths`, that selects the cache file.
        hash_function: The function that computes the JSON-serializable digest of one file.
        label: The label of the progress bar.

    Returns:
        For each path, its digest or the error that prevented reading it. Errors are not cached.
    """
    cache_path = get_cache_directory() / "digests" / f"{hash_json([scope, hash_function.__name__])}.json"
    # Each entry maps an absolute path to [signature, digest].
    entries: dict[str, Any] = {}
    with suppress(OSError, ValueError):
        entries = json.loads(cache_path.read_bytes())
        os.utime(cache_path)
    now_ns = time.time_ns()
    names = [str(path.absolute()) for path in paths]
    signatures = [capture_image_error(_read_file_signature, path) for path in paths]
    results: list[Any] = [
        entry[1] if (entry := entries.get(name)) and entry[0] == signature else signature
        for name, signature in zip(names, signatures, strict=True)
    ]
    stale = [index for index, result in enumerate(results) if isinstance(result, str) and result is signatures[index]]
    digests = map_in_chunks(partial(capture_image_error, hash_function), [paths[index] for index in stale])
    new_entries = {}
    with console.show_progress(label, len(stale)) as advance:
        for index, digest in zip(stale, digests, strict=True):
            advance()
            results[index] = digest
            if not isinstance(digest, BadImageError) and _is_settled(str(signatures[index]), now_ns):
                new_entries[names[index]] = [signatures[index], digest]
    if new_entries:
        with suppress(OSError):
            write_text(cache_path, json.dumps(entries | new_entries))
    return results


def hash_file_cached(
    path: Path,
    hash_function: Callable[[Path], Any] = hash_file,
) -> Any:
    """Hash one file of any size, reusing its cached digest if the file is unchanged.

    Args:
        path: The file to hash.
        hash_function: As in `hash_files_cached`.

    Returns:
        The digest, which by default is hexadecimal.

    Raises:
        UserError: The file cannot be read.
    """
    [digest] = hash_files_cached([path], str(path.absolute()), hash_function)
    if isinstance(digest, BadImageError):
        raise UserError(f"{path} cannot be read: {digest}.")
    return digest
