"""Orbax checkpoints of arrays by path and JSON metadata, independent of the number of devices and hosts."""

import functools
import logging
import sys
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from caption_jax.common import console
from caption_jax.common.errors import UserError
from caption_jax.common.files import is_url
from caption_jax.runtime.pytrees import flatten_arrays

_CHECKSUM_KEY = "checksum"


class CorruptCheckpointError(UserError):
    """A checkpoint cannot be read, or its arrays do not match their checksum."""


def list_saved_steps(directory: epath.Path) -> list[int]:
    """List the complete checkpoints in a directory.

    Args:
        directory: A local directory or a prefix in a bucket. It need not exist.

    Returns:
        The step numbers, in ascending order.
    """
    paths = [path for path in directory.iterdir() if path.name.isdigit()] if directory.is_dir() else []
    # Orbax commits a local checkpoint by renaming its directory, and one in a bucket by writing a marker file.
    return sorted(int(path.name) for path in paths if not is_url(directory) or ocp.path.step.is_path_finalized(path))


def _compute_checksum(arrays: Mapping[str, np.ndarray]) -> int:
    checksum = 0
    for path in sorted(arrays):
        checksum = zlib.crc32(np.ascontiguousarray(arrays[path]).reshape(-1).view(np.uint8).data, checksum)
    return checksum


@functools.cache
def _suppress_closed_loop_errors() -> None:
    """Ignore the errors that pending writes raise after one write fails and Orbax closes its event loop."""
    default_hook = sys.unraisablehook
    sys.unraisablehook = lambda event: None if str(event.exc_value) == "Event loop is closed" else default_hook(event)


class Checkpoints:
    """The newest checkpoints in a directory. An old checkpoint is deleted only after a new one is complete.

    The arrays are whole on every host, so reads and writes involve no communication. Only one host may write.

    Args:
        directory: A local directory or a prefix in a bucket. The first save creates it.
        max_to_keep: The number of checkpoints to retain.
    """

    def __init__(self, directory: epath.Path, max_to_keep: int = 1) -> None:
        # Orbax logs routine events as warnings, and logs the errors that it also raises.
        logging.getLogger("absl").setLevel(logging.CRITICAL)
        self.directory = directory
        self._max_to_keep = max_to_keep
        self._manager: Any = None
        host_index = jax.process_index()
        self._single_host_options = ocp.options.MultiprocessingOptions(
            primary_host=host_index, active_processes={host_index}, barrier_sync_key_prefix=uuid.uuid4().hex
        )

    @property
    def step(self) -> int | None:
        """The step of the newest checkpoint, or `None` if there is none. This waits for a pending write."""
        self.wait_until_saved()
        return max(list_saved_steps(self.directory), default=None)

    def _create_handlers(self) -> dict[str, Any]:
        return {
            "arrays": ocp.StandardCheckpointHandler(multiprocessing_options=self._single_host_options),
            "note": ocp.JsonCheckpointHandler(multiprocessing_options=self._single_host_options),
        }

    def save_checkpoint(self, step: int, tree: Any, metadata: Mapping[str, Any]) -> None:
        """Copy arrays to the host, and write them in the background with a checksum.

        Args:
            step: The training step.
            tree: A pytree of arrays.
            metadata: JSON-serializable values to store with the arrays.

        Raises:
            UserError: This write or the previous one fails.
        """
        arrays = flatten_arrays(tree)
        items = {
            "arrays": ocp.args.StandardSave(arrays),
            "note": ocp.args.JsonSave({**metadata, _CHECKSUM_KEY: _compute_checksum(arrays)}),
        }
        with self._translate_write_errors():
            if self._manager is None:
                self._manager = self._create_manager()
            self._manager.save(step, args=ocp.args.Composite(**items), force=True)

    def _create_manager(self) -> ocp.CheckpointManager:
        _suppress_closed_loop_errors()
        self.directory.mkdir(parents=True, exist_ok=True)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(self._max_to_keep),
            create=False,
            cleanup_tmp_directories=True,
            multiprocessing_options=self._single_host_options,
        )
        registry = ocp.handlers.create_default_handler_registry(**self._create_handlers())
        return ocp.CheckpointManager(self.directory, options=options, handler_registry=registry)

    def wait_until_saved(self) -> None:
        """Block until the pending write is complete.

        Raises:
            UserError: The write fails.
        """
        if self._manager is not None:
            with self._translate_write_errors():
                self._manager.wait_until_finished()

    def close(self) -> None:
        """Wait for the pending write, and release Orbax's resources.

        Raises:
            UserError: The write fails.
        """
        if self._manager is not None:
            with self._translate_write_errors():
                self._manager.close()

    @contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            # The manager would raise the same error at every later call.
            self._manager = None
            raise UserError(
                f"Cannot write a checkpoint to {self.directory}: {str(error).partition(' [source')[0][:300]}\n"
                "Earlier checkpoints are intact. If the disk is full, free space and run the same command to resume."
            ) from error

    def restore_arrays(self) -> dict[str, np.ndarray]:
        """Read the arrays of the newest checkpoint, and verify their checksum if one is stored.

        Returns:
            The arrays by path, as `flatten_arrays` returns them.

        Raises:
            CorruptCheckpointError: The checkpoint cannot be read, or the checksum does not match.
        """
        arrays = self._read_item("arrays", ocp.args.StandardRestore())
        expected_checksum = self._read_item("note", ocp.args.JsonRestore()).get(_CHECKSUM_KEY)
        if expected_checksum not in (None, _compute_checksum(arrays)):
            raise self._create_corruption_error("checksum mismatch")
        return arrays

    def read_metadata(self) -> dict[str, Any]:
        """Read the metadata of the newest checkpoint.

        Returns:
            The `metadata` argument of `save_checkpoint`.

        Raises:
            CorruptCheckpointError: The metadata cannot be read.
        """
        metadata = self._read_item("note", ocp.args.JsonRestore())
        return {key: value for key, value in metadata.items() if key != _CHECKSUM_KEY}

    def _read_item(self, item_name: str, restore_args: Any) -> Any:
        try:
            return self._create_handlers()[item_name].restore(
                self.directory / str(self.step) / item_name, args=restore_args
            )
        except Exception as error:
            raise self._create_corruption_error(type(error).__name__) from error

    def _create_corruption_error(self, cause: str) -> CorruptCheckpointError:
        return CorruptCheckpointError(
            f"The checkpoint {self.directory / str(self.step)} is corrupt ({cause}). Copy the run directory again."
        )

    def quarantine_corrupt_checkpoints(self) -> None:
        """Move corrupt checkpoints to the parent directory, newest first, until the newest remaining one is valid.

        Raises:
            UserError: The only remaining checkpoint is corrupt. It is not moved.
        """
        if not (steps := list_saved_steps(self.directory)):
            return
        try:
            self.restore_arrays()
        except CorruptCheckpointError as error:
            if len(steps) == 1:
                raise UserError(f"{error} Or pass the run to --init to continue from its best weights.") from error
            quarantine_path = self.directory.parent / f"damaged-{steps[-1]}-{uuid.uuid4().hex[:6]}"
            (self.directory / str(steps[-1])).rename(quarantine_path)
            console.log_warning(
                f"The checkpoint of step {steps[-1]} is corrupt, and was moved to {quarantine_path}. "
                f"Falling back to step {steps[-2]}."
            )
            self.quarantine_corrupt_checkpoints()
