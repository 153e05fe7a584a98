"""Rebuilds the records of a run that version 0.1.0 wrote.

Such a run stores a digest of its images, splits and captions, but not the splits themselves. It can be resumed and
evaluated only with the rules that produced them, including those that have since been corrected.
"""

import dataclasses
import re
from collections import defaultdict
from pathlib import Path

from caption_jax.common.errors import UserError
from caption_jax.common.files import read_text
from caption_jax.data.formats import held_out_coco, scan
from caption_jax.data.formats.caption_files import parse_caption_file
from caption_jax.data.formats.columns import ReadOptions
from caption_jax.data.formats.delimited import parse_delimited_text
from caption_jax.data.formats.sidecars import find_sidecars, read_sidecars
from caption_jax.data.image_files import SEARCH_DEPTH, has_image_suffix, list_relative_paths
from caption_jax.data.records import UNLISTED, Dataset, Record
from caption_jax.data.split_names import parse_split_label
from caption_jax.data.splits import compute_hash_bucket, describe_derived_splits

_FILE_PATTERNS = (
    held_out_coco.CAPTION_FILE_PATTERN,
    r"dataset_.*\.json",
    r".*(?<!\.lemma)\.token(\.txt)?",
    r"(.*captions?.*|results|metadata)\.(json|txt|csv|tsv)",
    r"(.*captions?.*|metadata)\.jsonl",
    r".*\.(json|csv|tsv)",
    r".*\.jsonl",
)
_SPLIT_LIST = re.compile(r"([^.].*(?:train|dev|val|test))[._ -]?images\.txt", re.IGNORECASE)
_METADATA_NAMES = ("metadata.jsonl", "metadata.csv")


def infer_split(text: str) -> str | None:
    """Return the split of the last word that names one. `eval` named none."""
    words = [word for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", text) if not word.lower().startswith("eval")]
    return next(filter(None, map(parse_split_label, reversed(words))), None)


def _infer_directory_split(path: str) -> str | None:
    return next(filter(None, map(infer_split, path.split("/")[:-1])), None)


def _parse_file(path: Path, root: Path, options: ReadOptions) -> Dataset:
    dataset = parse_caption_file(path, options)
    listed_splits: dict[str, str | None] = {}
    if dataset.format not in ("coco", "karpathy", "scan"):
        for list_path in sorted(path.parent.iterdir()):
            if match := _SPLIT_LIST.fullmatch(list_path.name):
                rows = parse_delimited_text(read_text(list_path), list_path, ReadOptions(is_format_1=True)).rows
                listed_splits |= {row[0].lower(): infer_split(match[1].lower()) for row in rows}
    directory = "/".join(path.parent.relative_to(root).parts)
    for record in dataset.records:
        if record.split_label:
            record.split = infer_split(record.split_label) or UNLISTED
        if record.split is None and listed_splits:
            record.split = listed_splits.get(Path(record.image).name.lower()) or UNLISTED
        elif record.split is None and dataset.format != "karpathy":
            record.split = infer_split(path.stem)
        if path.name.lower() in _METADATA_NAMES:
            record.split = record.split or _infer_directory_split(f"{directory}/{record.image}")
            if directory:
                record.directory, record.id = directory, f"{directory}/{record.image}"
    return dataset


def _parse_directory(root: Path, options: ReadOptions) -> tuple[list[Dataset], list[Path]]:
    names = list_relative_paths(root, SEARCH_DEPTH)
    sidecars = find_sidecars(names, options)
    excluded = set(sidecars.values())
    candidates = [
        root / name
        for name in names
        if name.count("/") <= 1 + name.lower().endswith(_METADATA_NAMES)
        and not (has_image_suffix(name) or name in excluded or _SPLIT_LIST.fullmatch(name.rpartition("/")[2]))
    ]
    groups = [[path for path in candidates if re.fullmatch(text, path.name, re.IGNORECASE)] for text in _FILE_PATTERNS]
    for paths in [scan.find_caption_files(root), *groups]:
        # Several files with one name, other than metadata files, were identical copies.
        if len({path.name for path in paths}) == 1 and paths[0].name.lower() not in _METADATA_NAMES:
            paths = paths[:1]
        parts = []
        for path in paths:
            try:
                parts.append(_parse_file(path, root, options))
            except UserError:
                if not sidecars:
                    raise
        if parts:
            return parts, paths
    if not sidecars:
        raise UserError(f"{root} no longer has the caption file that the run was trained on.")
    dataset = read_sidecars(root, sidecars, options)
    for record in dataset.records:
        record.split = _infer_directory_split(record.image)
    return [dataset], []


def read_caption_files(path: Path, options: ReadOptions) -> tuple[Dataset, list[Path]]:
    """Implement `detection.read_caption_files`, and assign the stated splits."""
    if path.is_dir():
        root, (parts, paths) = path, _parse_directory(path, options)
    else:
        parts, paths = [_parse_file(path, path.parent, options)], [path]
        is_nested = path.parent.name.lower() == "annotations" and parts[0].format in ("coco", "karpathy")
        root = path.parent.parent if is_nested else path.parent
    records, problems = [r for part in parts for r in part.records], [p for part in parts for p in part.problems]
    dataset = dataclasses.replace(parts[0], records=records, root=root, problems=problems)
    held_out_coco.add_benchmark_labels(dataset, paths)
    return dataset, paths


def derive_splits(dataset: Dataset) -> None:
    """Implement `splits.derive_splits`, with a hash of the file name alone."""
    unassigned = [record for record in dataset.records if record.split is None]
    for record in unassigned:
        record.split = {0: "val", 1: "test"}.get(compute_hash_bucket(Path(record.image).name), "train")
        record.is_split_derived = True
    if unassigned:
        dataset.problems.append(describe_derived_splits(unassigned))
    elif all(record.split != "val" for record in dataset.records):
        for record in dataset.records:
            if record.split == "train" and compute_hash_bucket(Path(record.image).name) == 0:
                record.split = "val"


def pin_images(records: list[Record], directory: Path) -> None:
    """Point each record whose stated path does not exist at the file with its name, in any subdirectory."""
    paths_by_name = defaultdict(list)
    for path in map(Path, filter(has_image_suffix, list_relative_paths(directory, SEARCH_DEPTH))):
        paths_by_name[path.name.lower()].append(path)
        paths_by_name[path.stem.lower()].append(path)
    for record in records:
        stated_path = directory / record.directory / record.image.replace("\\", "/")
        if (paths := paths_by_name.get(stated_path.name.lower())) and not stated_path.is_file():
            paths = (
                [path for path in paths if path.parent.name.lower() == stated_path.parent.name.lower()]
                or [path for path in paths if infer_split(path.parent.name) == record.split]
                or paths
            )
            record.directory, record.image = "/".join(paths[0].parent.parts), paths[0].name
