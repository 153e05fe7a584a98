"""Recognizes the names of splits in labels, file names and directory names, by Hugging Face's conventions."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

_SPLIT_BY_KEYWORD = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_LABEL = re.compile(r"([a-z]+)[-_ ]?(?:\d{4}|set|split)?")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+")


def split_name(name: str) -> list[str]:
    """Split a name into lowercase words at punctuation, digits and changes of case.

    Args:
        name: A name such as `captions_val2017` or `Flickr_8k.devImages`.

    Returns:
        The words, without digits.
    """
    return [word.lower() for word in _WORD.findall(name)]


def normalize_label(label: str) -> str:
    """Return a label without case, surrounding spaces and periods, and differences in Unicode form."""
    return unicodedata.normalize("NFKC", label).lower().strip(" .")


@lru_cache(1024)
def parse_split_label(label: str) -> str | None:
    """Parse a label that must be exactly one split's keyword, apart from case and a year or the word `set`.

    Args:
        label: A value such as `restval`, `Test` or `val2014`.

    Returns:
        `train`, `val` or `test`, or `None` for any other label, such as `qual_dev`.
    """
    match = _LABEL.fullmatch(normalize_label(label))
    return _SPLIT_BY_KEYWORD.get(match[1]) if match else None


@lru_cache(4096)
def infer_split(name: str) -> str | None:
    """Infer a split from the whole words of a file or directory name.

    Args:
        name: A name such as `captions_val2017`.

    Returns:
        The split that its words name, or `None` if they name none or several, as in `train_test`.
    """
    splits = {_SPLIT_BY_KEYWORD[word] for word in split_name(name) if word in _SPLIT_BY_KEYWORD}
    return splits.pop() if len(splits) == 1 else None


def infer_directory_split(directories: Iterable[str]) -> str | None:
    """Infer a split from the directories of a relative path, as in `data/train/a.jpg`.

    Args:
        directories: The directory names, outermost first.

    Returns:
        The split of the outermost directory that names one, or `None`.
    """
    return next(filter(None, map(infer_split, directories)), None)
