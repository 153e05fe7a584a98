"""The image and text towers of SigLIP (Zhai et al., ICCV 2023)."""

from pathlib import Path

import numpy as np
from flax import linen as nn
from jaxtyping import Array, Bool, Float, Int

from caption_jax.encoders.layers import Attention, flatten_grid
from caption_jax.encoders.network import TextNetwork
from caption_jax.encoders.transformer import StackConfig, apply_stack
from caption_jax.encoders.vision_transformer import VisionTransformer, pool_patches
from caption_jax.encoders.weights import Checkpoint, Parameters
from caption_jax.models.layers import Dense, Embedding

_VOCAB_SIZE = 32_000
_TEXT_LENGTH = 64
_TEXT_STACK = StackConfig()


def read_stack(checkpoint: Checkpoint, final_norm_name: str, layer_count: int) -> Parameters:
    """Read a tower's position embeddings, its `layer_count` blocks, and the normalization `final_norm_name`."""
    parameters: Parameters = {
        "positions": checkpoint["embeddings.position_embedding.weight"],
        "post_layernorm": checkpoint.read_layer_norm(final_norm_name),
    }
    for index in range(layer_count):
        layer = f"encoder.layers.{index}"
        parameters[f"layers.{index}"] = {
            "self_attn": checkpoint.read_attention(f"{layer}.self_attn"),
            **{norm: checkpoint.read_layer_norm(f"{layer}.{norm}") for norm in ("layer_norm1", "layer_norm2")},
            **checkpoint.read_feed_forward(f"{layer}.mlp"),
        }
    return parameters


class SigLIP(VisionTransformer):
    """The image tower of SigLIP or SigLIP 2. `pooled` is the attention-pooled image embedding."""

    @nn.compact
    def __call__(self, pixels: Float[Array, "image row column 3"]) -> dict[str, Array]:
        """Implement `Network.__call__`."""
        patches = self.embed_patches(pixels)
        tokens = apply_stack(self, flatten_grid(patches), self.stack, pixels.dtype)
        probe = self.param("probe", nn.initializers.normal(), (1, 1, self.stack.width)).repeat(len(tokens), axis=0)
        pooled = Attention(self.stack.head_count, pixels.dtype, name="head")(probe, tokens, tokens)[:, 0]
        return {
            "regions": pool_patches(tokens.reshape(patches.shape)),
            "pooled": self.stack.apply_feed_forward(pooled, "head_layernorm"),
        }

    @nn.nowrap
    def read_weights(self, path: Path) -> Parameters:
        """Implement `Network.read_weights`."""
        checkpoint = Checkpoint(path, lambda name: name.removeprefix("vision_model."))
        projections = (np.split(checkpoint[f"head.attention.in_proj_{part}"], 3) for part in ("weight", "bias"))
        head = {
            name: {"kernel": weight.T, "bias": bias}
            for name, weight, bias in zip(("q_proj", "k_proj", "v_proj"), *projections, strict=True)
        }
        return read_stack(checkpoint, "post_layernorm", self.stack.layer_count) | {
            "patches": checkpoint.read_dense("embeddings.patch_embedding"),
            "probe": checkpoint["head.probe"],
            "head": head | {"out_proj": checkpoint.read_dense("head.attention.out_proj")},
            "head_layernorm": checkpoint.read_layer_norm("head.layernorm"),
            **checkpoint.read_feed_forward("head.mlp"),
        }


class SigLIPText(TextNetwork):
    """SigLIP's text tower.

    It was trained on 64 positions without a mask, and computes `pooled` from the last position. Every input must
    therefore be padded to 64 tokens.
    """

    outputs = ("regions", "pooled")
    fixed_length = _TEXT_LENGTH
    padding_id = 1

    @nn.compact
    def __call__(self, token_ids: Int[Array, "text token"], mask: Bool[Array, "text token"]) -> dict[str, Array]:
        """Implement `TextNetwork.__call__`, ignoring `mask`."""
        states = Embedding(_VOCAB_SIZE, _TEXT_STACK.width, 0.02, name="pieces")(token_ids)
        states += self.param("positions", nn.initializers.normal(), states.shape[1:])
        states = apply_stack(self, states, _TEXT_STACK, self.precision)
        return {"regions": states, "pooled": Dense(_TEXT_STACK.width, name="head")(states[:, -1])}

    @nn.nowrap
    def read_weights(self, path: Path) -> Parameters:
        """Implement `TextNetwork.read_weights`."""
        checkpoint = Checkpoint(path, lambda name: name.removeprefix("text_model."))
        return read_stack(checkpoint, "final_layer_norm", _TEXT_STACK.layer_count) | {
            "pieces": {"table": checkpoint["embeddings.token_embedding.weight"]},
            "head": checkpoint.read_dense("head"),
        }
