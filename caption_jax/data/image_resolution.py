"""Finds the image file of each record."""

import bisect
import filecmp
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from caption_jax.common.errors import UserError, format_names
from caption_jax.data.formats import scan
from caption_jax.data.identity import NameIndex, is_container_directory, split_path
from caption_jax.data.image_files import SEARCH_DEPTH, has_image_suffix, list_relative_paths
from caption_jax.data.records import Record
from caption_jax.data.split_names import infer_directory_split


def resolve_image_directory(root: Path, images: str | os.PathLike | None) -> Path:
    """Choose the directory in which to search for images.

    Args:
        root: The data set's root directory, which is the default.
        images: The value of `--images`, or `None`.

    Returns:
        `images` as an absolute path, or `root`.

    Raises:
        UserError: The directory does not exist.
    """
    directory = root if images is None else Path(images).expanduser().absolute()
    if not directory.exists():
        raise UserError(f"The image directory {directory} does not exist. Set --images to the directory of the images.")
    return directory


def resolve_images(records: Sequence[Record], directory: Path) -> list[Any]:
    """Find the image file of each record.

    If the stated path does not exist, the subdirectories are searched by the rules of `NameIndex`. A path whose
    directory does not exist, such as one from another machine, also matches a file in a directory like `images`.

    Args:
        records: The records to resolve.
        directory: The directory that contains the images, directly or in subdirectories.

    Returns:
        One path per record. For a missing image it is the stated path, which does not exist. A record of a shard
        gives its `EmbeddedImage` instead.

    Raises:
        UserError: The records refer to SCAN features, or a name matches files with different contents.
    """
    if scan.has_scan_records(records):
        raise UserError(
            f"{directory} is a SCAN directory, which contains features but no images. "
            "Use --set encoder=bottom_up, or a :paper config."
        )
    finder = _ImageFinder(directory)
    return [record.embedded_image or finder.find_image(record) for record in records]


class _ImageFinder:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._indexes: dict[str, tuple[list[str], NameIndex]] = {}

    @cached_property
    def _paths(self) -> list[str]:
        paths = list_relative_paths(self._root, SEARCH_DEPTH) if self._root.is_dir() else []
        return sorted(filter(has_image_suffix, paths))

    @cached_property
    def _parent_names(self) -> set[str]:
        directories = {path.rpartition("/")[0] for path in self._paths}
        return {split_path(directory)[-1].casefold() for directory in directories}

    def _search_directory(self, directory: str, name: str) -> list[str]:
        """Return the paths below `directory` that match `name`."""
        if directory not in self._indexes:
            prefix = f"{directory}/" if directory else ""
            start, end = (bisect.bisect_left(self._paths, prefix + suffix) for suffix in ("", "\U0010ffff"))
            paths = self._paths[start:end]
            self._indexes[directory] = paths, NameIndex(path.removeprefix(prefix) for path in paths)
        paths, index = self._indexes[directory]
        return [paths[position] for position in index.find_paths(name)]

    def _list_candidates(self, record: Record) -> list[str]:
        *directories, name = split_path(record.relative_path)
        if not directories:
            return self._search_directory("", name)
        candidates = self._search_directory(record.directory, record.image) if record.directory else []
        candidates = candidates or self._search_directory("", record.relative_path)
        parent = directories[-1].casefold()
        # Unless a directory agrees, only the file name matches, which is not enough if it can be another image's.
        if any(parent in map(str.casefold, split_path(path)[:-1]) for path in candidates):
            return candidates
        if record.has_shared_name or parent in self._parent_names:
            return []
        stated_split = infer_directory_split(directories[-1:])
        return candidates or [
            path
            for path in self._search_directory("", name)
            if all(map(is_container_directory, path.split("/")[:-1]))
            and (not stated_split or _get_path_split(path) in (None, stated_split))
        ]

    def find_image(self, record: Record) -> Path:
        stated_path = self._root / record.relative_path.replace("\\", "/")
        if os.path.isfile(stated_path):  # noqa: PTH113 (Before Python 3.14, Path.is_file raises for a long name.)
            return stated_path
        candidates = self._list_candidates(record) if self._paths else []
        if record.split and not record.is_split_derived and (record.has_shared_name or len(candidates) > 1):
            allowed_splits = [(record.split,), (None,) if record.has_shared_name else (None, "train", "val", "test")]
            groups = ([path for path in candidates if _get_path_split(path) in splits] for splits in allowed_splits)
            candidates = next(filter(None, groups), [])
        paths = [self._root / path for path in candidates]
        if any(not filecmp.cmp(paths[0], other, shallow=False) for other in paths[1:]):
            raise UserError(
                f"The image name {record.image} matches several different files: {format_names(paths)}. "
                "State whole relative paths, or set --images to the directory of the correct one."
            )
        return paths[0] if paths else stated_path


def _get_path_split(path: str) -> str | None:
    return infer_directory_split(path.split("/")[:-1])
