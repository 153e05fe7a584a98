"""The training step of the loop, compiled for all devices with a replicated or a sharded state."""

from typing import Any

from jax import lax

from caption_jax.runtime.compilation import compile_function
from caption_jax.runtime.mesh import DATA_AXIS
from caption_jax.runtime.state_layout import StateLayout
from caption_jax.training.metrics_accumulator import PackedMetrics, pack_metrics
from caption_jax.training.objective_base import Objective
from caption_jax.training.step import TrainState, apply_gradients, compute_global_gradients, train_step


def _run_replicated_step(state: TrainState, objective: Objective, inputs: Any) -> tuple[TrainState, PackedMetrics, Any]:
    batch, votes = inputs
    state, metrics = train_step(state, objective, batch)
    return state, pack_metrics(metrics), lax.psum(votes.sum(), DATA_AXIS)


def _compute_gradients(state: TrainState, objective: Objective, inputs: Any) -> tuple[Any, ...]:
    batch, votes = inputs
    return *compute_global_gradients(state, objective, batch), lax.psum(votes.sum(), DATA_AXIS)


def compile_step(layout: StateLayout, has_large_matrices: bool = False) -> Any:
    """Compile a step that also sums one vote per device, so that all hosts can stop or save at the same step.

    Args:
        layout: The layout of the state. A sharded one is gathered for the gradient, and each device updates its shards.
        has_large_matrices: As for `compile_function`.

    Returns:
        A jitted function `(state, objective, (batch, votes)) -> (state, packed metrics, vote sum)`. It donates the
        state. The batch and the votes, `[device]`, are sharded.
    """
    if not layout.is_sharded:
        return layout.mesh.map_step(_run_replicated_step, has_large_matrices)
    compute_gradients = layout.mesh.shard_step(_compute_gradients)

    def run_sharded_step(state: TrainState, objective: Objective, inputs: Any) -> tuple[TrainState, PackedMetrics, Any]:
        gradients, metrics, vote_sum = compute_gradients(state.replace(optimizer_state=()), objective, inputs)
        # The update is outside `shard_map`, so that clipping sees the norm of the whole gradient.
        state, metrics = apply_gradients(state, objective, layout.constrain_tree(gradients), metrics)
        return layout.constrain_tree(state), pack_metrics(metrics), vote_sum

    return compile_function(run_sharded_step, has_large_matrices, donate_argnums=0)
