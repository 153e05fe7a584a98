"""Each op in plain JAX. These define the results, and run on every backend that has no entry in `dispatch`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int

from caption_jax.ops.precision import get_matmul_precision
from caption_jax.ops.residuals import RematPolicy, apply_remat_policy

MASKED_SCORE = -1e9

ScanStep = Callable[[Any, Any, Any], tuple[Any, Any]]


def multiply_matrices(
    left: Float[Array, "*batch row inner"], right: Float[Array, "*batch inner column"]
) -> Float32[Array, "*batch row column"]:
    """Multiply matrices in the dtype of `right`.

    Args:
        left: `[..., row, inner]`, in any floating-point dtype.
        right: `[..., inner, column]`, in float32 or bfloat16.

    Returns:
        `[..., row, column]`, in float32.
    """
    return _multiply_mixed(left.astype(jnp.float32), right)


def accumulate_product(left: Array, right: Array) -> Array:
    """Round `left` to the dtype of `right`, and multiply with float32 accumulation."""
    precision = get_matmul_precision(right.dtype)
    return jnp.matmul(left.astype(right.dtype), right, precision=precision, preferred_element_type=jnp.float32)


def _differentiate_product(operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    # Autodiff would multiply by the float32 cotangent, at the rate of float32.
    left, right = operands
    cotangent = cotangent.astype(right.dtype)
    return accumulate_product(cotangent, right.mT), accumulate_product(left.mT, cotangent).astype(right.dtype)


_multiply_mixed = jax.custom_vjp(accumulate_product)
_multiply_mixed.defvjp(
    lambda left, right: (accumulate_product(left, right), (left.astype(right.dtype), right)), _differentiate_product
)


def multiply_transposed(
    rows: Float[Array, "row inner"], matrix: Float[Array, "column inner"]
) -> Float32[Array, "row column"]:
    """Compute `multiply_matrices(rows, matrix.T)`, for a frozen matrix that keeps the layout of its PyTorch file."""
    return multiply_matrices(rows, matrix.T)


def convolve_2d(
    maps: Float[Array, "image row column channel"], kernel: Float[Array, "size size channel width"], stride: int
) -> Float32[Array, "image _ _ width"]:
    """Convolve with zero padding of `size // 2`, in the dtype of `kernel`.

    Args:
        maps: `[image, row, column, channel]`.
        kernel: `[size, size, channel, width]`, with an odd `size`.
        stride: The stride along both spatial axes.

    Returns:
        `[image, ceil(row / stride), ceil(column / stride), width]`, in float32.
    """
    return lax.conv_general_dilated(
        maps.astype(kernel.dtype),
        kernel,
        (stride, stride),
        [(len(kernel) // 2,) * 2] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision=get_matmul_precision(kernel.dtype),
    ).astype(jnp.float32)


def pool_maxima(maps: Float[Array, "image row column channel"], size: int, stride: int) -> Float[Array, "image _ _ _"]:
    """Apply max pooling, with padding of `size // 2`, to the output of a ReLU.

    Args:
        maps: `[image, row, column, channel]`, with no negative value.
        size: The odd side of the window.
        stride: The stride along both spatial axes.

    Returns:
        `[image, ceil(row / stride), ceil(column / stride), channel]`.
    """
    return nn.max_pool(maps, (size, size), (stride, stride), [(size // 2,) * 2] * 2)


@jax.checkpoint
def compute_additive_scores(
    queries: Float[Array, "image caption width"],
    keys: Float[Array, "image region width"],
    direction: Float[Array, " width"],
) -> Float[Array, "image caption region"]:
    """Compute the additive attention score `direction . tanh(query + key)` of every query and key.

    The backward pass recomputes the hyperbolic tangent, so no `[image, caption, region, width]` array is stored.

    Args:
        queries: `[image, caption, width]`.
        keys: `[image, region, width]`.
        direction: `[width]`.

    Returns:
        `[image, caption, region]`.
    """
    return (jnp.tanh(queries[:, :, None] + keys[:, None]) * direction).sum(-1)


@jax.checkpoint
def compute_channel_scores(
    queries: Float[Array, "row width"],
    means: Float[Array, "row channel"],
    key: Float[Array, " width"],
    direction: Float[Array, " width"],
) -> Float[Array, "row channel"]:
    """Compute SCA-CNN's score `direction . tanh(mean * key + query)` of every channel.

    Args:
        queries: `[row, width]`.
        means: `[row, channel]`, the spatial mean of each channel.
        key: `[width]`.
        direction: `[width]`.

    Returns:
        `[row, channel]`.
    """
    return (jnp.tanh(queries[:, None] + means[..., None] * key) * direction).sum(-1)


def compute_log_softmax(logits: Float[Array, "*batch word"]) -> Float[Array, "*batch word"]:
    """Normalize logits over the vocabulary.

    Args:
        logits: `[..., word]`.

    Returns:
        Log-probabilities of the same shape.
    """
    return jax.nn.log_softmax(logits)


def select_top_k(
    values: Float[Array, "*batch word"], count: int
) -> tuple[Float[Array, "*batch k"], Int[Array, "*batch k"]]:
    """Select the largest values along the last axis. The order of ties depends on the backend.

    Args:
        values: `[..., word]`.
        count: The number of values to select.

    Returns:
        The values in descending order and their indices, both `[..., count]`.
    """
    if count == 1:
        return values.max(-1, keepdims=True), values.argmax(-1, keepdims=True)
    top_values, indices = lax.top_k(values, count)
    return top_values, indices


def scan_steps(step: ScanStep, constants: Any, state: Any, inputs: Any, remat_policy: RematPolicy = "nothing") -> Any:
    """Scan a recurrent step over the leading axis of `inputs`.

    Args:
        step: A function `(constants, state, input) -> (state, output)`.
        constants: The arrays that all steps read, such as weights.
        state: The initial state.
        inputs: A pytree of arrays shaped `[step, ...]`.
        remat_policy: Which intermediate values the backward pass recomputes.

    Returns:
        The outputs, stacked along a leading step axis.
    """
    return lax.scan(apply_remat_policy(partial(step, constants), remat_policy), state, inputs)[1]


def normalize_l2(vectors: Float[Array, "*shape"], axis: int = -1) -> Float[Array, "*shape"]:
    """Scale vectors to unit length. A zero vector stays zero, with a finite gradient.

    Args:
        vectors: An array of any shape.
        axis: The axis of each vector's components.

    Returns:
        An array of the same shape.
    """
    return vectors * jnp.expand_dims(lax.rsqrt((vectors**2).sum(axis) + 1e-20), axis)


def split_heads(items: Float[Array, "image item width"], head_count: int) -> Float[Array, "image head item depth"]:
    """Split the last axis into attention heads.

    Args:
        items: `[image, item, width]`.
        head_count: A divisor of `width`.

    Returns:
        `[image, head, item, width / head_count]`.
    """
    return items.reshape(*items.shape[:2], head_count, -1).swapaxes(1, 2)


def compute_attention(
    queries: Float[Array, "image query width"],
    keys: Float[Array, "image region width"],
    values: Float[Array, "image region width"],
    head_count: int,
    mask: Bool[Array, "image region"] | None = None,
    *,
    multiply: Callable[[Array, Array], Array] = multiply_matrices,
) -> Float32[Array, "image query width"]:
    """Compute multi-head attention, `softmax(Q K^T / sqrt(depth)) V`, in the dtype of `keys` and `values`.

    Args:
        queries: `[image, query, width]`.
        keys: `[image, region, width]`.
        values: `[image, region, width]`.
        head_count: A divisor of `width`.
        mask: `[image, region]`, true for the regions to attend to.
        multiply: The implementation of `multiply_matrices`.

    Returns:
        `[image, query, width]`, in float32.
    """
    query_heads, key_heads, value_heads = (split_heads(items, head_count) for items in (queries, keys, values))
    scores = multiply(query_heads * key_heads.shape[-1] ** -0.5, key_heads.mT)
    if mask is not None:
        scores = jnp.where(mask[:, None, None], scores, MASKED_SCORE)
    return multiply(jax.nn.softmax(scores), value_heads).swapaxes(1, 2).reshape(queries.shape)
