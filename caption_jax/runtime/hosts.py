"""Multi-host execution: connecting the hosts, sharding work and exchanging results."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax import serialization
from jax.experimental import multihost_utils

from caption_jax.common import console
from caption_jax.common.errors import UserError
from caption_jax.common.files import hash_json
from caption_jax.runtime.allocator import configure_allocator

_CHUNK_BYTES = 4 * 1024**2
# A host that sends no heartbeat for this long is considered to have failed.
_TIMEOUT_SECONDS = 30
_LOOPBACK_PREFIXES = ("127.", "localhost:", "[::1]:")


def join_hosts(coordinator: str | None = None, hosts: int | None = None, host_index: int | None = None) -> None:
    """Connect this process to the other hosts. Call this on every host, before any other use of JAX.

    Without arguments, JAX detects a TPU pod, Slurm or Open MPI, whose version 5 needs the package mpi4py. Otherwise,
    all three arguments are required.

    Args:
        coordinator: The address of host 0, as `HOST:PORT`.
        hosts: The number of hosts.
        host_index: The index of this host, from 0 to `hosts - 1`.

    Raises:
        UserError: An argument is missing or invalid, or the hosts cannot connect.
    """
    configure_allocator()
    options: dict[str, Any] = {
        "heartbeat_timeout_seconds": _TIMEOUT_SECONDS,
        "shutdown_timeout_seconds": _TIMEOUT_SECONDS,
    }
    if (coordinator, hosts, host_index) != (None, None, None):
        if not coordinator or hosts is None or host_index is None:
            raise UserError(
                f"Pass all of --coordinator ({coordinator}), --hosts ({hosts}) and --host-index ({host_index}), "
                "or only --distributed."
            )
        if not coordinator.rpartition(":")[2].isdigit():
            raise UserError(f"--coordinator must have the form HOST:PORT, not {coordinator}.")
        if not 0 <= host_index < hosts:
            raise UserError(f"--host-index ({host_index}) must be at least 0 and less than --hosts ({hosts}).")
        options |= {
            "cluster_detection_method": "deactivate",
            # By default, JAX listens on every network interface, even for a loopback coordinator.
            "coordinator_bind_address": coordinator if coordinator.startswith(_LOOPBACK_PREFIXES) else None,
        }
        console.log_info(f"Host {host_index} of {hosts}: waiting for the other hosts at {coordinator}.")
    # JAX's preemption service would catch SIGTERM, and ignore it unless the program polls the service.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(coordinator, hosts, host_index, **options)
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"Cannot connect the hosts ({str(error).splitlines()[0]}). Outside a TPU pod, Slurm or Open MPI, "
            "pass --coordinator, --hosts and --host-index."
        ) from None


@dataclass(frozen=True)
class HostGroup:
    """The hosts that work on one command. Every host must call the collective methods in the same order.

    Attributes:
        index: This host's index.
        count: The number of hosts. With one, no method communicates.
    """

    index: int
    count: int

    @property
    def is_primary(self) -> bool:
        """Whether this is host 0, the only one that writes outputs."""
        return self.index == 0

    def select_shard[Items: (Sequence[Any], np.ndarray)](self, items: Items) -> Items:
        """Return this host's contiguous shard of `items`.

        Args:
            items: A sequence that is identical on all hosts.

        Returns:
            Slice `index` of `count` slices of near-equal length.
        """
        return items[len(items) * self.index // self.count : len(items) * (self.index + 1) // self.count]

    def gather_values(self, value: Any) -> list[Any]:
        """Exchange one value with every host.

        Args:
            value: Nested lists and dictionaries of numbers, strings and arrays.

        Returns:
            The value of each host, in the order of their indices.
        """
        if self.count == 1:
            return [value]
        content = serialization.msgpack_serialize({"value": value})
        sizes = multihost_utils.process_allgather(np.array(len(content)))
        # The size is padded to a power of two, so that few shapes are compiled.
        padded = content.ljust(2 ** math.ceil(math.log2(max(sizes.max(), 1024))), b"\0")
        rows = zip(multihost_utils.process_allgather(np.frombuffer(padded, np.uint32)), sizes, strict=True)
        return [serialization.msgpack_restore(row.tobytes()[:size])["value"] for row, size in rows]

    def check_agreement(self, description: str, value: Any) -> None:
        """Raise `UserError`, which names `description`, unless all hosts pass the same JSON `value`."""
        if len(set(self.gather_values(hash_json(value)))) > 1:
            raise UserError(
                f"The hosts have different {description}. Run the same command, with access to the same files, on each."
            )

    def concatenate_shards[Item](self, items: list[Item]) -> list[Item]:
        """Concatenate a list from every host. This inverts `select_shard`.

        Args:
            items: This host's list.

        Returns:
            The items of all hosts, in the order of their indices.
        """
        return [item for shard in self.gather_values(items) for item in shard]

    def wait_for_hosts(self) -> None:
        """Block until every host has called this."""
        self.gather_values(None)

    def broadcast_bytes(self, content: bytes, source_index: int) -> bytes:
        """Send bytes from one host to all.

        Args:
            content: The bytes to send. They are ignored on the other hosts.
            source_index: The index of the sending host.

        Returns:
            The sender's `content`.
        """
        if self.count == 1:
            return content
        size = self.gather_values(len(content))[source_index]
        chunks = []
        for offset in range(0, size, _CHUNK_BYTES):
            chunk = np.frombuffer(content[offset : offset + _CHUNK_BYTES].ljust(_CHUNK_BYTES, b"\0"), np.uint32)
            chunks.append(multihost_utils.broadcast_one_to_all(chunk, is_source=self.index == source_index).tobytes())
        return b"".join(chunks)[:size]

    def run_on_primary(self, function: Callable[[], Any]) -> Any:
        """Run a function on host 0 while the other hosts wait.

        Args:
            function: Its result must be a value that `gather_values` accepts.

        Returns:
            The result, on every host.

        Raises:
            UserError: On every host, if `function` raised it.
        """
        if self.count == 1:
            return function()
        try:
            outcome = {"result": function() if self.is_primary else None}
        except UserError as error:
            outcome = {"error": console.escape_control_characters(str(error))}
        if "error" in (outcome := self.gather_values(outcome)[0]):
            raise UserError(outcome["error"])
        return outcome["result"]


SINGLE_HOST = HostGroup(index=0, count=1)


@contextmanager
def open_host_group() -> Iterator[HostGroup]:
    """Form the group of all hosts that have called `join_hosts`, or else of this host alone.

    Yields:
        The group.

    Raises:
        UserError: The hosts have not joined, have different device counts, or are disconnected inside the block.
    """
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise UserError(
            f"This machine is one of {jax.process_count()} hosts in a pod. "
            "Run the same command on every host, with --distributed."
        )
    hosts = HostGroup(jax.process_index(), jax.process_count())
    try:
        if len(set(device_counts := hosts.gather_values(jax.local_device_count()))) > 1:
            raise UserError(f"The hosts have different device counts: {device_counts}. Use the same count on each.")
        yield hosts
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if hosts.count > 1 and any(keyword in str(error).lower() for keyword in ("gloo", "nccl", "unavailable")):
            raise UserError(
                "Another host has stopped, or cannot be reached. The checkpoints are intact: "
                "run the same command on every host to resume."
            ) from error
        raise
