"""A memory-mapped index from a feature store's keys to its shards, so that opening a store reads no shard."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from caption_jax.common.files import replace_atomically
from caption_jax.common.hashing import hash_names


class ShardIndex:
    """Maps keys to the shards that may contain them. It is only a hint: shards are immutable, and list their own keys.

    The file is one array of hashes: the number of shards, their names, the sorted keys, and the shard of each key.

    Args:
        path: The index file. If it is missing or malformed, the index is empty.
        shard_names: The shards that exist.

    Attributes:
        unindexed_shards: Those of `shard_names` that the index does not cover.
    """

    def __init__(self, path: Path, shard_names: Collection[str]) -> None:
        self._path = path
        self._names_by_hash = dict(zip(hash_names(shard_names).tolist(), shard_names, strict=True))
        indexed, self._keys, self._shards = np.zeros((3, 0), np.uint64)
        with suppress(OSError, ValueError, EOFError, IndexError):
            values = np.asarray(np.load(path, mmap_mode="r"))
            start = 1 + int(values[0])
            self._keys, self._shards = values[start:].reshape(2, -1)
            indexed = values[1:start] if len(self._keys) else indexed
        self._indexed_hashes = self._names_by_hash.keys() & set(indexed.tolist())
        self.unindexed_shards = [name for key, name in self._names_by_hash.items() if key not in self._indexed_hashes]

    def find_shards(self, keys: Iterable[str]) -> set[str]:
        """Return the existing shards that may contain any of `keys`."""
        hashes = hash_names(keys)
        ranges = zip(self._keys.searchsorted(hashes), self._keys.searchsorted(hashes, "right"), strict=True)
        shard_hashes = {shard for start, end in ranges for shard in self._shards[start:end].tolist()}
        return {self._names_by_hash[shard] for shard in shard_hashes & self._names_by_hash.keys()}

    def write_extended(self, keys_by_shard: Mapping[str, Collection[str]]) -> None:
        """Replace the file with one that also covers more shards. A read-only store keeps its index.

        Args:
            keys_by_shard: The keys of each new shard.
        """
        indexed, added = np.array(list(self._indexed_hashes), np.uint64), hash_names(keys_by_shard)
        is_kept = np.isin(self._shards, indexed)
        keys = np.concatenate([self._keys[is_kept], *map(hash_names, keys_by_shard.values())])
        shards = np.concatenate([self._shards[is_kept], added.repeat(list(map(len, keys_by_shard.values())))])
        order, count = keys.argsort(), np.array([len(indexed) + len(added)], np.uint64)
        with suppress(OSError), replace_atomically(self._path) as temporary_path, temporary_path.open("wb") as file:
            np.save(file, np.concatenate([count, indexed, added, keys[order], shards[order]]))
