"""The training loop, which accesses every model through the `Task` protocol."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Protocol

import numpy as np
from ml_collections import ConfigDict

from caption_jax.common import console
from caption_jax.runtime.compilation import BackgroundCompiler
from caption_jax.runtime.mesh import DeviceMesh
from caption_jax.runtime.precision import is_cpu_backend
from caption_jax.runtime.pytrees import restore_tree
from caption_jax.runtime.state_layout import StateLayout
from caption_jax.storage.run_directory import RunDirectory
from caption_jax.training.batch_sources import BatchSource
from caption_jax.training.initialization import InitializationSource
from caption_jax.training.metrics_accumulator import MetricsAccumulator
from caption_jax.training.objective_base import Objective
from caption_jax.training.parallel_step import compile_step
from caption_jax.training.recorder import RunRecorder, check_finite_weights
from caption_jax.training.step import TrainState
from caption_jax.training.stopping import StopRequest
from caption_jax.training.timeline import Timeline

_PLATEAU_FACTOR = 0.5
# The votes of all devices are summed. The second value exceeds any number of devices, so the sum keeps both apart.
_STOP_VOTE, _SAVE_VOTE = 1, 2**20


class Task(Protocol):
    """The model-specific parts of training.

    Attributes:
        steps_per_epoch: The number of steps in an epoch.
        batch_source: The training batches.
        objective: The loss to minimize.
        warm_epochs: The number of initial epochs that use the warm-up batches and objective. They are not validated.
        warm_batch_source: The batches of those epochs.
        warm_objective: The loss of those epochs.
        selection_metric: The validation score that selects the best checkpoint. Higher is better.
        frozen: The paths of the submodules that are not trained.
        validates_initial_weights: Whether to validate at step 0, so that the initial weights remain the best checkpoint
            unless training improves on them.
    """

    steps_per_epoch: int
    batch_source: BatchSource[Any]
    objective: Objective
    warm_epochs: int
    warm_batch_source: BatchSource[Any]
    warm_objective: Objective
    selection_metric: str
    frozen: Sequence[str]
    validates_initial_weights: bool

    def get_description_fields(self) -> dict[str, Any]:
        """Return the task-specific fields of the run's `ModelDescription`."""

    def initialize_variables(self, tail: Mapping[str, Any], initialization: InitializationSource) -> dict[str, Any]:
        """Create the variables that training starts from.

        Args:
            tail: The pretrained parameters of the encoder's last layers, for models that include them.
            initialization: The parent model's variables, if there is a parent.

        Returns:
            The Flax variable collections.
        """

    def validate_model(self, variables: Any) -> Callable[[], dict[str, Any]]:
        """Run the model on the validation split.

        Args:
            variables: The current variables.

        Returns:
            A function that finishes the evaluation without the devices or the other hosts. It returns JSON values,
            including `scores`, which are stored with the best checkpoint.
        """

    def compute_final_scores(self, best: Mapping[str, Any]) -> dict[str, Any]:
        """Compute the scores that the run reports.

        Args:
            best: The validation result of the best checkpoint.

        Returns:
            The scores by metric name.
        """


class Trainer:
    """Trains, validates after each interval of its `Timeline`, saves the latest and best checkpoints, and resumes.

    Args:
        task: The model-specific parts of training.
        config: The run's config.
        run: The run directory.
        mesh: The devices that train.
        stop_request: Records SIGTERM and SIGINT.

    Attributes:
        timeline: The length of the run and of its intervals.
        step: The number of completed steps.
        resumed_from_step: The step of the latest checkpoint at construction, or 0.
    """

    def __init__(
        self, task: Task, config: ConfigDict, run: RunDirectory, mesh: DeviceMesh, stop_request: StopRequest
    ) -> None:
        self._task, self._config, self._mesh, self._stop_request = task, config, mesh, stop_request
        self.timeline = Timeline.from_config(config, task.steps_per_epoch, task.warm_epochs)
        self._hosts, self._recorder = mesh.hosts, RunRecorder(run, mesh.hosts, task.selection_metric, self.timeline)
        self._latest_checkpoints = self._recorder.latest_checkpoints
        self._layout = StateLayout(mesh, config.sharding == "fsdp")
        self._compilers = {flag: BackgroundCompiler(compile_step(self._layout, flag)) for flag in (False, True)}
        local_device_count = mesh.device_count // mesh.hosts.count
        votes = (0, _STOP_VOTE, _SAVE_VOTE)
        self._votes = {vote: mesh.shard_batch(np.full(local_device_count, vote, np.int32)) for vote in votes}
        self._last_save_time = time.monotonic()

        self.resumed_from_step = self.step = self._latest_checkpoints.step or 0
        self._progress: dict[str, Any] = {"epochs": 0, "patience_from": 0}
        if self.step:
            self._progress = self._latest_checkpoints.read_metadata()
        epochs = self.timeline.total_steps / task.steps_per_epoch if config.train_steps else config.epochs
        if epochs > self._progress["epochs"]:
            # Lengthening the run resets the early stopping counter.
            self._progress["patience_from"] = self.timeline.count_intervals(self.step)
        self._progress["epochs"] = epochs

    def close(self) -> None:
        """Close the logs and the checkpoint managers, and stop loading batches."""
        self._task.batch_source.close()
        self._recorder.close()

    @property
    def best_result(self) -> dict[str, Any] | None:
        """The validation result of the best checkpoint, with its `step` and `epoch`."""
        return self._recorder.best_result

    @property
    def stream_counts(self) -> dict[str, int]:
        """The number of `samples` that a streamed run has read, and of `skipped_samples` among them."""
        return {key: value for key, value in self._progress.get("stream", {}).items() if key != "hosts"}

    @property
    def _stale_interval_count(self) -> int:
        """The number of validations since the last improvement."""
        if self.best_result is None:
            return 0
        count_intervals = self.timeline.count_intervals
        return count_intervals(self.step) - max(
            count_intervals(self.best_result["step"]), self._progress["patience_from"]
        )

    @property
    def is_finished(self) -> bool:
        """Whether all steps are complete or early stopping applies."""
        if self.best_result is None:
            return False
        return self.step >= self.timeline.total_steps or 0 < self._config.patience <= self._stale_interval_count

    def run_training(self, state: TrainState) -> None:
        """Train until the run is finished.

        Args:
            state: The initial state. The latest checkpoint, if there is one, replaces its arrays.

        Raises:
            UserError: If training diverges.
            SystemExit: On SIGTERM, after a checkpoint is saved.
            KeyboardInterrupt: On SIGINT, after a checkpoint is saved.
        """
        if self.step:
            console.log_info(f"Resuming from step {self.step}.")
            state = restore_tree(state, self._latest_checkpoints.restore_arrays())
            self._task.batch_source.restore_state(self._progress.get("stream"), self.step)
        # The primary host must not write a checkpoint while other hosts are still reading.
        self._hosts.wait_for_hosts()
        state = self._layout.place_tree(state)
        if self._task.validates_initial_weights and self.step == 0:
            self._start_validation(state)()
        with self._stop_request.defer_signals():
            while not self.is_finished:
                boundary = self.timeline.find_next_boundary(self.step)
                state = self._train_steps(state, range(self.step, boundary))
                if self.step == boundary:
                    state = self._end_interval(state)
                else:
                    self._save_checkpoint(state)
                if any(self._hosts.gather_values(self._stop_request.signal)):
                    self._recorder.wait_for_jobs()
                    self._hosts.run_on_primary(self._latest_checkpoints.wait_until_saved)
                    console.log_info(f"Stopped at step {self.step}, with a checkpoint. Run the same command to resume.")
                    self._stop_request.raise_exit()
        self._recorder.wait_for_jobs()
        if self.step < self.timeline.total_steps:
            console.log_info(
                f"Stopping early: {self._task.selection_metric} has not improved "
                f"for {self._stale_interval_count} {'validations' if self.timeline.is_in_steps else 'epochs'}."
            )

    def _get_vote(self) -> int:
        if self._stop_request.signal:
            return _STOP_VOTE
        is_checkpoint_due = time.monotonic() - self._last_save_time >= 60 * self._config.checkpoint_minutes
        return _SAVE_VOTE if is_checkpoint_due and self._hosts.is_primary else 0

    def _train_steps(self, state: TrainState, steps: range) -> TrainState:
        """Run `steps`, which are within one interval, or stop early if a host receives a signal."""
        is_warm = self.step < self.timeline.warm_steps
        objective = self._mesh.replicate_tree(self._task.warm_objective if is_warm else self._task.objective)
        source = self._task.warm_batch_source if is_warm else self._task.batch_source
        inputs = ((batch, self._votes[0]) for batch in source.iterate_batches(steps, self._mesh))
        # On a CPU, a step is slow and the host has no dispatch latency to hide. If a peer fails, Gloo can match a
        # queued step's collective with the failed one, and abort the process, so several hosts queue none.
        max_pending_steps = int(self._hosts.count == 1) if is_cpu_backend() else 4
        accumulator = MetricsAccumulator(self._recorder.logger, self._config.log_every, max_pending_steps)
        batches = self._compilers[objective.has_large_matrices].attach_executables(inputs, state, objective)
        label, done_count = self.timeline.format_position(steps.stop, True), self.step % self.timeline.interval_steps
        previous_vote_sum = 0
        with closing(batches), console.show_progress(label, done_count + len(steps), done_count) as advance:
            for run_step, (batch, _) in batches:
                state, metrics, vote_sum = run_step(state, objective, (batch, self._votes[self._get_vote()]))
                self.step += 1
                accumulator.add_step(self.step, metrics)
                advance(1, accumulator.summary)
                # All hosts must stop or save at the same step, so they read the summed votes of the previous step.
                decision = int(previous_vote_sum) if self._hosts.count > 1 else self._get_vote()
                previous_vote_sum = vote_sum
                if decision % _SAVE_VOTE:
                    break
                # The last step is saved after its validation, so that a resumed run never skips one.
                if decision and self.step < steps.stop:
                    accumulator.read_metrics()
                    self._save_checkpoint(state)
                    previous_vote_sum = int(vote_sum) % _SAVE_VOTE
        accumulator.read_metrics()
        accumulator.write_means()
        return state

    def _end_interval(self, state: TrainState) -> TrainState:
        """Validate and save. Scoring overlaps the next interval, unless the score can change or cancel it."""
        self._recorder.wait_for_jobs()
        jobs = [self._start_validation(state)] if self.step > self.timeline.warm_steps else []
        plateau_patience = self._config.optimizer.plateau_patience
        if plateau_patience or self.is_finished or self.step >= self.timeline.total_steps:
            self._recorder.run_jobs(jobs, in_background=False)
            jobs = []
        stale_count = self._stale_interval_count
        if plateau_patience and stale_count > 0 and stale_count % plateau_patience == 0:
            state = state.replace(rate_scale=state.rate_scale * _PLATEAU_FACTOR)
        self._save_checkpoint(state, *jobs)
        return state

    def _start_validation(self, state: TrainState) -> Callable[[], None]:
        """Run the model on the devices, and return the job that scores and records its output."""
        host_state = self._layout.fetch_tree(state.replace(optimizer_state=()))
        check_finite_weights(host_state)
        compute_result = self._task.validate_model(host_state.variables)
        return partial(self._recorder.record_validation, self.step, host_state.variables, compute_result)

    def _save_checkpoint(self, state: TrainState, *earlier_jobs: Callable[[], None]) -> None:
        if stream_state := self._task.batch_source.get_state(self.step):
            self._progress["stream"] = stream_state
        save_state = partial(self._recorder.save_state, self._layout.fetch_tree(state), dict(self._progress))
        # On a CPU, a background thread would only take time from the steps.
        self._recorder.run_jobs([*earlier_jobs, save_state], in_background=not is_cpu_backend())
        self._last_save_time = time.monotonic()
