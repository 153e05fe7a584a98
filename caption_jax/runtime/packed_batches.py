"""Uploads the indices of many training steps in one transfer, because a transfer takes as long as a step's dispatch."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from flax import struct
from jaxtyping import Array, Int32

_SLOT_COUNT = 64


class PackedBatch(struct.PyTreeNode):
    """A batch whose host arrays are one slot of a device array that other batches share.

    Attributes:
        device_arrays: The batch's leaves that were already on the devices, with `None` for the others.
        integers: `[row, slot, value]`, the other leaves, concatenated for each row.
        slot: `[device]`, this batch's slot.
        structure: The structure of the batch.
        row_shapes: The shape of one row of each leaf in `integers`.
    """

    device_arrays: list[Any]
    integers: Int32[Array, "row slot value"]
    slot: Int32[Array, " device"]
    structure: Any = struct.field(pytree_node=False)
    row_shapes: tuple[tuple[int, ...], ...] = struct.field(pytree_node=False)


def pack_batches(batches: Iterable[Any], shard_batch: Callable[[Any], Any], slots: list[Any]) -> Iterator[PackedBatch]:
    """Upload batches in groups, with one transfer for each shape in a group.

    Args:
        batches: Pytrees of sharded device arrays, and of host arrays of integers `[row, ...]`.
        shard_batch: Uploads and shards a host array.
        slots: The sharded value of each slot number, from `list_slots`.

    Yields:
        The batches, in order.
    """
    for group in itertools.batched(batches, _SLOT_COUNT):
        buffers: dict[Any, np.ndarray] = {}
        layouts = []
        for slot, (leaves, structure) in enumerate(map(jax.tree.flatten, group)):
            host_arrays = [leaf for leaf in leaves if isinstance(leaf, np.ndarray)]
            values = np.concatenate([array.reshape(len(array), -1) for array in host_arrays], axis=1)
            if values.shape not in buffers:
                buffers[values.shape] = np.zeros((len(values), _SLOT_COUNT, values.shape[1]), np.int32)
            buffers[values.shape][:, slot] = values
            device_arrays = [None if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
            layouts.append((device_arrays, values.shape, structure, tuple(array.shape[1:] for array in host_arrays)))
        buffers = shard_batch(buffers)
        for slot_array, (device_arrays, shape, structure, row_shapes) in zip(slots, layouts, strict=False):
            yield PackedBatch(device_arrays, buffers[shape], slot_array, structure, row_shapes)


def list_slots(device_count: int) -> list[np.ndarray]:
    """Return each slot number as an array `[device]`."""
    return [np.full(device_count, slot, np.int32) for slot in range(_SLOT_COUNT)]


def unpack_batches(tree: Any) -> Any:
    """Replace each `PackedBatch` in one device's shard of a pytree with its batch, inside `jax.shard_map`."""

    def unpack_batch(packed: Any) -> Any:
        if not isinstance(packed, PackedBatch):
            return packed
        values = packed.integers[:, packed.slot[0]]
        offsets = itertools.accumulate(map(math.prod, packed.row_shapes), initial=0)
        host_arrays = (
            values[:, start:end].reshape(-1, *shape)
            for (start, end), shape in zip(itertools.pairwise(offsets), packed.row_shapes, strict=True)
        )
        return packed.structure.unflatten(
            [next(host_arrays) if leaf is None else leaf for leaf in packed.device_arrays]
        )

    return jax.tree.map(unpack_batch, tree, is_leaf=lambda node: isinstance(node, PackedBatch))
