"""The layout of the training state on the devices: replicated, or sharded as in FSDP."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from caption_jax.runtime.mesh import DATA_AXIS, DeviceMesh


@dataclass(frozen=True)
class StateLayout:
    """Places a pytree on a mesh, and copies it back. Stored arrays are whole, so they fit any layout.

    Attributes:
        mesh: The devices that train.
        is_sharded: Whether each array is split along its longest axis that the device count divides. An array with no
            such axis is replicated.
    """

    mesh: DeviceMesh
    is_sharded: bool = False

    def get_sharding(self, shape: tuple[int, ...]) -> NamedSharding:
        """Return the sharding of an array of `shape`."""
        axes = [axis for axis, size in enumerate(shape) if self.is_sharded and size % self.mesh.device_count == 0]
        axis_names = [*[None] * max(axes, key=shape.__getitem__), DATA_AXIS] if axes else []
        return NamedSharding(self.mesh.mesh, PartitionSpec(*axis_names))

    def place_tree(self, tree: Any) -> Any:
        """Transfer a pytree that is identical on all hosts. Each device receives only its shards."""
        if not self.is_sharded:
            return self.mesh.replicate_tree(tree)

        def place_array(array: np.ndarray) -> jax.Array:
            return jax.make_array_from_callback(array.shape, self.get_sharding(array.shape), array.__getitem__)

        return jax.tree.map(lambda leaf: place_array(np.asarray(leaf)), tree)

    def constrain_tree(self, tree: Any) -> Any:
        """Request this layout for the arrays of a pytree, inside a jitted function."""
        return jax.tree.map(lambda leaf: lax.with_sharding_constraint(leaf, self.get_sharding(leaf.shape)), tree)

    def fetch_tree(self, tree: Any) -> Any:
        """Copy whole arrays to this host. If they are sharded, all hosts must call this method."""
        if self.is_sharded and self.mesh.hosts.count > 1:
            # One array at a time, so that a device never holds the whole state.
            return jax.tree.map(lambda leaf: multihost_utils.process_allgather(leaf, tiled=True), tree)
        return jax.device_get(tree)
