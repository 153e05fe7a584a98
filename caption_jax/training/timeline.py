"""The steps at which a run validates, leaves its warm-up objective and ends."""

from dataclasses import dataclass

from ml_collections import ConfigDict


@dataclass(frozen=True)
class Timeline:
    """A run's length, divided into intervals that each end with a validation. By default, an interval is an epoch.

    Attributes:
        steps_per_epoch: The number of steps in an epoch.
        total_steps: The number of steps in the run.
        interval_steps: The number of steps in an interval. The last one can be shorter.
        warm_steps: The number of initial steps that use the warm-up objective and are not validated.
        is_in_steps: Whether messages count steps instead of epochs.
    """

    steps_per_epoch: int
    total_steps: int
    interval_steps: int
    warm_steps: int
    is_in_steps: bool

    @classmethod
    def from_config(cls, config: ConfigDict, steps_per_epoch: int, warm_epochs: int) -> "Timeline":
        """Resolve `epochs`, `train_steps` and `eval_every_steps`. The last epoch is never one of the `warm_epochs`."""
        total_steps = config.train_steps or config.epochs * steps_per_epoch
        warm_steps = min(warm_epochs, (total_steps - 1) // steps_per_epoch) * steps_per_epoch
        is_in_steps = bool(config.train_steps or config.eval_every_steps)
        return cls(steps_per_epoch, total_steps, config.eval_every_steps or steps_per_epoch, warm_steps, is_in_steps)

    def count_intervals(self, step: int) -> int:
        """Return the number of intervals that are complete after `step` steps."""
        return -(-step // self.interval_steps) if step == self.total_steps else step // self.interval_steps

    def find_next_boundary(self, step: int) -> int:
        """Return the first step count above `step` at which an interval, the warm-up or the run ends."""
        interval_end = (step // self.interval_steps + 1) * self.interval_steps
        return min(boundary for boundary in (interval_end, self.warm_steps, self.total_steps) if boundary > step)

    def count_epochs(self, step: int) -> int | float:
        """Return `step` in epochs, as an integer at the end of an epoch."""
        return round(step / self.steps_per_epoch, 3) if step % self.steps_per_epoch else step // self.steps_per_epoch

    def format_position(self, step: int, with_total: bool = False) -> str:
        """Return a label such as `Epoch 3`, `Epoch 3/10` or `Step 500`."""
        unit, size = ("Step", 1) if self.is_in_steps else ("Epoch", self.steps_per_epoch)
        return f"{unit} {step // size}" + (f"/{self.total_steps // size}" if with_total else "")
