"""The stored features of a list of images or texts, and functions that batch them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from caption_jax.common.errors import UserError, format_names
from caption_jax.features.partition import PartitionedStore, find_owners
from caption_jax.features.store import FeatureStore
from caption_jax.runtime.hosts import SINGLE_HOST, HostGroup

Arrays = dict[str, np.ndarray]


def stack_features(items: Sequence[Arrays], region_count: int) -> Arrays:
    """Stack the arrays of images or texts into a zero-padded batch.

    Args:
        items: The arrays of each item. Arrays that any item lacks are omitted.
        region_count: The length to which the first axis of two-dimensional arrays is padded.

    Returns:
        The arrays, each `[item, ...]`, and `mask`, `[item, region]`, which is false at padding.
    """
    region_counts = np.array([len(item["regions"]) for item in items])
    batch = {"mask": np.arange(region_count) < region_counts[:, None]}
    for name in set(items[0]).intersection(*items):
        first_array = items[0][name]
        shape = (region_count, first_array.shape[1]) if first_array.ndim == 2 else first_array.shape
        batch[name] = np.zeros((len(items), *shape), first_array.dtype)
        for row, item in zip(batch[name], items, strict=True):
            row[: len(item[name])] = item[name]
    return batch


@dataclass
class MemoryStore:
    """The reading methods of `FeatureStore`, for arrays in memory.

    Attributes:
        items: The arrays of each key.
    """

    items: dict[str, Arrays]

    def get_array_names(self, key: str) -> set[str]:
        """List the arrays of a key."""
        return set(self.items[key])

    def get_shape(self, key: str, name: str) -> tuple[int, ...]:
        """Return the shape of an array."""
        return self.items[key][name].shape

    def read_arrays(self, key: str, names: Iterable[str]) -> Arrays:
        """Return those of the named arrays that a key has."""
        return {name: self.items[key][name] for name in names if name in self.items[key]}


@dataclass
class FeatureSet:
    """The stored features of a list of images or texts. The regions of a text are its tokens.

    Construction raises `UserError` if the items differ in feature width.

    Attributes:
        store: The store that contains the arrays.
        keys: The store key of each item.
        array_names: The arrays to include in a batch.
        region_counts: The number of regions of each item, `[item]`.
        max_region_count: The maximum of `region_counts`.
        width: The width of a region's feature vector.
        hosts: The hosts that divide the items. `read_batch` can read only this host's items.
        owners: The host of each item, `[item]`.
    """

    store: FeatureStore | MemoryStore | PartitionedStore
    keys: list[str]
    array_names: Sequence[str]

    are_constant = True
    """Whether `read_training_batch` returns the stored arrays, which can then be cached on the devices."""

    def __post_init__(self) -> None:
        self.hosts = self.store.hosts if isinstance(self.store, PartitionedStore) else SINGLE_HOST
        self.owners = find_owners(self.keys, self.hosts.count)
        shapes = [self.store.get_shape(key, "regions") for key in self.keys]
        self.region_counts = np.array([count for count, _ in shapes], int)
        self.max_region_count = int(self.region_counts.max(initial=0))
        self.width = max((width for _, width in shapes), default=0)
        if len(widths := {width for _, width in shapes}) > 1:
            raise UserError(f"The images' features differ in width ({format_names(widths)}). Use one kind of features.")

    def __len__(self) -> int:
        return len(self.keys)

    def gather_vectors(self, name: str, indices: Iterable[int] | None = None) -> np.ndarray:
        """Read one fixed-shape array of each item, without the other arrays. All hosts must call this method.

        Args:
            name: The array's name, such as `pooled`.
            indices: The items to read, or `None` for all.

        Returns:
            The stacked arrays, `[item, ...]`.
        """
        items = self._gather_items(range(len(self)) if indices is None else indices, [name])
        return np.stack([item[name] for item in items])

    def gather_batch(self, indices: Iterable[int]) -> Arrays:
        """Return the `read_batch` of any hosts' items. All hosts must call this method."""
        return stack_features(self._gather_items(indices, self.array_names), self.max_region_count)

    def _gather_items(self, indices: Iterable[int], names: Sequence[str]) -> list[Arrays]:
        selected = self.select_items(indices)
        return selected.gather_results([self.store.read_arrays(key, names) for key in selected.select_shard().keys])

    def has_array(self, name: str) -> bool:
        """Check whether every item has an array.

        Args:
            name: The array's name.

        Returns:
            True if the store contains that array for all of `keys`.
        """
        return all(name in self.store.get_array_names(key) for key in self.keys)

    def read_batch(self, indices: Sequence[int] | np.ndarray, region_count: int = 0) -> Arrays:
        """Read a padded batch.

        Args:
            indices: The items to read.
            region_count: The number of regions to pad to, or 0 for `max_region_count`.

        Returns:
            The arrays and their mask, as in `stack_features`.
        """
        items = [self.store.read_arrays(self.keys[index], self.array_names) for index in indices]
        return stack_features(items, region_count or self.max_region_count)

    def read_training_batch(self, indices: np.ndarray) -> Arrays:
        """Read the inputs of a training step. Fine-tuning overrides this method to return pixels.

        Args:
            indices: The items to read, `[item]`.

        Returns:
            The result of `read_batch`.
        """
        return self.read_batch(indices)

    def select_items(self, indices: Iterable[int]) -> "FeatureSet":
        """Return a feature set with the items at `indices`."""
        return replace(self, keys=[self.keys[index] for index in indices])

    def select_shard(self) -> "FeatureSet":
        """Return a feature set with this host's items, in order."""
        return self if self.hosts.count == 1 else self.select_items(np.flatnonzero(self.owners == self.hosts.index))

    def gather_results[Result](self, results: list[Result]) -> list[Result]:
        """Return one result per item, given those of `select_shard`. All hosts must call this method."""
        iterators = list(map(iter, self.hosts.gather_values(results)))
        return [next(iterators[owner]) for owner in self.owners]


def open_feature_set(store: FeatureStore, keys: list[str], array_names: Sequence[str], hosts: HostGroup) -> FeatureSet:
    """Create the feature set of keys that `populate_store` has stored. All hosts must call this function."""
    is_partitioned = hosts.count > 1
    return FeatureSet(
        PartitionedStore.gather_shapes(store, keys, array_names, hosts) if is_partitioned else store, keys, array_names
    )
