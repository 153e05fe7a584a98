"""Top-k over the vocabulary. XLA:CPU's is slow, so this one starts with an elementwise maximum of slices."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from caption_jax.ops import reference

_SLICE_COUNT = 16


def _compute_group_maxima(values: Float[Array, "row word"]) -> Float[Array, "row group"]:
    """Return the maximum of each group, where word `w` is in group `w % group_count`."""
    padded = jnp.pad(values, ((0, 0), (0, -values.shape[1] % _SLICE_COUNT)), constant_values=-jnp.inf)
    return functools.reduce(jnp.maximum, jnp.split(padded, _SLICE_COUNT, axis=1))


def select_top_k(values: Array, count: int) -> tuple[Array, Array]:
    """Implement `reference.select_top_k`. The largest values are all in the groups with the largest maxima."""
    if values.shape[-1] < 2 * _SLICE_COUNT * count:
        return reference.select_top_k(values, count)
    rows, shape = values.reshape(-1, values.shape[-1]), (*values.shape[:-1], count)
    maxima = _compute_group_maxima(rows)
    groups = lax.top_k(maxima, count)[1]
    words = (groups[:, None] + maxima.shape[1] * jnp.arange(_SLICE_COUNT)[:, None]).reshape(len(rows), -1)
    top_values, indices = lax.top_k(jnp.take_along_axis(rows, words, 1, mode="fill", fill_value=-jnp.inf), count)
    top_words = jnp.minimum(jnp.take_along_axis(words, indices, 1), rows.shape[1] - 1)
    return top_values.reshape(shape), top_words.reshape(shape)
