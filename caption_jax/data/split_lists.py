"""Finds and applies the files that list the images of a split, such as `Flickr_8k.trainImages.txt` or `val.csv`."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from caption_jax.common.errors import UserError
from caption_jax.data.detection import is_image_companion, is_other_annotation, list_image_stems
from caption_jax.data.formats.caption_files import TABLE_SUFFIXES, read_content, tabulate_content
from caption_jax.data.formats.columns import (
    ReadOptions,
    Table,
    convert_to_name,
    find_image_column,
    find_split_column,
    is_caption_column,
    is_image_column,
)
from caption_jax.data.formats.spreadsheets import is_workbook, read_worksheets
from caption_jax.data.formats.tables import remove_caption_number
from caption_jax.data.identity import NameIndex, normalize_id
from caption_jax.data.image_files import has_image_suffix
from caption_jax.data.records import UNLISTED, Dataset, NoCaptionsError, Record, add_problem
from caption_jax.data.split_names import infer_split, parse_split_label, split_name

_LIST_DIRECTORIES = ("splits", "split", "imagesets", "lists", "annotations")


def _find_list_files(directories: Iterable[Path]) -> list[Path]:
    parents = list(dict.fromkeys(directories))
    parents += [path for parent in parents for path in parent.iterdir() if path.name.lower() in _LIST_DIRECTORIES]
    paths = []
    for parent in filter(Path.is_dir, dict.fromkeys(parents)):
        entries = sorted(path for path in parent.iterdir() if not path.name.startswith((".", "~$")))
        image_stems = list_image_stems(path.name for path in entries if has_image_suffix(path.name))
        paths += [
            path
            for path in entries
            if path.name.lower().endswith((*TABLE_SUFFIXES, ".txt", ".lst"))
            and not is_image_companion(path.name, image_stems)
            and (infer_split(path.stem) or {"split", "splits"} & set(split_name(path.stem)))
            and not is_other_annotation(path)
            and path.is_file()
        ]
    return paths


def _is_name_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str | int) for name in value)


def _read_tables(path: Path, options: ReadOptions) -> list[Table]:
    if not path.stat().st_size:
        return []
    if is_workbook(path):
        return read_worksheets(path, options)
    content = read_content(path)
    if isinstance(content, str):
        cells = [line.strip(' \t,;|"') for line in content.split("\n")]
        names = [cell for cell in cells if cell and not is_image_column(cell, options)]
        # A list of one column has no separator, and its names can contain spaces.
        if not any(mark in name for name in names[-100:] for mark in "\t,;|") and (
            all(map(has_image_suffix, names[-3:])) or " " not in "".join(names[-3:])
        ):
            return [Table(str(path), ["image"], [(name,) for name in names])]
    elif _is_name_list(content):
        return [Table(str(path), ["image"], [(name,) for name in content])]
    elif isinstance(content, dict) and any(map(parse_split_label, content)):
        lists = {key: names for key, names in content.items() if _is_name_list(names)}
        rows: list[Any] = [(name, key) for key, names in lists.items() for name in names]
        if rows:
            return [Table(str(path), ["image", "split"], rows)]
    return tabulate_content(content, path, options)


def _iterate_entries(path: Path, options: ReadOptions) -> Iterator[tuple[str, str]]:
    """Yield the image name and the split of each row of a list."""
    # `test_predictions.json` has captions, and is no list. The tables `test.csv` and `test_captions.csv` are lists.
    has_plain_name = all(
        parse_split_label(word) or word in ("caption", "captions", "annotations", "data", "set", "split", "metadata")
        for word in split_name(path.stem)
    )
    try:
        for table in _read_tables(path, options):
            if has_plain_name or not any(is_caption_column(name, options) for name in table.names):
                image_column, split_column = find_image_column(table, options), find_split_column(table, options)
                for row in table.rows:
                    label = table.split_label if split_column is None else convert_to_name(row[split_column])
                    split = (parse_split_label(label) or UNLISTED) if label else infer_split(path.stem)
                    if split and (name := remove_caption_number(convert_to_name(row[image_column]))):
                        yield name, split
    except UserError as error:
        # A malformed `val.csv` is an error, whereas `train_log.json` is just another file.
        if not isinstance(error, NoCaptionsError) and (has_plain_name or path.stem.lower().endswith("images")):
            raise


def apply_split_lists(dataset: Dataset, caption_paths: Collection[Path], options: ReadOptions) -> None:
    """Assign the listed splits to the records that have none, in place.

    A list that names none of those records is ignored. If there is a list for `train`, an unlisted image belongs to no
    split. Otherwise it is a training image.

    Args:
        dataset: The data set. Unlisted images, and listed images without captions, are reported in its `problems`.
        caption_paths: Its caption files. Lists are searched beside them, in the root and in a `splits` directory.
        options: The user's choices.

    Raises:
        UserError: A list is malformed, names an image ambiguously, or contradicts another list.
    """
    records = [record for record in dataset.records if record.split is None]
    if not records:
        return
    list_paths = _find_list_files([dataset.root, *(path.parent for path in caption_paths)])
    if not (list_paths := [path for path in list_paths if path not in caption_paths]):
        return
    options = dataclasses.replace(options, optional_columns=tuple(options.columns))
    index = NameIndex(record.relative_path for record in records)
    index_by_id = {
        normalize_id(record.id): position for position, record in enumerate(records) if record.id != record.image
    }
    listed_splits, unknown_names, ignored_lists = set(), [], []
    for path in list_paths:
        entries = dict.fromkeys(_iterate_entries(path, options))
        matches = [
            [index_by_id[key]] if (key := normalize_id(name)) in index_by_id else index.find_paths(name)
            for name, _ in entries
        ]
        if not any(matches):
            ignored_lists.append(path)
            continue
        for (name, split), positions in zip(entries, matches, strict=True):
            listed_splits.add(split)
            if not positions:
                unknown_names.append(name)
            else:
                _assign_split([records[position] for position in positions[:10]], name, split, path)
    ignored_names = (path.name for path in ignored_lists if parse_split_label(re.sub("(?i)_?images$", "", path.stem)))
    add_problem(dataset.problems, "Split lists ignored because they name none of the images", ignored_names)
    if listed_splits:
        unlisted = [record for record in records if record.split is None]
        for record in unlisted:
            record.split = UNLISTED if "train" in listed_splits else "train"
        skipped_names = (record.image for record in records if record.split == UNLISTED)
        add_problem(dataset.problems, "Images that are in a split list but have no captions", unknown_names)
        add_problem(dataset.problems, "Images skipped because they are in no split list", skipped_names)


def _assign_split(matches: list[Record], name: str, split: str, path: Path) -> None:
    if len(matches) > 1:
        raise UserError(
            f"{name} in {path} matches both {matches[0].image} and {matches[1].image}. List whole relative paths."
        )
    if matches[0].split not in (None, split):
        raise UserError(f"{name} is in two split lists, {path.name} and another. Remove it from one of them.")
    matches[0].split = split
