"""Matches the names by which caption files, split lists and predictions refer to images."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

from caption_jax.data.image_files import has_image_suffix
from caption_jax.data.split_names import parse_split_label, split_name

PathParts = tuple[str, ...]

_INTEGER = re.compile(r"0*([0-9]+?)(?:\.0)?")
_NUMBERED_STEM = re.compile(r"(?:.*[-_](?=0[0-9]{5}))?0*([0-9]+?)")
_ABSOLUTE_PATH = re.compile(r"[/\\~]|[A-Za-z][\w+.-]*:[/\\]")
_URL_QUERY = re.compile(r"(https?://[^?]*)\?.*")
_CONTAINER_NAME = re.compile(r"(image|img|photo|picture|pic|jpe?g|png|file|upload|dataset)s?|data|media")


def normalize_id(image_id: object) -> str:
    """Convert an image id to a canonical string, so that 42, 42.0, "42" and "000042" compare equal.

    Args:
        image_id: A number or a name.

    Returns:
        The id without surrounding whitespace and, if it is an integer, without leading zeros.
    """
    if type(image_id) is int:
        return str(image_id)
    text = str(image_id).strip()
    return match[1] if len(text) < 64 and (match := _INTEGER.fullmatch(text)) else text


def split_path(path: str) -> PathParts:
    """Split a path or URL into its names, in Unicode normalization form C.

    Args:
        path: A path with forward slashes or backslashes.

    Returns:
        The directories and the file name, without `.`, `..` and a URL's query. It has at least one element.
    """
    path = unicodedata.normalize("NFC", path)
    if "/" not in path and "\\" not in path:
        return (path,)
    if url := _URL_QUERY.fullmatch(path):
        path = url[1]
    return tuple(part for part in path.replace("\\", "/").split("/") if part not in ("", ".", "..")) or ("",)


def is_absolute_path(path: str) -> bool:
    """Return whether `path` is a URL, or an absolute path on any operating system."""
    return bool(_ABSOLUTE_PATH.match(path))


def remove_image_suffix(name: str) -> str:
    """Return `name` without the extension of an image format, if it has one."""
    return name.rpartition(".")[0] if has_image_suffix(name) else name


@lru_cache(4096)
def is_container_directory(name: str) -> bool:
    """Return whether a directory's name, such as `images` or `val2017`, is not part of its images' identity."""
    words = split_name(name)
    if any(map(parse_split_label, words)):
        return all(parse_split_label(word) or _CONTAINER_NAME.fullmatch(word) for word in words)
    return bool(words) and all(map(_CONTAINER_NAME.fullmatch, words)) and not re.search(r"\d", name)


class NameIndex:
    """Finds the paths that a name can refer to. The caller decides what to do with several matches.

    A name matches a path if one ends with the other: `cats/1.png` matches `data/cats/1.png` and `1.png`, but never
    `dogs/1.png`. Unicode normalization is ignored. Case is ignored unless a match has the same case. If either has no
    extension, the stems are compared, and an integer matches the number of a stem such as `COCO_val2014_000000000042`.

    Args:
        paths: The paths to index.
    """

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = [split_path(path)[-16:] for path in paths]
        self._tables: dict[str, tuple[dict[PathParts, list[int]], dict[PathParts, list[int]]]] = {}

    def _get_tables(self, form: str) -> tuple[dict[PathParts, list[int]], dict[PathParts, list[int]]]:
        """Return the indices by whole path and by proper suffix, which are built on first use."""
        if form not in self._tables:
            by_path, by_suffix = self._tables[form] = {}, {}
            for index, parts in enumerate(self._paths):
                if key := _convert_to_form(parts, form):
                    by_path.setdefault(key, []).append(index)
                    for start in range(1, len(key)):
                        by_suffix.setdefault(key[start:], []).append(index)
        return self._tables[form]

    def find_paths(self, name: str) -> list[int]:
        """Find the paths that agree best with a name.

        Args:
            name: A path, a file name, a stem or an integer.

        Returns:
            The indices of the paths that equal `name`, or else that end with it, or else that are its longest suffix.
        """
        parts = split_path(name)[-16:]
        if has_image_suffix(parts[-1]):
            lookups = [("exact", "exact"), ("folded", "folded"), ("stem", "bare"), ("number", "integer")]
        else:
            lookups = [("stem", "stem"), *[("number", "number")] * normalize_id(parts[-1]).isdigit()]
        best_length, best = 0, []
        for name_form, path_form in lookups:
            if key := _convert_to_form(parts, name_form):
                by_path, by_suffix = self._get_tables(path_form)
                if indices := by_path.get(key) or by_suffix.get(key):
                    return indices
                for start in range(1, len(key) - best_length):
                    if indices := by_path.get(key[start:]):
                        best_length, best = len(key) - start, indices
                        break
        return best


def _convert_to_form(parts: PathParts, form: str) -> PathParts | None:
    """Return a path's key. The forms `bare` and `integer` are `stem` and `number` for paths without an extension."""
    if form == "exact":
        return parts
    if (form == "bare" and has_image_suffix(parts[-1])) or (form == "integer" and not parts[-1].isdigit()):
        return None
    *directories, name = map(str.casefold, parts)
    if form != "folded":
        name = remove_image_suffix(name)
    if form in ("number", "integer"):
        if len(name) > 255 or not (match := _NUMBERED_STEM.fullmatch(name.removesuffix(".0"))):
            return None
        name = match[1]
    return (*directories, name)
