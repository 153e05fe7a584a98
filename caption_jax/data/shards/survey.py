"""Reads a bounded number of samples of each split before a streamed run. Each host reads only its own shards."""

import dataclasses
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from caption_jax.common.files import hash_bytes
from caption_jax.data import splits
from caption_jax.data.embedded import EmbeddedImage
from caption_jax.data.records import SPLITS, Record
from caption_jax.data.shards.assignment import ShardPart, assign_shards, find_part_index
from caption_jax.data.shards.dataset import attach_key, can_contain_split, has_split_labels
from caption_jax.data.shards.shard import Shard
from caption_jax.data.shards.skipping import SkipCounter
from caption_jax.runtime.hosts import HostGroup

_SAMPLES_PER_CHECK = 1000


@dataclass
class Survey:
    """What all hosts know about a sharded data set.

    Attributes:
        shards: All shards.
        assignment: The parts of each host.
        has_labels: Whether samples state their own splits, so that any shard can contain any split.
        has_val_split: Whether the data set states a val split.
        records: The first records of each split, in the order of `shards`. Their images' keys are digests.
        truncated_splits: The splits that may have more samples than `records` has.
        training_counts: The number of training samples of each host. It is estimated from the shards' sizes if
            `train` is truncated.
    """

    shards: Sequence[Shard]
    assignment: list[list[ShardPart]]
    has_labels: bool
    has_val_split: bool
    records: dict[str, list[Record]] = field(default_factory=dict)
    truncated_splits: set[str] = field(default_factory=set)
    training_counts: list[float] = field(default_factory=list)

    def can_contain(self, shard_index: int, split: str) -> bool:
        """Return whether a shard can contribute to `split`."""
        return self.has_labels or can_contain_split(self.shards[shard_index], split, self.has_val_split)

    def list_owned_shards(self, host_index: int) -> list[Shard]:
        """Return the shards from which a host reads the images of `records`."""
        return [self.shards[part.shard_index] for part in self.assignment[host_index] if not part.part_index]

    def count_batches(self, batch_size: int) -> int:
        """Return the number of batches that the host with the most training samples needs for one pass."""
        return max(1, math.ceil(max(self.training_counts) / batch_size))

    def count_host_bytes(self, host_count: int) -> int:
        """Return the most bytes that one of `host_count` hosts reads in a pass over its training shards."""
        return max(
            sum(self.shards[part.shard_index].size for part in parts if self.can_contain(part.shard_index, "train"))
            for parts in assign_shards(self.shards, host_count)
        )

    def list_reserved_digests(self) -> set[str]:
        """Return the digests of the known validation and test images, which must not be trained on."""
        images = (record.embedded_image for split in ("val", "test") for record in self.records[split])
        return {image.key for image in images if image}

    def remove_leaks(self) -> list[Record]:
        """Remove and return the training records that have a reserved digest."""
        reserved, leaks, kept = self.list_reserved_digests(), [], []
        owners: dict[Any, list[int]] = {}
        for part, host_index in sorted((part, host) for host, parts in enumerate(self.assignment) for part in parts):
            owners.setdefault(self.shards[part.shard_index], []).append(host_index)
        for record in self.records["train"]:
            if (image := record.embedded_image) and image.key in reserved:
                self.training_counts[owners[image.shard][find_part_index(record, len(owners[image.shard]))]] -= 1
                leaks.append(record)
            else:
                kept.append(record)
        self.records["train"] = kept
        return leaks


@dataclass
class _ShardScan:
    """The records that were kept, the training count of each part, and the fraction of the shard that was read."""

    records: dict[str, list[Record]]
    training_counts: list[int]
    read_fraction: float = 1.0


def survey_shards(
    shards: Sequence[Shard],
    limits: dict[str, int],
    is_excluded: Callable[[Record], bool],
    max_bad_fraction: float,
    hosts: HostGroup,
) -> Survey:
    """Collect the first records of each split, and estimate the amount of training data.

    The records do not depend on the number of hosts.

    Args:
        shards: All shards.
        limits: The maximum number of records of each split, or 0 for all.
        is_excluded: Whether a training record is ignored.
        max_bad_fraction: As for `SkipCounter`.
        hosts: The hosts that divide the shards. All of them must call this function.

    Returns:
        The survey.

    Raises:
        UserError: A shard cannot be read, or too many samples are unusable.
    """
    survey = Survey(shards, assign_shards(shards, hosts.count), False, any(shard.split == "val" for shard in shards))
    survey.has_labels = any(hosts.gather_values(has_split_labels(survey.list_owned_shards(hosts.index))))
    maxima = {split: limit or np.inf for split, limit in limits.items()}
    # Only a complete pass can show that no sample has the label val.
    for has_val_split in (True, False) if survey.has_labels else (survey.has_val_split,):
        survey.has_val_split = has_val_split
        scans = _scan_own_shards(survey, maxima, is_excluded, SkipCounter(max_bad_fraction), hosts.index)
        _merge_scans(survey, scans, maxima, hosts)
        if survey.records["val"]:
            break
    return survey


def _scan_own_shards(
    survey: Survey, maxima: dict[str, Any], is_excluded: Callable[[Record], bool], counter: SkipCounter, host_index: int
) -> dict[int, _ShardScan]:
    scans, counts = {}, dict.fromkeys(SPLITS, 0)
    failures: list[str] = []
    usable_count = 0
    for shard_index, part_index, part_count in survey.assignment[host_index]:
        shard = survey.shards[shard_index]
        # Test images only serve to detect leaks, so training shards are not searched for more of them.
        candidates = [split for split in ("train", "val") if survey.can_contain(shard_index, split)]
        candidates += ["test"] if shard.split == "test" else []
        if part_index or all(counts[split] >= maxima[split] for split in candidates):
            continue
        scan = scans[shard_index] = _ShardScan({split: [] for split in SPLITS}, [0] * part_count)
        position = 0
        for sample in shard.iterate_samples():
            if all(counts[split] >= maxima[split] for split in candidates):
                scan.read_fraction = position / shard.end_position
                break
            record, position = sample.record, sample.next_position
            if usable_count + len(failures) == _SAMPLES_PER_CHECK:
                counter.add_samples(usable_count, failures, warn=False)
                usable_count, failures = 0, []
            if sample.error:
                failures.append(f"{shard.format_label(sample)} ({sample.error})")
                continue
            usable_count += 1
            splits.derive_split(record, survey.has_val_split)
            if (split := record.split) not in counts or (split == "train" and is_excluded(record)):
                continue
            scan.training_counts[find_part_index(record, part_count)] += split == "train"
            if counts[split] < maxima[split]:
                scan.records[split].append(attach_key(sample, hash_bytes(sample.content)))
            counts[split] += 1
    counter.add_samples(usable_count, failures, warn=False)
    return scans


def _merge_scans(survey: Survey, scans: dict[int, _ShardScan], maxima: dict[str, Any], hosts: HostGroup) -> None:
    """Exchange the counts first, so that only the selected records are sent."""
    summaries: list[Any] = [
        [index, hosts.index, scan.read_fraction, scan.training_counts, [len(scan.records[split]) for split in SPLITS]]
        for index, scan in scans.items()
    ]
    summaries = sorted(hosts.concatenate_shards(summaries))
    read_fractions = {index: fraction for index, _, fraction, _, _ in summaries}
    for split_index, split in enumerate(SPLITS):
        records: list[Record] = []
        for index, host_index, *_, counts in summaries:
            if count := int(min(counts[split_index], maxima[split] - len(records))):
                own_records = scans[index].records[split][:count] if index in scans else []
                records += _broadcast_records(own_records, survey.shards[index], host_index, hosts)
        survey.records[split] = records
        candidates = (part.shard_index for parts in survey.assignment for part in parts)
        is_unread = (survey.can_contain(index, split) and read_fractions.get(index, 0) < 1 for index in candidates)
        kept_count = sum(counts[split_index] for *_, counts in summaries)
        if len(records) == maxima[split] and (any(is_unread) or kept_count > len(records)):
            survey.truncated_splits.add(split)

    scanned = {index: counts for index, _, _, counts, _ in summaries if survey.can_contain(index, "train")}
    byte_count = sum(read_fractions[index] * survey.shards[index].size for index in scanned)
    samples_per_byte = sum(map(sum, scanned.values())) / max(byte_count, 1)

    def count_samples(part: ShardPart) -> float:
        if part.shard_index in scanned and read_fractions[part.shard_index] == 1:
            return scanned[part.shard_index][part.part_index]
        return samples_per_byte * survey.shards[part.shard_index].size / part.part_count

    survey.training_counts = [
        sum(count_samples(part) for part in parts if survey.can_contain(part.shard_index, "train"))
        for parts in survey.assignment
    ]


def _broadcast_records(records: list[Record], shard: Shard, source_index: int, hosts: HostGroup) -> list[Record]:
    if hosts.count == 1:
        return records
    rows = [
        (dataclasses.asdict(dataclasses.replace(record, embedded_image=None)), image.location, image.key)
        for record in records
        if (image := record.embedded_image)
    ]
    return [
        Record(**fields | {"embedded_image": EmbeddedImage(shard, location, fields["image"], key)})
        for fields, location, key in json.loads(hosts.broadcast_bytes(json.dumps(rows).encode(), source_index))
    ]
