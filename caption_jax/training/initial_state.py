"""Creates a run's training state from its config."""

from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from caption_jax.common.errors import UserError, format_names
from caption_jax.encoders.encoder import TUNED_ENCODER_KEY
from caption_jax.training.objective_base import Objective
from caption_jax.training.optimizers import build_optimizer
from caption_jax.training.step import TrainState


def create_train_state(
    config: ConfigDict,
    variables: dict[str, Any],
    objective: Objective,
    frozen: Sequence[str],
    steps_per_epoch: int,
    total_steps: int,
) -> TrainState:
    """Create the optimizer and the state at step 0.

    Args:
        config: The run's config.
        variables: The initial variables.
        objective: The loss to minimize.
        frozen: The paths of the submodules that are not trained.
        steps_per_epoch: The number of steps in an epoch.
        total_steps: The number of steps in the run.

    Returns:
        The state.

    Raises:
        UserError: `config.frozen` names a submodule that the model does not have.
    """
    # A one-layer SCA-CNN has no tail, so that name is always allowed.
    if unknown := set(config.frozen) - {*variables["params"], "tail"}:
        raise UserError(
            f"frozen contains {format_names(unknown)}, which the model does not have. "
            f"Choose from {format_names(variables['params'], 30)}."
        )
    is_fine_tuning = config.stage == "finetune"
    encoder_rate = config.finetune.learning_rate if is_fine_tuning else None
    optimizer = build_optimizer(config.optimizer, steps_per_epoch, total_steps, encoder_rate)
    frozen = frozen if is_fine_tuning else (*frozen, TUNED_ENCODER_KEY)
    return TrainState.create(variables, optimizer, objective, config.seed, frozen, config.get("microbatches", 1))
