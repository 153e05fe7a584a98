"""Rows that are stored on different hosts, which a compiled step delivers with one all-to-all collective."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Int


class ExchangedRows(struct.PyTreeNode):
    """In a batch, this replaces the arrays of rows that the devices of other hosts supply.

    A device exchanges rows only with the devices that have the same index on their hosts.

    Attributes:
        arrays: The rows that each device supplies, by name, `[slot, ...]`.
        sent_slots: `[host, position]`, the slots that each device sends to each host.
        received_positions: `[image, ...]`, each row's index in the device's received rows, or -1 for zeros.
    """

    arrays: dict[str, Any]
    sent_slots: Any
    received_positions: Any

    def exchange_arrays(self, axis_name: str) -> dict[str, Array]:
        """Return one device's rows, inside `jax.shard_map` over devices that are ordered by host."""
        groups = np.arange(lax.axis_size(axis_name)).reshape(len(self.sent_slots), -1).T.tolist()

        def exchange_array(array: Array) -> Array:
            sent = (array.astype(jnp.int8) if array.dtype == bool else array)[self.sent_slots]
            received = lax.all_to_all(sent, axis_name, 0, 0, axis_index_groups=groups, tiled=True)
            rows = received.reshape(-1, *array.shape[1:]).at[self.received_positions]
            return rows.get(mode="fill", fill_value=0, wrap_negative_indices=False).astype(array.dtype)

        return {name: exchange_array(array) for name, array in self.arrays.items()}


class ExchangePlan(NamedTuple):
    """The index arrays of a global batch. The first axis of each is ordered by device.

    Attributes:
        supplied_rows: The row in each slot, or -1 for an empty slot.
        sent_slots: As in `ExchangedRows`.
        received_positions: As in `ExchangedRows`.
    """

    supplied_rows: Int[np.ndarray, " device_slot"]
    sent_slots: Int[np.ndarray, "device_host position"]
    received_positions: Int[np.ndarray, "*batch"]


def _rank_within_groups(groups: np.ndarray) -> np.ndarray:
    order = np.argsort(groups, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return ranks


def _choose_capacity(mean_count: float, ranks: np.ndarray) -> int:
    """Return a size that almost every batch fits in, since each other size must be compiled."""
    capacity = math.ceil(mean_count + 5 * math.sqrt(mean_count)) + 2
    while capacity <= ranks.max(initial=0):
        capacity *= 2
    return capacity


def plan_exchange(
    indices: Int[np.ndarray, "*batch"], owners: Int[np.ndarray, " row"], host_count: int, device_count: int
) -> ExchangePlan:
    """Route the rows of a global batch from their hosts to the devices that use them.

    Args:
        indices: The rows of all devices, or -1 for padding. `device_count` must divide the first axis.
        owners: The host of each row.
        host_count: The number of hosts.
        device_count: The number of devices on all hosts.

    Returns:
        The plan, which is the same on all hosts.
    """
    rows_per_device, local_count = indices.size // device_count, device_count // host_count
    is_valid = indices.ravel() >= 0
    requests = np.arange(indices.size) // rows_per_device * len(owners) + indices.ravel()
    distinct_requests, request_indices = np.unique(requests[is_valid], return_inverse=True)
    targets, rows = np.divmod(distinct_requests, len(owners))
    sources = owners[rows] * local_count + targets % local_count
    routes = sources * host_count + targets // local_count
    slots, positions = _rank_within_groups(sources), _rank_within_groups(routes)
    slot_count = _choose_capacity(rows_per_device, slots)
    position_count = min(_choose_capacity(rows_per_device / host_count, positions), rows_per_device)

    supplied_rows = np.full(device_count * slot_count, -1)
    supplied_rows[sources * slot_count + slots] = rows
    sent_slots = np.zeros((device_count * host_count, position_count), np.int32)
    sent_slots[routes, positions] = slots
    received_positions = np.full(indices.size, -1, np.int32)
    received_positions[is_valid] = (owners[rows] * position_count + positions)[request_indices]
    return ExchangePlan(supplied_rows, sent_slots, received_positions.reshape(indices.shape))
