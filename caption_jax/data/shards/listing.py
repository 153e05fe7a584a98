"""Recognizes a sharded data source, and lists its shards."""

import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from caption_jax.common.errors import UserError, format_names
from caption_jax.common.files import PathLike, is_url
from caption_jax.data.formats.caption_files import TABLE_SUFFIXES
from caption_jax.data.formats.columns import ReadOptions
from caption_jax.data.image_files import SEARCH_DEPTH, has_image_suffix
from caption_jax.data.shards import tfds
from caption_jax.data.shards.files import get_file_system
from caption_jax.data.shards.parquet import ParquetShard
from caption_jax.data.shards.shard import Shard
from caption_jax.data.shards.tar import TarShard
from caption_jax.data.split_names import infer_directory_split, infer_split

MAX_SHARD_COUNT = 1_000_000
# In order of precedence: img2dataset writes a Parquet file without images beside each tar file.
_FORMATS = {".tar": ("webdataset", TarShard), ".parquet": ("parquet", ParquetShard)}
_SUFFIXES = tuple(_FORMATS)
_COMPRESSED_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
_WILDCARD = re.compile(r"[*?\[{]")
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")


@dataclass
class ShardSet:
    """The shards of a data set.

    Attributes:
        format: `webdataset`, `parquet` or `tfds`.
        shards: At least one shard, in a fixed order.
    """

    format: str
    shards: list[Shard]


def _expand_braces(pattern: str) -> Iterator[str]:
    if not (match := _BRACES.search(pattern)):
        yield pattern
        return
    first, last, choices = match.groups()
    parts = choices.split(",") if choices else (str(n).zfill(len(first)) for n in range(int(first), int(last) + 1))
    for part in parts:
        yield from _expand_braces(pattern[: match.start()] + part + pattern[match.end() :])


def _is_hidden(name: str) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in name.split("/"))


def _list_local_files(root: str, prefix: str = "", depth: int = SEARCH_DEPTH) -> Iterator[str]:
    """List lazily, so that a directory of a million images is recognized by its first one."""
    with os.scandir(f"{root}/{prefix}") as entries:
        for entry in entries:
            if _is_hidden(entry.name):
                continue
            if not entry.is_dir():
                yield prefix + entry.name
            elif depth and os.access(entry, os.R_OK):
                yield from _list_local_files(root, f"{prefix}{entry.name}/", depth - 1)


def _list_matches(root: str, pattern: str) -> dict[str, int]:
    """Return the size of each visible file that matches a glob pattern, by its path relative to `root`."""
    matches = get_file_system(root).glob(f"{root}/{pattern}", detail=True)
    prefix = f"{root.partition('://')[2] or root}/"
    return {
        # The listing of a local symbolic link does not always have its target's size.
        name: entry["size"] if is_url(root) else os.path.getsize(path)  # noqa: PTH202
        for path, entry in matches.items()
        if entry["type"] != "directory" and not _is_hidden(name := path.removeprefix(prefix))
    }


def _list_directory(root: str) -> dict[str, int] | None:
    """Return the sizes of a directory's files, or `None` if it contains images or region features."""
    if is_url(root):
        return _list_matches(root, "**")
    sizes = {}
    for name in _list_local_files(root):
        if has_image_suffix(name) or name.endswith((".npy", ".npz")):
            return None
        sizes[name] = Path(root, name).stat().st_size if name.lower().endswith(_SUFFIXES) else 0
    return sizes


def _list_pattern(root: str, pattern: str) -> dict[str, int]:
    names = list(itertools.islice(_expand_braces(pattern), MAX_SHARD_COUNT + 1))
    if len(names) > MAX_SHARD_COUNT:
        raise UserError(f"{pattern} exceeds the limit of {MAX_SHARD_COUNT:,} shards.")
    if re.search(r"[*?\[]", pattern):
        return {name: size for part in names for name, size in _list_matches(root, part).items()}
    # One listing replaces a request for each name.
    sizes = _list_matches(root, _BRACES.sub("*", pattern))
    if missing := [name for name in names if name not in sizes]:
        raise UserError(f"These shards are missing from {root}: {format_names(missing)}. Check the range.")
    return {name: sizes[name] for name in names}


def _list_files(path: str) -> tuple[str, dict[str, int] | None]:
    """Return the root of a directory, file or pattern, and the sizes of its files."""
    is_local = not is_url(path)
    if (match := _WILDCARD.search(path)) and not (is_local and os.path.exists(path)):  # noqa: PTH110
        root = path[: match.start()].rpartition("/")[0]
        is_shard_pattern = not is_local or any(suffix in path.lower() for suffix in _SUFFIXES)
        return root, _list_pattern(root, path[len(root) + 1 :]) if is_shard_pattern else None
    if path.lower().endswith(_COMPRESSED_SUFFIXES):
        raise UserError(f"{path} is compressed, so it cannot be read in place. Decompress it to a .tar file.")
    if path.lower().endswith(_SUFFIXES) and (file_system := get_file_system(path)).isfile(path):
        root, _, name = path.rpartition("/")
        return root, {name: Path(path).stat().st_size if is_local else file_system.size(path)}
    return path, _list_directory(path) if not is_local or Path(path).is_dir() else None


def _has_captioned_image(shard: Shard) -> bool:
    try:
        return any(not sample.error for sample in itertools.islice(shard.iterate_samples(), 10))
    except UserError:
        return False


def find_shards(data: PathLike, options: ReadOptions | None) -> ShardSet | None:
    """List the shards of a data source, if it is sharded.

    Args:
        data: `tfds:NAME`, or a local or `gs://` directory, shard, glob pattern or brace range.
        options: The columns that the user named, or `None` to read only the images.

    Returns:
        The shards, or `None` for a local path of another kind, such as a directory with image files.

    Raises:
        UserError: A URL or a brace range has missing shards, or a TFDS data set is unusable.
    """
    if (text := os.fspath(data)).startswith(tfds.PREFIX):
        return ShardSet("tfds", tfds.list_tfds_shards(text.removeprefix(tfds.PREFIX), options))
    if options and options.is_format_1:
        return None
    root, sizes = _list_files(text.rstrip("/") if is_url(text) else str(Path(text).expanduser().absolute()))
    names = sorted(sizes or ())
    for suffix, (format_name, shard_class) in _FORMATS.items():
        shards: list[Shard] = [
            shard_class(f"{root}/{name}", sizes[name], name, _infer_shard_split(name), options)
            for name in names
            if sizes and name.lower().endswith(suffix)
        ]
        if shards:
            # An archive beside a caption file can be just a copy of the images.
            tables = [name for name in names if name.lower().endswith((*TABLE_SUFFIXES, ".txt"))]
            is_ambiguous = options and not is_url(root) and not all(name.endswith("_stats.json") for name in tables)
            return None if is_ambiguous and not _has_captioned_image(shards[0]) else ShardSet(format_name, shards)
    if is_url(text):
        raise UserError(f"{data} has no .tar or .parquet shard. Other formats must be on a local or mounted disk.")
    return None


def _infer_shard_split(name: str) -> str | None:
    *directories, file_name = name.split("/")
    return infer_split(file_name.rpartition(".")[0]) or infer_directory_split(directories)
