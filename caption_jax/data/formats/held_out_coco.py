"""Reads the additional files of the held-out COCO benchmark (Hendricks et al., CVPR 2016)."""

import re
from collections.abc import Sequence
from pathlib import Path

from caption_jax.data.formats.caption_files import parse_caption_file
from caption_jax.data.formats.columns import ReadOptions
from caption_jax.data.identity import normalize_id
from caption_jax.data.records import Dataset, NoCaptionsError, Record

CAPTION_FILE_PATTERN = r"captions_(no_caption_rm_eightCluster_train|val_val|val_test)2014\.json"

_OBJECT_SET_PATTERN = re.compile(r"captions_split_set_(.+)_val_(val|test)_(novel|train)2014\.json", re.IGNORECASE)
_ALL_TRAINING_CAPTIONS = "captions_train2014.json"


def get_split(path: Path) -> str | None:
    """Return `test` for the benchmark's `captions_val_test2014.json`, whose name has two splits, or else `None`."""
    return "test" if path.name.lower() == "captions_val_test2014.json" else None


def _read_records(path: Path) -> list[Record]:
    try:
        return parse_caption_file(path, ReadOptions()).records
    except NoCaptionsError:
        return []


def add_benchmark_labels(dataset: Dataset, files: Sequence[Path]) -> None:
    """Add the benchmark's object labels and withheld training images to a data set, in place.

    Each object's lists of positive and negative images set `Record.object_labels`. Images of `captions_train2014.json`
    that have no caption in the benchmark's training file are added with `Record.is_withheld` set.

    Args:
        dataset: The data set that was parsed from `files`.
        files: Its caption files. Nothing is added unless all of them are the benchmark's.

    Raises:
        UserError: One of the benchmark's files cannot be parsed.
    """
    if not files or not all(re.fullmatch(CAPTION_FILE_PATTERN, file.name, re.IGNORECASE) for file in files):
        return
    directory = files[0].parent
    records_by_id = {normalize_id(record.id): record for record in dataset.records}
    for path in sorted(directory.iterdir()):
        if match := _OBJECT_SET_PATTERN.fullmatch(path.name):
            name, split, kind = (part.lower() for part in match.groups())
            listed_ids = {normalize_id(record.id) for record in _read_records(path) if record.captions}
            for image_id, record in records_by_id.items():
                if record.split == split:
                    # The `novel` file lists the positive images, and the `train` file lists the negative ones.
                    label = kind == "novel" if image_id in listed_ids else record.object_labels.get(name)
                    record.object_labels[name] = label
    if (directory / _ALL_TRAINING_CAPTIONS).is_file() and any(record.split == "train" for record in dataset.records):
        captioned_ids = {image_id for image_id, record in records_by_id.items() if record.captions}
        training_records = _read_records(directory / _ALL_TRAINING_CAPTIONS)
        withheld = {normalize_id(record.id): record for record in training_records}
        for image_id in withheld.keys() & captioned_ids:
            del withheld[image_id]
        for record in withheld.values():
            record.split, record.is_withheld = "train", True
        dataset.records = [record for record in dataset.records if normalize_id(record.id) not in withheld]
        dataset.records.extend(withheld.values())
