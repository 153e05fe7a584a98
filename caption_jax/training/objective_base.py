"""The interface of training objectives: pure functions that return a loss and metrics as totals with counts."""

import dataclasses
from typing import Any, NamedTuple

from flax import struct
from jaxtyping import Array, Key


def create_static_field(default: Any = dataclasses.MISSING) -> Any:
    """Declare a dataclass field that is static under `jax.jit`.

    Args:
        default: The default value, if there is one.

    Returns:
        A field that is not a pytree leaf.
    """
    return struct.field(pytree_node=False, default=default)


class Total(NamedTuple):
    """A sum and its count. Both are added over devices and steps, and divided only at the end.

    Attributes:
        total: The sum of the values.
        count: The number of values.
    """

    total: Any
    count: Any

    def mean(self) -> Any:
        """Return `total / count`, or `total` if the count is 0."""
        return self.total / (self.count + (self.count == 0))


Metrics = dict[str, Total]


class Objective(struct.PyTreeNode):
    """A loss with a small state. It is a pytree, so that large tables are arguments of the step and not constants.

    Attributes:
        rematerialize: Whether the backward pass recomputes activations instead of storing them.
    """

    rematerialize: bool = struct.field(pytree_node=False, default=False, kw_only=True)

    @property
    def has_large_matrices(self) -> bool:
        """Whether large matrix multiplications, and not recurrent steps, take most of the time."""
        return False

    def initial_state(self) -> dict[str, Array]:
        """Return the objective's state before the first step."""
        return {}

    def __call__(
        self, variables: Any, batch: Any, key: Key[Array, ""], state: dict[str, Array]
    ) -> tuple[Total, Metrics]:
        """Compute the loss of one device's batch.

        Args:
            variables: The model's variables.
            batch: The batch, with a leading image axis.
            key: A random key that is unique to the step and device.
            state: The objective's state.

        Returns:
            The loss to differentiate, and the metrics to log, which must include `"loss"`. A metric whose name is the
            path of a non-trainable variable, such as a batch statistic, becomes that variable's new value.
        """
        raise NotImplementedError

    def next_state(self, state: dict[str, Array], metrics: Metrics) -> dict[str, Array]:
        """Update the objective's state after a step.

        Args:
            state: The state before the step.
            metrics: The step's metrics, summed over all devices.

        Returns:
            The new state.
        """
        return state
