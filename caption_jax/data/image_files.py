"""Lists the image files of directories."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from caption_jax.common.errors import UserError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff"),
    *(".heic", ".heif", ".hif"),
)
# The number of subdirectory levels in which a data set's files are searched.
SEARCH_DEPTH = 4


def has_image_suffix(name: str) -> bool:
    """Return whether `name` ends with the extension of an image format, in any case."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def expand_directories(images: Iterable[Any]) -> list[Any]:
    """Replace each directory with the image files that it contains, recursively.

    Args:
        images: Images, image paths and directories.

    Returns:
        The images in input order. The files of a directory are sorted by name.

    Raises:
        UserError: A directory contains no images.
    """
    expanded: list[Any] = []
    for image in images:
        if isinstance(image, str | os.PathLike) and (directory := Path(image).expanduser()).is_dir():
            paths = [directory / name for name in list_relative_paths(directory) if has_image_suffix(name)]
            if not paths:
                raise UserError(f"{directory} contains no images ({', '.join(IMAGE_SUFFIXES)}). Check the path.")
            expanded += paths
        else:
            expanded.append(image)
    return expanded


def list_relative_paths(directory: Path, depth: int = 64) -> list[str]:
    """List the files of a directory recursively.

    Hidden entries, `__MACOSX`, unreadable subdirectories and symbolic links to an ancestor are skipped.

    Args:
        directory: The directory to list.
        depth: The maximum number of subdirectory levels to enter.

    Returns:
        The paths relative to `directory`, with forward slashes, depth first and sorted by name.
    """
    paths = []
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        if not entry.is_dir():
            paths.append(entry.name)
        elif depth > 0 and not _is_symlink_cycle(entry, directory) and os.access(entry, os.R_OK):
            paths += [f"{entry.name}/{path}" for path in list_relative_paths(Path(entry.path), depth - 1)]
    return paths


def _is_symlink_cycle(entry: os.DirEntry[str], directory: Path) -> bool:
    return entry.is_symlink() and directory.resolve().is_relative_to(Path(entry.path).resolve())
