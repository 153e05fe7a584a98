"""Records a run's progress: validation results, logs, and the latest and best checkpoints."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from caption_jax.common import console
from caption_jax.runtime.hosts import HostGroup
from caption_jax.storage.checkpoints import Checkpoints
from caption_jax.storage.run_directory import RunDirectory
from caption_jax.training.logs import MetricsLogger
from caption_jax.training.metrics_accumulator import create_divergence_error
from caption_jax.training.step import TrainState
from caption_jax.training.timeline import Timeline


class RunRecorder:
    """Writes to a run directory, optionally on a background thread while training continues.

    Args:
        run: The run directory. A corrupt latest checkpoint is quarantined.
        hosts: The hosts that train. Only the primary host writes.
        selection_metric: The validation score that selects the best checkpoint. Higher is better.
        timeline: Converts steps to epochs.

    Attributes:
        latest_checkpoints: The checkpoints that training resumes from.
        logger: Writes the metrics.
        best_result: The validation result of the best checkpoint, with its `step` and `epoch`, or None.
    """

    def __init__(self, run: RunDirectory, hosts: HostGroup, selection_metric: str, timeline: Timeline) -> None:
        self._timeline = timeline
        self._is_primary, self._selection_metric = hosts.is_primary, selection_metric
        self._resources = ExitStack()
        self.latest_checkpoints = self._resources.enter_context(closing(Checkpoints(run.latest, max_to_keep=2)))
        self._best_checkpoints = self._resources.enter_context(closing(Checkpoints(run.best)))
        hosts.run_on_primary(self.latest_checkpoints.quarantine_corrupt_checkpoints)
        logger = MetricsLogger(run, self.latest_checkpoints.step, hosts.is_primary)
        self.logger = self._resources.enter_context(closing(logger))
        self.best_result = self._best_checkpoints.read_metadata() if self._best_checkpoints.step is not None else None
        self._executor = self._resources.enter_context(ThreadPoolExecutor(1))
        self._pending: Future[None] | None = None

    def close(self) -> None:
        """Finish the background jobs, and close the logs and the checkpoint managers."""
        self._resources.close()

    def run_jobs(self, jobs: Sequence[Callable[[], None]], in_background: bool) -> None:
        """Run jobs in order, after those of the previous call. A failure skips the remaining jobs.

        Args:
            jobs: Functions that use neither the devices nor the other hosts.
            in_background: Whether to return at once. `wait_for_jobs` then raises any failure.
        """

        def run_in_order() -> None:
            for job in jobs:
                job()

        self.wait_for_jobs()
        if in_background:
            self._pending = self._executor.submit(run_in_order)
        else:
            run_in_order()

    def wait_for_jobs(self) -> None:
        """Block until the background jobs have finished, and raise their exception, if any."""
        if self._pending:
            self._pending.result()

    def _get_rank(self, scores: dict[str, Any]) -> tuple[float, float]:
        # CIDEr is 0 in every epoch if all validation images have the same captions, so ROUGE-L breaks ties.
        return scores[self._selection_metric] or 0, scores.get("ROUGE-L") or 0

    def record_validation(self, step: int, variables: Any, compute_result: Callable[[], dict[str, Any]]) -> None:
        """Log a validation result, and save the variables if it is the best so far.

        Args:
            step: The number of completed steps.
            variables: The validated variables, as NumPy arrays.
            compute_result: The result of `Task.validate_model`.
        """
        epoch = self._timeline.count_epochs(step)
        result: dict[str, Any] = compute_result() | {"step": step, "epoch": epoch}
        scores, best = result["scores"], self.best_result
        self.logger.write_metrics(step, "val", {"epoch": epoch, **scores})
        improved = best is None or (step > best["step"] and self._get_rank(scores) > self._get_rank(best["scores"]))
        if improved:
            self.best_result = result
            if self._is_primary:
                self._best_checkpoints.save_checkpoint(step, variables, result)
        summary = "  ".join(f"{name} {value:.1f}" for name, value in scores.items() if isinstance(value, float))
        console.log_info(f"{self._timeline.format_position(step)}: {summary}{'  (best)' if improved else ''}")

    def save_state(self, state: TrainState, metadata: dict[str, Any]) -> None:
        """Save the latest checkpoint.

        Args:
            state: The training state, as NumPy arrays.
            metadata: JSON values to store with it.

        Raises:
            UserError: The weights are not finite, or an earlier checkpoint could not be written.
        """
        if self._is_primary:
            check_finite_weights(state)
            # The latest checkpoint must never be newer than the uploaded logs or the saved best checkpoint.
            self._best_checkpoints.wait_until_saved()
            self.logger.upload_logs()
            self.latest_checkpoints.save_checkpoint(int(state.step), state, metadata)


def check_finite_weights(state: TrainState) -> None:
    """Check that training has not diverged.

    Args:
        state: The training state, as NumPy arrays.

    Raises:
        UserError: A parameter is infinite or NaN.
    """
    if not all(np.isfinite(np.asarray(leaf)).all() for leaf in state.params.values()):
        raise create_divergence_error(int(state.step), "the weights are not finite")
