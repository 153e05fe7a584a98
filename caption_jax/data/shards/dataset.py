"""Reads the records of shards into memory. Their images stay in the shards."""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from caption_jax.common import console
from caption_jax.common.errors import UserError, format_names
from caption_jax.common.files import hash_bytes, is_url
from caption_jax.common.prefetch import READER_THREAD_COUNT
from caption_jax.data import splits
from caption_jax.data.embedded import EmbeddedImage
from caption_jax.data.images import BadImageError, capture_image_error, compute_content_key, load_image
from caption_jax.data.records import UNLISTED, Dataset, Record, add_problem
from caption_jax.data.shards.listing import ShardSet, find_shards
from caption_jax.data.shards.shard import Sample, Shard

_SAMPLES_PER_CHUNK = 128


def has_split_labels(shards: Iterable[Shard]) -> bool:
    """Return whether samples state their own splits, judging by the first one of each split's shards."""
    first_shards = {shard.split: shard for shard in reversed(list(shards))}
    records = (
        next((s.record for s in shard.iterate_samples() if not s.error), None) for shard in first_shards.values()
    )
    return any(record and record.split_label for record in records)


def can_contain_split(shard: Shard, split: str, has_val_split: bool) -> bool:
    """Return whether a shard whose samples have no labels can contribute to `split`."""
    return shard.split in (split, None) or (shard.split == "train" and split == "val" and not has_val_split)


def attach_key(sample: Sample, key: str) -> Record:
    """Return a usable sample's record, with `key` as the key of its image."""
    assert sample.record.embedded_image
    sample.record.embedded_image = dataclasses.replace(sample.record.embedded_image, key=key)
    return sample.record


def merge_records(records: Iterable[Record]) -> list[Record]:
    """Merge the captions of a split's samples of one image, and give different images different ids.

    Args:
        records: Results of `attach_key`.

    Returns:
        One record per image, in the order of first occurrence.
    """
    merged: dict[object, Record] = {}
    for record in records:
        key = record.split, record.id, record.embedded_image and record.embedded_image.key
        if (first := merged.setdefault(key, record)) is not record:
            first.captions = first.captions + record.captions
    id_counts, copy_counts = Counter((record.split, record.id) for record in merged.values()), Counter[str]()
    for record in merged.values():
        if id_counts[record.split, record.id] > 1 and (image := record.embedded_image):
            record.directory = image.shard.name
            copy_counts[record.relative_path] += 1
            record.id = _number_copy(record.relative_path, copy_counts[record.relative_path])
    return list(merged.values())


def _number_copy(name: str, copy_number: int) -> str:
    return f"{name}#{copy_number}" if copy_number > 1 else name


def read_shard_dataset(shard_set: ShardSet, split: str | None, max_samples: int) -> tuple[Dataset, bool | None]:
    """Read the records of a sharded data set, with the splits that it states.

    Args:
        shard_set: The shards.
        split: If given, the records and shards of other splits may be omitted.
        max_samples: If not 0, reading may stop after this many samples of `split`.

    Returns:
        The data set, and whether it states a val split, or `None` if its records show that.

    Raises:
        UserError: A shard cannot be read, or there is no usable sample.
    """
    shards, has_val_split = shard_set.shards, None
    if split and not has_split_labels(shards):
        has_val_split = any(shard.split == "val" for shard in shards)
        shards = [shard for shard in shards if can_contain_split(shard, split, has_val_split)]
        if not shards:
            stated_splits = dict.fromkeys(shard.split for shard in shard_set.shards)
            raise UserError(f"The data has no {split} split. It has: {format_names(stated_splits)}.")
    records: list[Record] = []
    failures, unknown_labels = defaultdict(list), Counter[str]()
    samples = (
        (shard, sample)
        for shard, sample in _iterate_with_progress(shards)
        if sample.error or has_val_split is None or splits.get_derived_split(sample.record, has_val_split) == split
    )
    with ThreadPoolExecutor(READER_THREAD_COUNT) as pool:
        limit = max_samples if max_samples and has_val_split is not None else None
        for chunk in itertools.batched(itertools.islice(samples, limit), _SAMPLES_PER_CHUNK):
            for (shard, sample), key in zip(chunk, pool.map(_verify_sample, chunk), strict=True):
                if isinstance(key, BadImageError):
                    failures[str(key)].append(shard.format_label(sample))
                    continue
                records.append(attach_key(sample, key))
                if sample.record.split == UNLISTED:
                    unknown_labels[sample.record.split_label or shard.name] += 1
    root = Path.cwd() if is_url(shards[0].path) else Path(shards[0].path).parent
    dataset = Dataset(shard_set.format, merge_records(records), root)
    for error, names in failures.items():
        add_problem(dataset.problems, f"Samples that cannot be used: {error.rstrip('.')}", names)
    splits.report_unknown_labels(dataset, unknown_labels)
    if not records:
        raise UserError("\n  ".join([f"The shards have no {split or 'usable'} sample.", *dataset.problems[:10]]))
    return dataset, has_val_split


def _verify_sample(item: tuple[Shard, Sample]) -> str | BadImageError:
    """Return the key of a usable image. A user cannot easily remove a bad one from a shard, so it must be skipped."""
    if (sample := item[1]).error:
        return BadImageError(sample.error)
    # At the smallest scale, a JPEG decoder still reads all of the file.
    image = capture_image_error(partial(load_image, min_size=1), sample.content)
    return image if isinstance(image, BadImageError) else compute_content_key(sample.content)


def _iterate_with_progress(shards: Sequence[Shard]) -> Iterator[tuple[Shard, Sample]]:
    with console.show_progress("Reading shards", len(shards)) as advance:
        for shard in shards:
            yield from ((shard, sample) for sample in shard.iterate_samples())
            advance()


def find_image_shards(source: object) -> list[Shard]:
    """Return the shards that an argument of `caption` names. The list is empty for an image or a directory of them."""
    shard_set = find_shards(source, None) if isinstance(source, str | Path) else None
    return shard_set.shards if shard_set else []


def list_shard_images(shard: Shard) -> list[EmbeddedImage]:
    """List the images of a shard, and warn about its samples that have none."""
    images: dict[tuple[str, str], EmbeddedImage] = {}
    name_counts, failures = Counter[str](), []
    for sample in shard.iterate_samples():
        if not (image := sample.record.embedded_image):
            failures.append(f"{sample.record.image} ({sample.error})")
        elif (key := (image.name, hash_bytes(sample.content))) not in images:
            name_counts[image.name] += 1
            images[key] = dataclasses.replace(image, name=_number_copy(image.name, name_counts[image.name]))
    if failures:
        console.log_warning(f"Skipping {len(failures)} samples of {shard.path}: {format_names(failures)}")
    return list(images.values())
