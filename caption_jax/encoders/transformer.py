"""The pre-norm Transformer stack of ViT, DINOv2 and both SigLIP towers."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from caption_jax.encoders.layers import Attention, apply_feed_forward, apply_layer_norm


def _apply_swiglu(values: Array) -> Array:
    gates, inputs = jnp.split(values, 2, axis=-1)
    return nn.silu(gates) * inputs


# The keys are the values of `hidden_act` in a Hugging Face config, and DINOv2's gated unit.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": partial(nn.gelu, approximate=False),
    "gelu_new": nn.gelu,
    "gelu_pytorch_tanh": nn.gelu,
    "quick_gelu": lambda values: values * nn.sigmoid(1.702 * values),
    "relu": nn.relu,
    "swiglu": _apply_swiglu,
}


class StackConfig(NamedTuple):
    """The dimensions of a stack. The defaults are those of SigLIP's base model.

    Attributes:
        width: The width of the states.
        hidden_width: The output width of the first feed-forward layer.
        head_count: The number of attention heads.
        layer_count: The number of blocks.
        activation: A key of `ACTIVATIONS`.
        epsilon: The constant of layer normalization.
    """

    width: int = 768
    hidden_width: int = 3072
    head_count: int = 12
    layer_count: int = 12
    activation: str = "gelu_pytorch_tanh"
    epsilon: float = 1e-6

    def apply_feed_forward(self, inputs: Float[Array, "*batch width"], norm_name: str) -> Float[Array, "*batch width"]:
        """Apply a residual feed-forward sublayer, adding its submodules to the calling compact module."""
        normalized = apply_layer_norm(inputs, norm_name, self.epsilon)
        return inputs + apply_feed_forward(normalized, self.hidden_width, ACTIVATIONS[self.activation])


class _Block(nn.Module):
    config: StackConfig
    precision: jnp.dtype

    @nn.compact
    def __call__(self, tokens: Float[Array, "item token width"]) -> Float[Array, "item token width"]:
        normalized = apply_layer_norm(tokens, "layer_norm1", self.config.epsilon)
        attention = Attention(self.config.head_count, self.precision, name="self_attn")
        return self.config.apply_feed_forward(tokens + attention(normalized, normalized, normalized), "layer_norm2")


def apply_stack(
    tower: nn.Module, tokens: Float[Array, "item token width"], config: StackConfig, precision: jnp.dtype
) -> Float[Array, "item token width"]:
    """Apply the blocks and the final normalization.

    Args:
        tower: The calling compact module, which gets the submodules `layers.N` and `post_layernorm`.
        tokens: `[item, token, width]`, with their position embeddings.
        config: The dimensions.
        precision: The dtype of attention keys and values.

    Returns:
        `[item, token, width]`.
    """
    # One jitted function serves all layers, so the block is traced once.
    apply_block = jax.jit(_Block(config, precision, parent=None).apply)
    for name in (f"layers.{index}" for index in range(config.layer_count)):
        if tower.is_initializing():
            tokens = _Block(config, precision, name=name)(tokens)
        else:
            tokens = apply_block({"params": tower.get_variable("params", name)}, tokens)
    return apply_layer_norm(tokens, "post_layernorm", config.epsilon)
