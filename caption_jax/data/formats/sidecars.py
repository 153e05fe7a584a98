"""Parses directories in which each image has a text file of captions beside it."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from caption_jax.common.errors import UserError, format_names
from caption_jax.common.files import read_text
from caption_jax.data.formats.columns import ReadOptions
from caption_jax.data.image_files import has_image_suffix
from caption_jax.data.records import Dataset, Record, add_problem

# In order of precedence: beside a `.caption` file, a `.txt` file contains tags.
_SUFFIXES = (".caption", ".txt")


def _fold_path(path: str) -> str:
    return unicodedata.normalize("NFC", path).lower()


def find_sidecars(paths: Sequence[str], options: ReadOptions) -> dict[str, str | None]:
    """Pair each image with its sidecar file, such as `a.jpg.txt`, `a.txt` or `a.caption`.

    Args:
        paths: The relative paths of all files of the data set.
        options: The user's choices.

    Returns:
        The sidecar, or `None`, of each image. The mapping is empty if no image has a sidecar.
    """
    suffixes = _SUFFIXES[options.is_format_1 :]
    text_files = {_fold_path(path): path for path in paths if path.lower().endswith(suffixes)}
    sidecars = {}
    for path in filter(has_image_suffix, paths if text_files else ()):
        folded = _fold_path(path)
        names = (stem + suffix for suffix in suffixes for stem in (folded, folded.rpartition(".")[0]))
        sidecars[path] = next(filter(None, map(text_files.get, names)), None)
    return sidecars if any(sidecars.values()) else {}


def read_sidecars(directory: Path, sidecars: dict[str, str | None], options: ReadOptions) -> Dataset:
    """Parse sidecar files, in which each non-empty line is a caption.

    Args:
        directory: The data set's root directory.
        sidecars: The result of `find_sidecars`.
        options: The user's choices.

    Returns:
        A data set with one record per image that has a sidecar.

    Raises:
        UserError: A sidecar cannot be read as text or belongs to several images, or none contains a word.
    """
    shared = [sidecar for sidecar, count in Counter(filter(None, sidecars.values())).items() if count > 1]
    if shared and not options.is_format_1:
        raise UserError(
            f"These caption files in {directory} match several images: {format_names(shared)}. "
            "Name each after its whole image name, as in a.jpg.txt."
        )
    dataset = Dataset("sidecar", [], directory)
    for name, sidecar in sidecars.items():
        if sidecar:
            lines = read_text(directory / sidecar, allow_empty=True).split("\n")
            dataset.records.append(Record(name, name, list(filter(str.strip, lines))))
    captions = [caption for record in dataset.records for caption in record.captions]
    if not captions:
        raise UserError(f"All sidecar files in {directory} are empty. Write one caption per line.")
    if not options.is_format_1 and all(" " in text.strip() and not any(map(str.isalpha, text)) for text in captions):
        raise UserError(f"The sidecar files in {directory} contain only numbers, such as box labels, and no captions.")
    unpaired_names = (name for name, sidecar in sidecars.items() if not sidecar)
    add_problem(dataset.problems, "Images skipped because they have no sidecar file", unpaired_names)
    return dataset
