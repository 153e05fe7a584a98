"""The training state, and the training step that all models and backends share."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct, traverse_util
from jax import lax
from jaxtyping import Array, Float, Int

from caption_jax.runtime.mesh import DATA_AXIS
from caption_jax.training.objective_base import Metrics, Objective, Total


class TrainState(struct.PyTreeNode):
    """The state that a checkpoint stores. Variables are flattened to paths such as `params/logits/kernel`.

    Attributes:
        step: The number of completed steps.
        seed: The seed from which each step's random key is derived, so that resuming needs no stored key.
        params: The trainable parameters.
        frozen: All other variables: frozen parameters, statistics and constants.
        optimizer_state: The Optax state.
        objective_state: The state of the objective, such as a REINFORCE baseline.
        rate_scale: A factor of the learning rate, which is reduced when the validation score plateaus.
        optimizer: The Optax optimizer. It is static, and is not stored.
        microbatches: The number of parts in which each device processes its batch, accumulating their gradients. It is
            static, and is not stored.
    """

    step: Int[Array, ""]
    seed: Int[Array, ""]
    params: dict[str, Array]
    frozen: dict[str, Array]
    optimizer_state: Any
    objective_state: dict[str, Array]
    rate_scale: Float[Array, ""]
    optimizer: optax.GradientTransformation = struct.field(pytree_node=False)
    microbatches: int = struct.field(pytree_node=False, default=1)

    @classmethod
    def create(
        cls,
        variables: Any,
        optimizer: optax.GradientTransformation,
        objective: Objective,
        seed: Any = 0,
        frozen: Sequence[str] = (),
        microbatches: int = 1,
    ) -> "TrainState":
        """Create the state at step 0.

        Args:
            variables: The model's Flax variable collections.
            optimizer: An Optax optimizer.
            objective: Supplies the initial objective state.
            seed: The seed of dropout and sampling.
            frozen: The paths of the submodules that are not trained, such as `decoder/logits`.
            microbatches: The number of gradient accumulation steps. It must divide the batch size of a device.

        Returns:
            The initial state.
        """
        flat_variables = traverse_util.flatten_dict(variables, sep="/")
        frozen_prefixes = tuple(f"params/{name}/" for name in frozen)
        params = {
            path: leaf
            for path, leaf in flat_variables.items()
            if path.startswith("params/") and not f"{path}/".startswith(frozen_prefixes)
        }
        return cls(
            step=jnp.zeros((), jnp.int32),
            seed=jnp.asarray(seed, jnp.int32),
            params=params,
            frozen={path: leaf for path, leaf in flat_variables.items() if path not in params},
            optimizer_state=optimizer.init(params),
            objective_state=objective.initial_state(),
            rate_scale=jnp.ones(()),
            optimizer=optimizer,
            microbatches=microbatches,
        )

    @property
    def variables(self) -> dict[str, Any]:
        """All variables, as nested Flax collections."""
        return traverse_util.unflatten_dict(self.params | self.frozen, sep="/")


def compute_global_gradients(state: TrainState, objective: Objective, batch: Any) -> tuple[dict[str, Array], Metrics]:
    """Compute the gradient of the mean loss over the batches of all devices on the axis `"data"`.

    Args:
        state: The replicated training state.
        objective: The loss to minimize.
        batch: This device's batch.

    Returns:
        The gradient of each of `state.params`, and the metrics summed over devices.
    """
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(state.seed), state.step), lax.axis_index(DATA_AXIS))

    def compute_device_loss(params: dict[str, Array]) -> tuple[Array, Metrics]:
        loss, metrics = objective(state.replace(params=params).variables, batch, key, state.objective_state)
        return Total(loss.total, lax.psum(loss.count, DATA_AXIS)).mean(), metrics

    if state.microbatches == 1:
        result = jax.grad(compute_device_loss, has_aux=True)(state.params)
    else:
        result = _accumulate_gradients(state, objective, batch, key)
    return result if lax.axis_size(DATA_AXIS) == 1 else lax.psum(result, DATA_AXIS)


def _accumulate_gradients(
    state: TrainState, objective: Objective, batch: Any, key: Array
) -> tuple[dict[str, Array], Metrics]:
    """Compute this device's gradient over microbatches, and divide by the global count after the last one."""

    def compute_total_loss(params: dict[str, Array], microbatch: Any, key: Array) -> tuple[Array, tuple[Any, Metrics]]:
        loss, metrics = objective(state.replace(params=params).variables, microbatch, key, state.objective_state)
        return loss.total, (loss.count, metrics)

    def add_gradients(gradient_sums: dict[str, Array], inputs: Any) -> tuple[dict[str, Array], Any]:
        gradients, counts_and_metrics = jax.grad(compute_total_loss, has_aux=True)(state.params, *inputs)
        return optax.tree.add(gradient_sums, gradients), counts_and_metrics

    microbatches = jax.tree.map(lambda leaf: leaf.reshape(state.microbatches, -1, *leaf.shape[1:]), batch)
    keys = jax.random.split(key, state.microbatches)
    gradient_sums, counts_and_metrics = lax.scan(
        add_gradients, optax.tree.zeros_like(state.params), (microbatches, keys)
    )
    count, metrics = jax.tree.map(lambda leaf: leaf.sum(0), counts_and_metrics)
    return optax.tree.scale(Total(1, lax.psum(count, DATA_AXIS)).mean(), gradient_sums), metrics


def train_step(state: TrainState, objective: Objective, batch: Any) -> tuple[TrainState, Metrics]:
    """Run one optimizer step on one device of a data-parallel group.

    Map it with `DeviceMesh.map_step` or with `jax.pmap(train_step, axis_name="data")`.

    Args:
        state: The replicated training state.
        objective: The loss to minimize.
        batch: This device's batch.

    Returns:
        The new state, and the metrics summed over devices, including `gradient_norm`.
    """
    return apply_gradients(state, objective, *compute_global_gradients(state, objective, batch))


def apply_gradients(
    state: TrainState, objective: Objective, gradients: dict[str, Array], metrics: Metrics
) -> tuple[TrainState, Metrics]:
    """Finish `train_step`, given the `gradients` and `metrics` of `compute_global_gradients`. It uses no collective."""
    updates, optimizer_state = state.optimizer.update(gradients, state.optimizer_state, state.params)
    statistics = {path: metrics.pop(path).mean() for path in state.frozen if path in metrics}
    new_state = state.replace(
        frozen=state.frozen | statistics,
        step=state.step + 1,
        params=jax.tree.map(lambda value, update: value + state.rate_scale * update, state.params, updates),
        optimizer_state=optimizer_state,
        objective_state=objective.next_state(state.objective_state, metrics),
    )
    return new_state, metrics | {"gradient_norm": Total(optax.tree.norm(gradients), 1)}
