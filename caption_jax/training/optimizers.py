"""Builds the optimizer and the learning rate schedule from a config's `optimizer` section."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from caption_jax.encoders.encoder import TUNED_ENCODER_KEY

_UPDATE_RULES = {
    "adam": optax.scale_by_adam(),
    # Show, Attend and Tell's RMSProp is centered and has momentum.
    "rmsprop": optax.chain(optax.scale_by_stddev(decay=0.95, eps=1e-4), optax.trace(0.9)),
    "adadelta": optax.scale_by_adadelta(rho=0.95, eps=1e-6),
}


def build_schedule(settings: Any, steps_per_epoch: int, total_steps: int) -> optax.Schedule:
    """Create the learning rate schedule: a linear warm-up multiplied by the configured decay.

    Args:
        settings: The config's `optimizer` section. The warm-up is limited to a quarter of all steps.
        steps_per_epoch: The number of steps in an epoch.
        total_steps: The number of steps in the run.

    Returns:
        A function from the step to the learning rate.
    """
    warmup_steps = min(settings.warmup_steps, total_steps // 4)
    decay = {
        "constant": lambda: optax.constant_schedule(1.0),
        "linear": lambda: optax.linear_schedule(1.0, 0.0, total_steps - warmup_steps, warmup_steps),
        "cosine": lambda: optax.cosine_decay_schedule(1.0, total_steps),
        "staircase": lambda: optax.exponential_decay(
            1.0, settings.decay_every * steps_per_epoch, settings.decay_factor, staircase=True
        ),
    }[settings.schedule]()
    return lambda step: settings.learning_rate * jnp.minimum((step + 1) / max(warmup_steps, 1), 1) * decay(step)


def _clip_by_global_norm(max_norm: float) -> optax.GradientTransformation:
    """Clip with one multiplication, which fuses into the update. Optax's version needs a separate pass."""
    return optax.stateless(
        lambda tree, _: optax.tree.scale(max_norm / jnp.maximum(optax.tree.norm(tree), max_norm), tree)
    )


def build_optimizer(
    settings: Any, steps_per_epoch: int, total_steps: int, encoder_rate: float | None = None
) -> optax.GradientTransformation:
    """Chain the L2 penalty, gradient clipping, the update rule, weight decay and the schedule.

    Args:
        settings: The config's `optimizer` section.
        steps_per_epoch: The number of steps in an epoch.
        total_steps: The number of steps in the run.
        encoder_rate: The learning rate of fine-tuned encoder layers, which follows the same schedule.

    Returns:
        An optimizer for the flat parameters of `TrainState`.
    """

    def mask_encoder_layers(params: Any) -> Any:
        return {path: path.startswith(f"params/{TUNED_ENCODER_KEY}/") for path in params}

    def mask_matrices(params: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf.ndim > 1, params)

    transforms = [
        (settings.l2, optax.add_decayed_weights(2 * settings.l2)),
        (settings.clip_value, optax.clip(settings.clip_value)),
        (settings.clip_norm, _clip_by_global_norm(settings.clip_norm)),
        (True, _UPDATE_RULES[settings.name]),
        (settings.weight_decay, optax.add_decayed_weights(settings.weight_decay, mask_matrices)),
        (True, optax.scale_by_learning_rate(build_schedule(settings, steps_per_epoch, total_steps))),
    ]
    if encoder_rate is not None:
        transforms.append((True, optax.masked(optax.scale(encoder_rate / settings.learning_rate), mask_encoder_layers)))
    return optax.chain(*(transform for is_enabled, transform in transforms if is_enabled))
