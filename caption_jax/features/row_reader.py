"""Reads training features by row index, from a table in device memory if they fit and otherwise from the store."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Int

from caption_jax.common import console
from caption_jax.common.prefetch import READER_THREAD_COUNT, prefetch_map
from caption_jax.features.feature_set import Arrays, FeatureSet
from caption_jax.runtime.exchanged_rows import ExchangedRows, plan_exchange
from caption_jax.runtime.mesh import DeviceMesh
from caption_jax.runtime.table_rows import TableRows

_CHUNK_BYTES = 64 * 2**20


class RowReader:
    """Supplies the features of a training batch, in a form that `DeviceMesh.map_step` accepts.

    Args:
        features: The stored features.
        mesh: The devices that run the training step.
        memory_fraction: The maximum fraction of free device memory for the table. Only a single host uses a table.
        is_stored: Whether to read the stored arrays even if `features` supplies pixels for training.

    Attributes:
        features: The stored features.
        is_resident: Whether the features are uploaded once, on first use, so that a batch holds only indices.
    """

    def __init__(self, features: FeatureSet, mesh: DeviceMesh, memory_fraction: float, is_stored: bool = False) -> None:
        self.features, self._mesh = features, mesh
        self._is_stored = is_stored or features.are_constant
        self._example = features.gather_batch([0])
        self._row_bytes = sum(array.nbytes for array in self._example.values())
        fits_in_memory = len(features) * self._row_bytes <= memory_fraction * mesh.get_free_bytes()
        self.is_resident = fits_in_memory and mesh.hosts.count == 1 and features.are_constant

    def __call__(self, indices: Int[np.ndarray, "*batch"], region_count: int = 0) -> Arrays | TableRows | ExchangedRows:
        """Return the arrays of this host's part of a global batch, or a reference to them.

        Args:
            indices: The row indices of all hosts, in any shape. An index of -1 gives a row that is entirely masked.
            region_count: The number of regions to pad to, or 0 for the maximum over all rows.

        Returns:
            Arrays shaped like this host's part of `indices`, or an object that the step converts to them.
        """
        if self.is_resident:
            return TableRows(self._table, indices.astype(np.int32), region_count)
        hosts = self._mesh.hosts
        if self._is_stored and self.features.hosts.count > 1:
            plan = plan_exchange(indices, self.features.owners, hosts.count, self._mesh.device_count)
            supplied_rows, sent_slots, received_positions = map(hosts.select_shard, plan)
            return ExchangedRows(self._read_slots(supplied_rows, region_count), sent_slots, received_positions)
        indices = hosts.select_shard(indices)
        rows = np.where(indices < 0, self._shortest_row_index, indices).ravel()
        if self._is_stored:
            arrays = self.features.read_batch(rows, region_count)
        else:
            arrays = self.features.read_training_batch(rows)
        arrays["mask"] &= indices.reshape(-1, 1) >= 0
        return {name: array.reshape(*indices.shape, *array.shape[1:]) for name, array in arrays.items()}

    def _read_slots(self, rows: Int[np.ndarray, " slot"], region_count: int) -> Arrays:
        """Read this host's rows, with zeros for -1. A host can have no row of a small batch."""
        is_filled, regions = rows >= 0, slice(region_count or None)
        filled = self.features.read_batch(rows[is_filled], region_count) if is_filled.any() else {}
        slots = {}
        for name, example in self._example.items():
            shape = (example[:, regions] if name == "mask" or example.ndim == 3 else example).shape[1:]
            slots[name] = np.zeros((len(rows), *shape), example.dtype)
            slots[name][is_filled] = filled.get(name, 0)
        return slots

    @functools.cached_property
    def _shortest_row_index(self) -> int:
        return int(self.features.region_counts.argmin())

    @functools.cached_property
    def _table(self) -> dict[str, jax.Array]:
        """The table, uploaded in chunks so that the host never holds all of it."""
        device_count, row_count = self._mesh.device_count, len(self.features)
        shard_size = -(-row_count // device_count)
        chunk_size = min(shard_size, max(1, _CHUNK_BYTES // (device_count * self._row_bytes)))
        array_names = [name for name in self.features.array_names if self.features.has_array(name)]

        def read_chunk(offset: int) -> tuple[Any, Any]:
            rows = np.arange(device_count)[:, None] + device_count * (offset + np.arange(chunk_size))
            arrays = self.features.read_batch(np.minimum(rows.ravel(), row_count - 1))
            return self._mesh.shard_batch(
                ({name: arrays[name] for name in (*array_names, "mask")}, np.full(device_count, offset))
            )

        # The last chunk overlaps the one before it, so that only one shape is compiled.
        offsets = [min(offset, shard_size - chunk_size) for offset in range(0, shard_size, chunk_size)]
        allocate_table = self._mesh.map_shards(
            lambda chunk: jax.tree.map(lambda array: jnp.zeros((shard_size, *array.shape[1:]), array.dtype), chunk)
        )
        write_chunk = self._mesh.map_shards(_write_chunk, donate_argnums=0)
        table = None
        with console.show_progress("Uploading features", len(offsets)) as advance:
            for chunk, offset in prefetch_map(read_chunk, offsets, READER_THREAD_COUNT, 4):
                table = jax.block_until_ready(write_chunk(table or allocate_table(chunk), chunk, offset))
                advance()
        assert table is not None
        return table


def _write_chunk(table: Any, chunk: Any, offset: jax.Array) -> Any:
    return jax.tree.map(lambda array, rows: lax.dynamic_update_slice_in_dim(array, rows, offset[0], 0), table, chunk)
