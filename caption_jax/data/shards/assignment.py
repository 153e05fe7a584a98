"""Divides shards among hosts."""

import heapq
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from caption_jax.data.records import Record
from caption_jax.data.shards.shard import Shard


class ShardPart(NamedTuple):
    """The samples of a shard that belong to one host.

    Attributes:
        shard_index: The shard's index in the data set.
        part_index: The index of this part. The host with part 0 also reads the shard's validation images.
        part_count: The number of hosts that share the shard.
    """

    shard_index: int
    part_index: int = 0
    part_count: int = 1


def find_part_index(record: Record, part_count: int) -> int:
    """Return the part of its shard to which a record belongs. It is independent of the record's derived split."""
    return zlib.crc32(str(record.id).encode(errors="replace")) // 10 % part_count if part_count > 1 else 0


def assign_shards(shards: Sequence[Shard], host_count: int) -> list[list[ShardPart]]:
    """Give each host about the same number of bytes of each split.

    A shard has one owner, unless the training shards are fewer than the hosts.

    Args:
        shards: All shards.
        host_count: The number of hosts.

    Returns:
        The parts of each host, in the order of `shards`.
    """
    assignment: list[list[ShardPart]] = [[] for _ in range(host_count)]
    for group in (("train", None), ("val",), ("test",)):
        indices = [index for index, shard in enumerate(shards) if shard.split in group]
        indices.sort(key=lambda index: -shards[index].size)
        part_counts = dict.fromkeys(indices, 1)
        while "train" in group and 0 < sum(part_counts.values()) < host_count:
            part_counts[max(indices, key=lambda index: shards[index].size / part_counts[index])] += 1
        loads = [(0, host) for host in range(host_count)]
        for index, part_count in part_counts.items():
            for part_index in range(part_count):
                byte_count, host = heapq.heappop(loads)
                assignment[host].append(ShardPart(index, part_index, part_count))
                heapq.heappush(loads, (byte_count + max(shards[index].size, 1), host))
    return [sorted(parts) for parts in assignment]
