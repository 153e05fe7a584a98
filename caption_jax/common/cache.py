"""Lists and prunes the cache directory."""

import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from caption_jax.common.errors import UserError, format_names
from caption_jax.common.files import get_cache_directory

DEFAULT_UNUSED_DAYS = 30.0

# Only these files are ever deleted, because the cache directory can be one that also holds the user's own files.
_FILE_PATTERNS = {
    "compiled": ("*-cache", "*-atime"),
    "digests": (f"{'[0-9a-f]' * 32}.json",),
    "folders": (f"{'[0-9a-f]' * 32}.json",),
    "bench": (f"{'[0-9a-f]' * 32}.json",),
}
_STORE_FILES = ("store.json", "index.npy")


class _Unit(NamedTuple):
    """Files that are deleted together."""

    paths: list[Path]
    byte_count: int
    last_used: float


class _Entry(NamedTuple):
    name: str
    directory: Path
    units: list[_Unit]


def _measure_unit(paths: list[Path]) -> _Unit:
    statuses = []
    for path in paths:
        for file in [path, *(path.rglob("*") if path.is_dir() else ())]:
            with suppress(FileNotFoundError):
                statuses.append(file.lstat())
    return _Unit(paths, sum(status.st_size for status in statuses), max((s.st_mtime for s in statuses), default=0))


def _group_files(directory: Path, patterns: Sequence[str]) -> list[_Unit]:
    """Return one unit per file. JAX records the use of a compiled entry in a second file."""
    groups: dict[str, list[Path]] = {}
    for path in (path for pattern in patterns for path in directory.glob(pattern) if path.is_file()):
        groups.setdefault(path.name.removesuffix("-cache").removesuffix("-atime"), []).append(path)
    return list(map(_measure_unit, groups.values()))


def _iterate_entries(root: Path) -> Iterator[_Entry]:
    for directory in sorted(path.parent for path in root.glob(f"features/*-{'[0-9a-f]' * 16}/store.json")):
        yield _Entry(f"features/{directory.name}", directory, _group_files(directory, ("*.safetensors", ".*.partial")))
    for directory in sorted(root.glob(f"tfds/*-{'[0-9a-f]' * 16}")):
        if directory.is_dir() and not directory.is_symlink():
            yield _Entry(f"tfds/{directory.name}", directory, [_measure_unit([directory])])
    for name, patterns in _FILE_PATTERNS.items():
        if units := _group_files(root / name, patterns):
            yield _Entry(name, root / name, units)


def _summarize_units(entry: _Entry, units: Sequence[_Unit]) -> dict[str, Any]:
    last_used = max((unit.last_used for unit in units), default=None)
    return {
        "name": entry.name,
        "path": str(entry.directory),
        "bytes": sum(unit.byte_count for unit in units),
        "last_used": last_used and datetime.fromtimestamp(last_used, UTC).isoformat(timespec="seconds"),
    }


def list_cache() -> list[dict[str, Any]]:
    """List the feature stores, unpacked data sets, compiled code and file digests in the cache directory.

    Returns:
        For each, its `name`, `path`, size in `bytes`, and `last_used`, which is an ISO 8601 time or `None`.
    """
    return [_summarize_units(entry, entry.units) for entry in _iterate_entries(get_cache_directory())]


def prune_cache(
    names: Sequence[str] = (), *, unused_days: float | None = None, dry_run: bool = False
) -> list[dict[str, Any]]:
    """Delete cached data that has not been used recently. It is computed again when it is needed.

    A feature store is pruned shard by shard, so it keeps the images that are still in use.

    Args:
        names: The entries of `list_cache` to prune, or their kinds, such as `features`. The default is all entries.
        unused_days: Only data that has been unused for this long is deleted. The default is 0 with `names`, and
            otherwise 30.
        dry_run: Whether to delete nothing, and only report what would be deleted.

    Returns:
        The deleted part of each affected entry, in the form of `list_cache`.

    Raises:
        UserError: A name matches no entry, or `unused_days` is negative.
    """
    names = [names] if isinstance(names, str) else names
    if unused_days is None:
        unused_days = 0 if names else DEFAULT_UNUSED_DAYS
    if not unused_days >= 0:
        raise UserError(f"unused_days must be at least 0, not {unused_days}.")
    entries = list(_iterate_entries(get_cache_directory()))
    aliases = {entry.name: {entry.name, *entry.name.split("/")} for entry in entries}
    if unknown := set(names).difference(*aliases.values()):
        raise UserError(f"The cache has no entry {format_names(sorted(unknown))}. See `caption-jax cache list`.")
    deadline = time.time() - unused_days * 24 * 3600
    results = []
    for entry in entries:
        if names and aliases[entry.name].isdisjoint(names):
            continue
        if units := [unit for unit in entry.units if not unused_days or unit.last_used <= deadline]:
            results.append(_summarize_units(entry, units))
        if not dry_run:
            _delete_units(entry, units)
    return results


def _delete_units(entry: _Entry, units: Sequence[_Unit]) -> None:
    for path in (path for unit in units for path in unit.paths):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    if entry.name.startswith("features/") and len(units) == len(entry.units):
        for name in _STORE_FILES:
            (entry.directory / name).unlink(missing_ok=True)
        with suppress(OSError):
            entry.directory.rmdir()
