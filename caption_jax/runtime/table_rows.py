"""Rows of a table in device memory, which a compiled step gathers by index."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array

from caption_jax.runtime.exchanged_rows import ExchangedRows


class TableRows(struct.PyTreeNode):
    """A reference to rows of a sharded table. In a batch, it replaces the arrays of those rows.

    Attributes:
        arrays: The table, by name. Row `r` is at index `r // device_count` of device `r % device_count`.
        indices: `[image, ...]`, the rows to gather. An index of -1 gives zeros, and so an all-false mask.
        region_count: The number of leading regions to keep, or 0 for all.
    """

    arrays: dict[str, Any]
    indices: Any
    region_count: int = struct.field(pytree_node=False, default=0)


def gather_table_rows(batch: Any, axis_name: str) -> Any:
    """Replace each `TableRows` and `ExchangedRows` in one device's shard of a batch with its arrays.

    Args:
        batch: A pytree, inside `jax.shard_map`.
        axis_name: The mesh axis over which the tables and the indices are sharded.

    Returns:
        The batch, with a dictionary of `[image, ...]` arrays for each of those.
    """

    def gather_rows(rows: Any) -> Any:
        if isinstance(rows, ExchangedRows):
            return rows.exchange_arrays(axis_name)
        if not isinstance(rows, TableRows):
            return rows
        regions = slice(rows.region_count or None)
        return {
            name: _gather_sharded_rows(
                table[:, regions] if name == "mask" or table.ndim == 3 else table, rows.indices, axis_name
            )
            for name, table in rows.arrays.items()
        }

    return jax.tree.map(gather_rows, batch, is_leaf=lambda node: isinstance(node, TableRows | ExchangedRows))


def _gather_sharded_rows(table: Array, indices: Array, axis_name: str) -> Array:
    """Gather rows with a reduce-scatter, to which each device contributes its local rows and zeros for the others."""
    device_count = lax.axis_size(axis_name)
    if device_count > 1:
        indices = lax.all_gather(indices, axis_name, tiled=True)
        indices = jnp.where(indices % device_count == lax.axis_index(axis_name), indices // device_count, -1)
    rows = table.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    if device_count == 1:
        return rows
    addends = rows.astype(jnp.int32) if rows.dtype == bool else rows
    return lax.psum_scatter(addends, axis_name, tiled=True).astype(table.dtype)
