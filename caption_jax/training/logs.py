"""Writes a run's metrics as JSON Lines and as TensorBoard events."""

import json
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from caption_jax.common.files import is_url, write_bytes, write_text
from caption_jax.common.imports import hide_module
from caption_jax.storage.run_directory import RunDirectory

# tensorboardX imports PyTorch if it is installed, as in Colab, only for a type annotation. That takes seconds.
with hide_module("torch"):
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.summary import scalar


def read_metrics(run: RunDirectory) -> list[dict[str, Any]]:
    """Read a run's `metrics.jsonl`, skipping lines that a crash truncated.

    Args:
        run: The run directory.

    Returns:
        The entries in order, or an empty list if the file does not exist.
    """
    entries = []
    for line in run.metrics.read_bytes().splitlines() if run.metrics.exists() else []:
        with suppress(ValueError):
            entries.append(json.loads(line))
    return entries


class MetricsLogger:
    """Writes metrics on the primary host.

    Bucket objects do not support appends, so a run in a bucket logs to a temporary directory, which `upload_logs`
    copies.

    Args:
        run: The run directory.
        checkpoint_step: The step of the latest checkpoint, or None. Later entries are discarded, because those steps
            will run again.
        is_primary: Whether this is the primary host. On other hosts, the methods do nothing.
    """

    def __init__(self, run: RunDirectory, checkpoint_step: int | None, is_primary: bool) -> None:
        self._run, self._resources = run, ExitStack()
        self._is_primary = is_primary
        # Validation results and uploads can come from a background thread.
        self._lock = threading.Lock()
        if not is_primary:
            return
        temporary_directory = is_url(run.path) and self._resources.enter_context(tempfile.TemporaryDirectory())
        self._directory = Path(temporary_directory or run.path)
        retained_entries = [
            entry for entry in read_metrics(run) if checkpoint_step is not None and entry["step"] <= checkpoint_step
        ]
        write_text(self._directory / run.metrics.name, "".join(f"{json.dumps(entry)}\n" for entry in retained_entries))
        self._metrics_file = self._resources.enter_context((self._directory / run.metrics.name).open("a", buffering=1))
        (self._directory / "tensorboard").mkdir(exist_ok=True)
        self._event_writer = self._resources.enter_context(
            closing(EventsWriter(str(self._directory / "tensorboard/events")))
        )
        self._write_event(
            0 if checkpoint_step is None else checkpoint_step + 1, session_log=SessionLog(status=SessionLog.START)
        )
        self._resources.callback(self.upload_logs)

    def _write_event(self, step: int, **content: Any) -> None:
        self._event_writer.write_event(Event(wall_time=time.time(), step=step, **content))

    def write_metrics(self, step: int, split: str, values: Mapping[str, Any]) -> None:
        """Append one entry.

        Args:
            step: The global step.
            split: `"train"` or `"val"`.
            values: JSON values by name. Numbers are also written to TensorBoard.
        """
        if not self._is_primary:
            return
        with self._lock:
            self._metrics_file.write(json.dumps({"step": step, "split": split, **values}) + "\n")
            for name, value in values.items():
                if isinstance(value, int | float):
                    self._write_event(step, summary=scalar(f"{split}/{name}", value))
            self._event_writer.flush()

    def upload_logs(self) -> None:
        """Copy the local log files to the run directory, if it is in a bucket."""
        if self._is_primary and is_url(self._run.path):
            with self._lock:
                contents = {path: path.read_bytes() for path in self._directory.rglob("*") if path.is_file()}
            for path, content in contents.items():
                write_bytes(self._run.path / path.relative_to(self._directory).as_posix(), content)

    def close(self) -> None:
        """Upload the logs and close the files."""
        self._resources.close()
