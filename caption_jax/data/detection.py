"""Finds the caption files of a directory, and combines their records."""

import itertools
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from caption_jax.common.errors import UserError, format_names
from caption_jax.common.files import MAX_TEXT_BYTES
from caption_jax.data.formats import held_out_coco, scan
from caption_jax.data.formats.caption_files import JSON_SUFFIXES, TABLE_SUFFIXES, parse_caption_file
from caption_jax.data.formats.columns import ReadOptions
from caption_jax.data.formats.sidecars import find_sidecars, read_sidecars
from caption_jax.data.identity import is_absolute_path, split_path
from caption_jax.data.image_files import SEARCH_DEPTH, has_image_suffix, list_relative_paths
from caption_jax.data.records import Dataset, NoCaptionsError, add_problem
from caption_jax.data.split_names import infer_directory_split, infer_split, parse_split_label, split_name

# A benchmark's own files take precedence, in this order, so Karpathy's splits replace COCO's official ones.
_BENCHMARK_FILES = (held_out_coco.CAPTION_FILE_PATTERN, r"dataset_.*\.json", r".*(?<!\.lemma)\.token(\.txt)?")
_ANNOTATION_NAME = re.compile(r"caption|annotation|description|reference|metadata|label|^results$", re.IGNORECASE)
_PREDICTION_WORD = re.compile(r"pred(ict(ion|ed))?s?|outputs?|generated|generations?|hyp(othes[ie])?s?|submission")
_DETECTION_ANNOTATIONS = re.compile(r"(instances|person_keypoints|stuff|panoptic|image_info)_.*\.json")
_MAX_UNNAMED_FILE_COUNT = 100


class CaptionFile(NamedTuple):
    """A parsed caption file.

    Attributes:
        path: The file.
        directory: Its directory, relative to the data set's root. It is empty for the root itself.
        dataset: Its records.
    """

    path: Path
    directory: str
    dataset: Dataset

    @property
    def split(self) -> str | None:
        """The split that the file's name or its directories give."""
        return (
            held_out_coco.get_split(self.path)
            or scan.get_split(self.path)
            or infer_split(self.path.stem)
            or infer_directory_split(self.directory.split("/"))
        )


def read_caption_files(
    path: Path, options: ReadOptions, excluded_paths: Collection[Path] = ()
) -> tuple[Dataset, list[Path]]:
    """Find and parse the captions of a data set.

    Args:
        path: A caption file, or a directory that contains caption files or images with text files.
        options: The user's choices.
        excluded_paths: Files that are known not to be the annotations.

    Returns:
        The data set, and its caption files, of which sidecar files are omitted. A record's `split` is that of its
        file's name or directory.

    Raises:
        UserError: There is no caption file, a file is malformed, or several could be the annotations.
    """
    if not path.is_dir():
        file = CaptionFile(path, "", parse_caption_file(path, options))
        root = path.parent.parent if path.parent.name.lower() == "annotations" else path.parent
        return _combine_files([file], root, ()), [path]
    return _DirectoryScan(path, options, excluded_paths).read_dataset()


def _is_metadata(path: Path) -> bool:
    return path.stem.lower() == "metadata"


def _is_predictions(file: CaptionFile) -> bool:
    """Return whether a file has one caption per image, and the name or the schema of a system's output."""
    if file.dataset.format in ("coco", "karpathy") or any(len(record.captions) > 1 for record in file.dataset.records):
        return False
    words = split_name(f"{file.directory}/{file.path.stem}")
    is_json = file.path.suffix.lower() in JSON_SUFFIXES
    if any(map(_PREDICTION_WORD.fullmatch, words)) or (is_json and {"result", "results"} & set(words)):
        return True
    has_annotation_name = _ANNOTATION_NAME.search(file.path.stem) or parse_split_label(file.path.stem)
    return file.dataset.format == "coco_results" and file.path.suffix.lower() == ".json" and not has_annotation_name


class _DirectoryScan:
    """Tries a directory's files in groups, from the most to the least explicitly named."""

    def __init__(self, root: Path, options: ReadOptions, excluded_paths: Collection[Path]) -> None:
        self._root, self._options, self._excluded_paths = root, options, excluded_paths
        self._paths = list_relative_paths(root, SEARCH_DEPTH)
        self._skipped: dict[Path, str] = {}
        images = list(filter(has_image_suffix, self._paths))
        self._image_directories = {
            "" if parent.name == "" else str(parent)
            for directory in {image.rpartition("/")[0] for image in images}
            for parent in (PurePosixPath(directory), *PurePosixPath(directory).parents)
        }
        image_stems = list_image_stems(images)
        self._candidates = [
            root / name
            for name in self._paths
            if not has_image_suffix(name)
            and not name.endswith((".npz", ".npy"))
            and not is_image_companion(name, image_stems)
            and _is_near_root(name)
        ]

    def _select_candidates(self, predicate: Callable[[Path], object]) -> list[Path]:
        return [path for path in self._candidates if path not in self._skipped and predicate(path)]

    def _iterate_groups(self) -> Iterator[tuple[list[Path], bool]]:
        """Yield groups of files, each with whether a malformed file among them is an error."""
        yield scan.find_caption_files(self._root), True
        for pattern in _BENCHMARK_FILES:
            yield self._select_candidates(lambda path: re.fullmatch(pattern, path.name, re.IGNORECASE)), True  # noqa: B023
        yield self._select_candidates(_has_annotation_name), True
        yield self._select_candidates(lambda path: path.suffix.lower() in TABLE_SUFFIXES), False

    def read_dataset(self) -> tuple[Dataset, list[Path]]:
        files = next(filter(None, itertools.starmap(self._parse_files, self._iterate_groups())), [])
        if not files and (sidecars := find_sidecars(self._paths, self._options)):
            return read_sidecars(self._root, sidecars, self._options), []
        files = files or self._parse_files(self._select_candidates(bool), is_named=False)
        if not files:
            reasons = "".join(f"\n  {reason}" for reason in list(self._skipped.values())[:10])
            raise UserError(
                f"{self._root} has no caption file, such as captions.csv, metadata.jsonl, Flickr8k.token.txt or "
                f"captions_train2017.json, and its images have no sidecar files. Pass the path of the file.{reasons}"
            )
        files = self._select_files(files)
        dataset = _combine_files(files, self._root, self._image_directories)
        if any(file.split for file in files):
            skipped = (path.relative_to(self._root) for path in self._skipped if _has_annotation_name(path))
            add_problem(dataset.problems, "Files skipped because they contain no reference captions", skipped)
        return dataset, [file.path for file in files]

    def _parse_files(self, paths: list[Path], is_named: bool) -> list[CaptionFile]:
        files = []
        for path in paths if is_named else paths[:_MAX_UNNAMED_FILE_COUNT]:
            if is_other_annotation(path):
                continue
            directory = "/".join(path.parent.relative_to(self._root).parts)
            try:
                if any(map(path.samefile, self._excluded_paths)):
                    raise NoCaptionsError(f"{path} contains the predictions.")
                file = CaptionFile(path, directory, parse_caption_file(path, self._options))
                if _is_predictions(file):
                    raise NoCaptionsError(f"{path} looks like predictions. If it is the annotations, pass its path.")
                files.append(file)
            except (UserError, OSError) as error:
                # Skipping a malformed caption file would silently drop a split, or select another file.
                if is_named and not isinstance(error, NoCaptionsError) and not _is_empty_list(path):
                    raise
                self._skipped[path] = str(error)
        return files

    def _select_files(self, files: list[CaptionFile]) -> list[CaptionFile]:
        """Return the files that together are the data set: one file, or one per split or image directory."""
        directories = [file.directory for file in files]
        splits = [file.split for file in files]
        if len(set(directories)) == len(files) and (
            all(_is_metadata(file.path) for file in files) or self._have_separate_images(directories)
        ):
            return files
        # Hugging Face names the shards of a split like `train-00000-of-00002`.
        shards = [(file.split, *re.findall(r"\d+-of-\d+", file.path.stem)) for file in files]
        if all(splits) and len(set(shards)) == len(files):
            return files
        # The other files may be copies of one whole table, or its splits, which are then read as split lists.
        whole = next((file for file in files if not file.split), files[0])
        captions = {record.image: record.captions for record in whole.dataset.records}
        if all(
            all(captions.get(record.image) == record.captions for record in file.dataset.records)
            and (len(file.dataset.records) == len(captions) or (file.split and not whole.split))
            for file in files
        ):
            return [whole]
        names = format_names(file.path.relative_to(self._root) for file in files)
        raise UserError(f"{self._root} has several caption files: {names}. Pass the path of one.")

    def _have_separate_images(self, directories: Sequence[str]) -> bool:
        parents = {str(parent) for directory in directories for parent in PurePosixPath(directory).parents}
        return all(name and name in self._image_directories and name not in parents for name in directories)


def _is_near_root(name: str) -> bool:
    *directories, file_name = name.split("/")
    return len(directories) < 2 or file_name.lower().startswith("metadata.") or bool(infer_directory_split(directories))


def _has_annotation_name(path: Path) -> bool:
    is_supported = path.suffix.lower() in (*TABLE_SUFFIXES, ".txt") and ".lemma." not in path.name.lower()
    is_named = _ANNOTATION_NAME.search(path.stem) or infer_split(path.stem)
    # Beside a detector's data, `labels.txt` lists class names.
    return is_supported and bool(is_named) and not re.fullmatch(r".*label.*\.txt", path.name, re.IGNORECASE)


def _is_empty_list(path: Path) -> bool:
    return path.is_file() and not path.stat().st_size and not _ANNOTATION_NAME.search(path.stem)


def list_image_stems(images: Iterable[str]) -> set[str]:
    """Return the lowercase file names of images, with and without their extensions."""
    names = [image.rpartition("/")[2].lower() for image in images]
    return {*names, *(name.rpartition(".")[0] for name in names)}


def is_image_companion(path: str, image_stems: Collection[str]) -> bool:
    """Return whether a file is named after one image, like a sidecar or a detector's label file."""
    stem, _, suffix = path.rpartition("/")[2].lower().rpartition(".")
    # `train.json` is a caption file even if a picture is named `train.jpg`.
    is_table = suffix != "txt" and (parse_split_label(stem) or _ANNOTATION_NAME.fullmatch(stem.removesuffix("s")))
    return stem in image_stems and not is_table


def is_other_annotation(path: Path) -> bool:
    """Return whether a file has COCO's other annotations or region features, which are too large to try to parse."""
    if ".tsv" not in path.name.lower() or not path.is_file():
        return bool(_DETECTION_ANNOTATIONS.fullmatch(path.name))
    with path.open("rb") as file:
        is_bottom_up = re.match(rb"[^\t]*(\t\d+){3}\t[\w+/=]{20}", file.read(512).lstrip())
    return bool(is_bottom_up) or (path.stat().st_size > MAX_TEXT_BYTES and not _ANNOTATION_NAME.search(path.stem))


def _combine_files(files: Sequence[CaptionFile], root: Path, image_directories: Collection[str]) -> Dataset:
    """Merge the records, and make their paths relative to `root`."""
    dataset = Dataset(files[0].dataset.format.replace("coco_results", "json_rows"), [], root)
    has_several_directories = len({file.directory for file in files}) > 1
    for file in files:
        directory = file.path.parent.relative_to(root).as_posix().removeprefix(".") if file.path.parent != root else ""
        is_prefixed = bool(directory) and (has_several_directories or _is_metadata(file.path))
        file_split, has_images = file.split, directory in image_directories
        for record in file.dataset.records:
            record.split = record.split or file_split
            if directory and not is_absolute_path(record.image) and (has_images or is_prefixed or ".." in record.image):
                record.directory = os.path.normpath(f"{directory}/{record.directory}").replace(os.sep, "/")
                if is_prefixed and record.id == record.image:
                    record.id = "/".join(split_path(record.relative_path))
        dataset.records += file.dataset.records
        dataset.problems += file.dataset.problems
    held_out_coco.add_benchmark_labels(dataset, [file.path for file in files])
    return dataset
