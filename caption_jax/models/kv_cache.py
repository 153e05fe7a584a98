"""Causal self-attention, in parallel for teacher forcing and with a key-value cache for decoding."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from caption_jax import ops

# The keys and values that all captions of an image share, as `prepare_keys_and_values` returns them.
Prefix = tuple[Float[Array, "image head depth prefix"], Float[Array, "image head prefix depth"]]


def _attend_with_mask(
    queries: Float[Array, "image caption step width"],
    keys: Float[Array, "image caption head key depth"],
    values: Float[Array, "image caption head key depth"],
    mask: Bool[Array, "step key"],
    prefix: Prefix | None,
) -> tuple[Float[Array, "image caption step width"], Float[Array, "image caption step prefix"]]:
    """Return the attended values, and the mean weights of the prefix. Consecutive query heads can share a key head."""
    image_count, caption_count, head_count, key_count, depth = keys.shape
    grouped = queries.reshape(*queries.shape[:3], head_count, -1, depth).swapaxes(2, 3) * depth**-0.5
    rows = grouped.reshape(*keys.shape[:3], -1, depth)

    def multiply_prefix(rows: Array, matrices: Array) -> Array:
        product = ops.multiply_matrices(rows.swapaxes(1, 2).reshape(*matrices.shape[:2], -1, rows.shape[-1]), matrices)
        return product.reshape(image_count, head_count, caption_count, rows.shape[3], -1).swapaxes(1, 2)

    scores = jnp.where(mask.repeat(grouped.shape[4], axis=0), ops.multiply_matrices(rows, keys.mT), ops.MASKED_SCORE)
    weights = jax.nn.softmax(jnp.concatenate([scores, multiply_prefix(rows, prefix[0])], -1) if prefix else scores)
    attended, prefix_weights = ops.multiply_matrices(weights[..., :key_count], values), weights[..., key_count:]
    if prefix:
        attended += multiply_prefix(prefix_weights, prefix[1])
    prefix_weights = prefix_weights.reshape(*grouped.shape[:5], prefix_weights.shape[-1]).mean((2, 4))
    return attended.reshape(grouped.shape).swapaxes(2, 3).reshape(queries.shape), prefix_weights


def attend_causally(
    queries: Float[Array, "step image caption width"],
    keys: Float[Array, "step image caption width"],
    values: Float[Array, "step image caption width"],
    head_count: int,
) -> Float[Array, "step image caption width"]:
    """Attend from every step to itself and all earlier steps, in the dtype of `keys` and `values`.

    Args:
        queries: `[step, image, caption, width]`.
        keys: `[step, image, caption, width]`.
        values: `[step, image, caption, width]`.
        head_count: A divisor of `width`.

    Returns:
        `[step, image, caption, width]`, which equals the results of `KVCache.attend` for each step.
    """
    return attend_causally_with_prefix(queries, keys, values, head_count, None)[0]


def attend_causally_with_prefix(
    queries: Float[Array, "step image caption width"],
    keys: Float[Array, "step image caption key_width"],
    values: Float[Array, "step image caption key_width"],
    head_count: int,
    prefix: Prefix | None,
) -> tuple[Float[Array, "step image caption width"], Float[Array, "step image caption prefix"]]:
    """Attend as `attend_causally` does, and also to the tokens that precede every caption of an image.

    Args:
        queries: `[step, image, caption, width]`. In grouped-query attention, `width` is a multiple of `key_width`.
        keys: `[step, image, caption, key_width]`.
        values: `[step, image, caption, key_width]`.
        head_count: The number of heads of the keys.
        prefix: The keys and values of those tokens, from `prepare_keys_and_values`, or `None`.

    Returns:
        The result, `[step, image, caption, width]`, and the mean weights of the prefix over the heads.
    """
    key_heads, value_heads = (
        jnp.moveaxis(array.reshape(*array.shape[:3], head_count, -1), 0, 3) for array in (keys, values)
    )
    mask = jnp.tri(len(queries), dtype=bool)
    attended, weights = _attend_with_mask(jnp.moveaxis(queries, 0, 2), key_heads, value_heads, mask, prefix)
    return jnp.moveaxis(attended, 2, 0), jnp.moveaxis(weights, 2, 0)


class KVCache(struct.PyTreeNode):
    """The keys and values of one self-attention layer. As part of a captioner's state, it follows the beams.

    Attributes:
        keys: `[image, caption, head, step, depth]`.
        values: `[image, caption, head, step, depth]`.
        lengths: `[image, caption]`, the number of filled steps, which is the same for all captions.
    """

    keys: Float[Array, "image caption head step depth"]
    values: Float[Array, "image caption head step depth"]
    lengths: Int[Array, "image caption"]

    @classmethod
    def create(
        cls, batch_shape: tuple[int, int], max_length: int, width: int, head_count: int, dtype: DTypeLike
    ) -> "KVCache":
        """Allocate an empty cache.

        Args:
            batch_shape: The numbers of images and of captions per image.
            max_length: The number of steps that will run.
            width: The width of the keys and of the values.
            head_count: A divisor of `width`.
            dtype: The dtype in which attention multiplies matrices.

        Returns:
            The cache.
        """
        zeros = jnp.zeros((*batch_shape, head_count, max_length, width // head_count), dtype)
        return cls(zeros, zeros, jnp.zeros(batch_shape, jnp.int32))

    @property
    def position(self) -> Int[Array, ""]:
        """The index of the next step."""
        return self.lengths[0, 0]

    def attend(
        self,
        queries: Float[Array, "image caption width"],
        keys: Float[Array, "image caption width"],
        values: Float[Array, "image caption width"],
    ) -> tuple[Float[Array, "image caption width"], "KVCache"]:
        """Append one step, and attend to all steps so far.

        Args:
            queries: `[image, caption, width]`.
            keys: `[image, caption, width]`.
            values: `[image, caption, width]`.

        Returns:
            The result, `[image, caption, width]`, and the extended cache.
        """
        cache = self.append_step(keys, values)
        return cache.attend_with_prefix(queries, None)[0], cache

    def append_step(
        self, keys: Float[Array, "image caption ..."], values: Float[Array, "image caption ..."]
    ) -> "KVCache":
        """Return the cache with the `keys` and `values` of one more step, each `[image, caption, width]`."""
        step_shape = (*self.keys.shape[:3], 1, -1)
        all_keys, all_values = (
            lax.dynamic_update_slice_in_dim(cached, new.reshape(step_shape).astype(cached.dtype), self.position, 3)
            for cached, new in ((self.keys, keys), (self.values, values))
        )
        return KVCache(all_keys, all_values, self.lengths + 1)

    def attend_with_prefix(
        self, queries: Float[Array, "image caption width"], prefix: Prefix | None
    ) -> tuple[Float[Array, "image caption width"], Float[Array, "image caption prefix"]]:
        """Attend to the filled steps and to `prefix`, as one step of `attend_causally_with_prefix` does."""
        mask = jnp.arange(self.keys.shape[3])[None] < self.position
        attended, weights = _attend_with_mask(queries[:, :, None], self.keys, self.values, mask, prefix)
        return attended[:, :, 0], weights[:, :, 0]

    def select_heads(self, start: Int[Array, ""], count: int) -> "KVCache":
        """Return the cache of `count` heads from `start`, such as one layer's part of a cache for all layers."""
        keys, values = (lax.dynamic_slice_in_dim(array, start, count, 2) for array in (self.keys, self.values))
        return KVCache(keys, values, self.lengths)
