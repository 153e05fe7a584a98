"""Batched execution: padding, sharding, asynchronous dispatch and the removal of padding."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from caption_jax.runtime.mesh import DeviceMesh

_MAX_PENDING_BATCHES = 2


class ShardedBatchRunner[In, Out]:
    """Maps a function over the rows of batches, on all devices of a mesh. Each batch size is compiled on first use.

    Args:
        function: `(params, batch, batch_index) -> results`. Each array of `batch` and `results` is `[row, ...]`.
        mesh: The devices over which rows are sharded.
        batch_sizes: The row counts to compile for, in ascending order. Each is a multiple of the device count.
        has_large_matrices: As for `compile_function`.
    """

    def __init__(
        self,
        function: Callable[[Any, In, Any], Out],
        mesh: DeviceMesh,
        batch_sizes: Sequence[int],
        has_large_matrices: bool = True,
    ) -> None:
        self._mesh = mesh
        self.batch_sizes = batch_sizes
        self.function = mesh.map_batch(
            lambda replicated, batch: function(replicated[0], batch, replicated[1]), has_large_matrices
        )

    def get_batch_size(self, row_count: int) -> int:
        """Select the size to which a batch is padded.

        Args:
            row_count: The number of rows before padding.

        Returns:
            The smallest of `batch_sizes` that is at least `row_count`, or else the largest.
        """
        return next((size for size in self.batch_sizes if size >= row_count), self.batch_sizes[-1])

    def run_batch(self, params: Any, batch: In, batch_index: int = 0) -> Out:
        """Run one batch, and block until its results are on the host.

        Args:
            params: Arrays that are replicated on the mesh.
            batch: At most `batch_sizes[-1]` rows.
            batch_index: Passed to the function, which can derive a random key from it.

        Returns:
            NumPy arrays with one row for each row of `batch`.
        """
        return _fetch_rows(*self._dispatch_batch(params, batch, batch_index))

    def run_batches(self, params: Any, batches: Iterable[In]) -> Iterator[Out]:
        """Run batches in order. The devices compute later batches while the caller handles a result.

        Args:
            params: Arrays that are replicated on the mesh.
            batches: Each has at most `batch_sizes[-1]` rows. The function receives its position as `batch_index`.

        Yields:
            The result of each batch, as in `run_batch`.
        """
        pending: deque[tuple[Out, int]] = deque()
        for batch_index, batch in enumerate(batches):
            pending.append(self._dispatch_batch(params, batch, batch_index))
            if len(pending) > _MAX_PENDING_BATCHES:
                yield _fetch_rows(*pending.popleft())
        while pending:
            yield _fetch_rows(*pending.popleft())

    def _dispatch_batch(self, params: Any, batch: In, batch_index: int) -> tuple[Out, int]:
        row_count = len(jax.tree.leaves(batch)[0])
        if row_count < (size := self.get_batch_size(row_count)):
            batch = jax.tree.map(lambda array: array[np.minimum(np.arange(size), row_count - 1)], batch)
        replicated = (params, self._mesh.replicate_tree(np.int32(batch_index)))
        results = self.function(replicated, self._mesh.shard_batch(batch))
        return jax.copy_to_host_async(results), row_count


def _fetch_rows[Out](results: Out, row_count: int) -> Out:
    return jax.tree.map(lambda array: array[:row_count], jax.device_get(results))
