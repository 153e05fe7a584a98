"""The division of a feature store among hosts. Each key has one owner, which extracts, stores and reads it."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from caption_jax.features.store import FeatureStore
from caption_jax.runtime.hosts import HostGroup


def find_owners(keys: Sequence[str], host_count: int) -> Int[np.ndarray, " key"]:
    """Return the host of each key. It depends only on the key, so that runs and splits share the hosts' stores."""
    if host_count == 1:
        return np.zeros(len(keys), int)
    return np.array([zlib.crc32(key.encode()) % host_count for key in keys], int)


def select_own_keys(keys: Iterable[str], hosts: HostGroup) -> list[str]:
    """Return the distinct keys that this host owns, in order."""
    keys = list(dict.fromkeys(keys))
    return [key for key, owner in zip(keys, find_owners(keys, hosts.count), strict=True) if owner == hosts.index]


@dataclass
class PartitionedStore:
    """The reading methods of `FeatureStore`, with the shapes of all keys but the arrays of only this host's keys.

    Attributes:
        local_store: This host's store.
        hosts: The hosts that divide the keys.
        region_shapes: The shape of each key's `regions`.
        example: The arrays of one key, restricted to those that all keys have.
    """

    local_store: FeatureStore
    hosts: HostGroup
    region_shapes: dict[str, tuple[int, ...]]
    example: dict[str, np.ndarray]

    @classmethod
    def gather_shapes(
        cls, store: FeatureStore, keys: Sequence[str], array_names: Sequence[str], hosts: HostGroup
    ) -> "PartitionedStore":
        """Describe `keys`, which their owners must have stored. All hosts must call this method."""
        keys = list(dict.fromkeys(keys))
        own_keys, owners = select_own_keys(keys, hosts), find_owners(keys, hosts.count)
        names = sorted(set(array_names).intersection(*map(store.get_array_names, own_keys)))
        own_shapes = np.array([store.get_shape(key, "regions") for key in own_keys], np.int32).reshape(-1, 2)
        shapes = np.zeros((len(keys), 2), int)
        for host_index, (host_shapes, host_names) in enumerate(hosts.gather_values([own_shapes, names])):
            shapes[owners == host_index], names = host_shapes, [name for name in names if name in host_names]
        example = store.read_arrays(keys[0], names) if keys and owners[0] == hosts.index else None
        example = hosts.gather_values(example)[owners[0]] if keys else {}
        return cls(store, hosts, dict(zip(keys, map(tuple, shapes.tolist()), strict=True)), example)

    def get_array_names(self, key: str) -> set[str]:
        """List the arrays that all keys have."""
        return set(self.example)

    def get_shape(self, key: str, name: str) -> tuple[int, ...]:
        """Return the shape of the `regions` of any host's key."""
        assert name == "regions"
        return self.region_shapes[key]

    def read_arrays(self, key: str, names: Iterable[str]) -> dict[str, np.ndarray]:
        """Read arrays of one of this host's keys."""
        return self.local_store.read_arrays(key, [name for name in names if name in self.example])
