"""Rematerialization: which intermediate values of a recurrent step the backward pass stores."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array

RematPolicy = Literal["nothing", "unsaved", "everything"]
"""What the backward pass recomputes. `unsaved` is every value that is not marked with `save_residual`."""

RESIDUAL_NAME = "residual"


def apply_remat_policy(body: Callable[..., Any], remat_policy: RematPolicy) -> Callable[..., Any]:
    """Wrap the body of a scan in `jax.checkpoint`, if the policy recomputes anything.

    Args:
        body: The scan's body.
        remat_policy: What the backward pass recomputes.

    Returns:
        A function with the signature of `body`.
    """
    if remat_policy == "nothing":
        return body
    policy = jax.checkpoint_policies.save_only_these_names(RESIDUAL_NAME) if remat_policy == "unsaved" else None
    return jax.checkpoint(body, prevent_cse=False, policy=policy)


def _name_residual(values: Array) -> Array:
    if values.itemsize > 2:
        return checkpoint_name(values, RESIDUAL_NAME)
    # As integers, because XLA:CPU converts bfloat16 to float32 to stack it.
    bits = lax.bitcast_convert_type(values, jnp.dtype(f"uint{8 * values.itemsize}"))
    return lax.bitcast_convert_type(checkpoint_name(bits, RESIDUAL_NAME), values.dtype)


@jax.custom_jvp
def save_residual(values: Array) -> Array:
    """Mark an expensive value, which the policy `unsaved` stores for the backward pass.

    Args:
        values: An intermediate value of a recurrent step.

    Returns:
        `values`, unchanged.
    """
    return values


save_residual.defjvp(lambda values, tangents: (_name_residual(values[0]), tangents[0]))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def save_relu_residual(values: Array, dtype: DTypeLike) -> Array:
    """Apply a ReLU and save its output. The gradient needs only that output, so the layer below is not recomputed.

    Args:
        values: The pre-activations.
        dtype: The dtype in which the output is stored.

    Returns:
        `relu(values)` in `dtype`.
    """
    return jax.nn.relu(values).astype(dtype)


@save_relu_residual.defjvp
def _differentiate_relu(dtype: DTypeLike, values: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    result = _name_residual(save_relu_residual(*values, dtype))
    return result, jnp.where(result > 0, *tangents, 0).astype(dtype)
