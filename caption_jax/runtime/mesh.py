"""The device mesh: the placement of arrays, and the compilation of data-parallel functions."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from caption_jax.runtime.compilation import compile_function
from caption_jax.runtime.hosts import SINGLE_HOST, HostGroup
from caption_jax.runtime.packed_batches import PackedBatch, list_slots, pack_batches, unpack_batches
from caption_jax.runtime.table_rows import gather_table_rows

DATA_AXIS = "data"

_REPLICATED = PartitionSpec()
_SHARDED = PartitionSpec(DATA_AXIS)
# A CPU reports no memory limit. A small one suffices, since it reads memory-mapped features as fast as a device table.
_CPU_FREE_BYTES = 2**30


class DeviceMesh:
    """A one-dimensional mesh along `DATA_AXIS`. Batches are sharded by image; other arrays are replicated by default.

    Args:
        device_count: The maximum number of local devices to use, or `None` for all. It is ignored with several hosts.
        hosts: The hosts whose devices form the mesh.

    Attributes:
        device_count: The number of devices, over all hosts.
        hosts: The hosts whose devices form the mesh.
        mesh: The JAX mesh, with its devices ordered by host.
    """

    def __init__(self, device_count: int | None = None, hosts: HostGroup = SINGLE_HOST) -> None:
        self.hosts = hosts
        devices = jax.devices() if hosts.count > 1 else jax.local_devices()[:device_count]
        self.device_count = len(devices)
        devices = sorted(devices, key=lambda device: device.process_index)
        self.mesh: Any = Mesh(devices, (DATA_AXIS,), axis_types=(AxisType.Auto,))

    @classmethod
    def create_abstract(cls, device_count: int) -> "DeviceMesh":
        """Create a mesh of devices that need not exist, for which functions can be lowered but not run."""
        mesh = cls()
        mesh.device_count, mesh.mesh = device_count, AbstractMesh((device_count,), (DATA_AXIS,), (AxisType.Auto,))
        return mesh

    def round_batch_size(self, batch_size: int) -> int:
        """Round a batch size up so that it can be sharded evenly.

        Args:
            batch_size: The number of rows.

        Returns:
            The smallest multiple of `device_count` that is at least `batch_size`.
        """
        return -(-batch_size // self.device_count) * self.device_count

    def get_free_bytes(self) -> int:
        """Return the free memory of this host's devices in bytes: their count times the minimum of any one."""
        statistics = [device.memory_stats() or {} for device in self.mesh.local_devices]
        if not all("bytes_limit" in values for values in statistics):
            return _CPU_FREE_BYTES
        return len(statistics) * min(values["bytes_limit"] - values["bytes_in_use"] for values in statistics)

    def replicate_tree(self, tree: Any) -> Any:
        """Copy arrays to every device.

        Args:
            tree: A pytree of arrays that is identical on all hosts.

        Returns:
            The pytree, with replicated device arrays.
        """
        return self._transfer_tree(tree, _REPLICATED)

    def shard_batch(self, tree: Any) -> Any:
        """Shard a batch over the devices along its first axis.

        Args:
            tree: A pytree of `[row, ...]` arrays with this host's rows. The local device count must divide `row`.

        Returns:
            The pytree, with global device arrays that contain the rows of all hosts.
        """
        return self._transfer_tree(tree, _SHARDED)

    def shard_index_batches(self, batches: Iterable[Any]) -> Iterator[PackedBatch]:
        """Shard training batches whose host arrays are all integers, with one transfer for many batches.

        Args:
            batches: Pytrees of `[row, ...]` arrays, which can also contain sharded device arrays.

        Returns:
            The batches, in a form that `map_step` accepts.
        """
        return pack_batches(batches, self.shard_batch, self._slots)

    @functools.cached_property
    def _slots(self) -> list[Any]:
        return self.shard_batch(list_slots(self.device_count // self.hosts.count))

    def _transfer_tree(self, tree: Any, spec: PartitionSpec) -> Any:
        sharding = NamedSharding(self.mesh, spec)
        if self.hosts.count == 1:
            return jax.device_put(tree, sharding)
        return jax.tree.map(lambda leaf: jax.make_array_from_process_local_data(sharding, np.asarray(leaf)), tree)

    def map_step(self, step: Callable[[Any, Any, Any], Any], has_large_matrices: bool = False) -> Any:
        """Compile a data-parallel training step.

        Args:
            step: `(state, objective, batch) -> results`, called with one device's shard of the batch after it is
                unpacked and its `TableRows` are gathered. It must reduce its results over `DATA_AXIS`.
            has_large_matrices: As for `compile_function`.

        Returns:
            A jitted function of the replicated state, the replicated objective and the sharded batch. It donates
            the state and returns replicated results.
        """
        return compile_function(self.shard_step(step), has_large_matrices, donate_argnums=0)

    def shard_step(self, step: Callable[[Any, Any, Any], Any]) -> Callable[..., Any]:
        """Return the function of `map_step` before `jax.jit`, for use inside a larger jitted function."""

        def run_step(state: Any, objective: Any, batch: Any) -> Any:
            return step(state, objective, gather_table_rows(unpack_batches(batch), DATA_AXIS))

        return self._apply_shard_map(run_step, (_REPLICATED, _REPLICATED, _SHARDED), _REPLICATED)

    def map_batch(self, function: Callable[[Any, Any], Any], has_large_matrices: bool = True) -> Any:
        """Compile a function that processes the rows of a batch independently.

        Args:
            function: `(params, batch) -> results`. Each array of `batch` and `results` is `[row, ...]`.
            has_large_matrices: As for `compile_function`.

        Returns:
            A jitted function of the replicated parameters and the sharded batch, with sharded results.
        """
        return compile_function(self._apply_shard_map(function, (_REPLICATED, _SHARDED), _SHARDED), has_large_matrices)

    def map_shards(self, function: Callable[..., Any], **options: Any) -> Any:
        """Compile a function whose arguments and results are all sharded along their first axis.

        Args:
            function: A function of one device's shard of each argument.
            **options: Arguments of `jax.jit`.

        Returns:
            A jitted function of the global arrays.
        """
        return compile_function(self._apply_shard_map(function, _SHARDED, _SHARDED), **options)

    def _apply_shard_map(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        # With check_vma on, shard_map would sum the gradients, and the step's psum would then sum them again.
        return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
