"""The vision tower of SmolVLM (Marafioti et al., 2025), with the projection into its language model's embeddings."""

from pathlib import Path

import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float

from caption_jax.encoders.layers import flatten_grid
from caption_jax.encoders.pixels import extract_patches
from caption_jax.encoders.siglip import read_stack
from caption_jax.encoders.transformer import apply_stack
from caption_jax.encoders.vision_transformer import VisionTransformer
from caption_jax.encoders.weights import Checkpoint, Parameters
from caption_jax.models.layers import Dense


class SmolVLMVision(VisionTransformer):
    """A SigLIP tower that reads the whole image as one tile. `regions` are the language model's image tokens.

    Attributes:
        block_size: The number of patches along each side of the block that forms one token.
        token_width: The width of the language model.
    """

    block_size: int = 4
    token_width: int = 576

    outputs = ("regions",)

    @nn.nowrap
    def resize_positions(self, positions: Float[Array, "row column width"], size: int) -> Float[Array, "size size _"]:
        """Select the embedding of the cell in which each patch starts."""
        indices = np.arange(size) * self.grid_size // size
        return positions[indices][:, indices]

    @nn.compact
    def __call__(self, pixels: Float[Array, "image row column 3"]) -> dict[str, Array]:
        """Implement `Network.__call__`."""
        patches = self.embed_patches(pixels)
        states = apply_stack(self, flatten_grid(patches), self.stack, pixels.dtype).reshape(patches.shape)
        blocks = flatten_grid(extract_patches(states, self.block_size))
        return {"regions": Dense(self.token_width, name="connector")(blocks)}

    @nn.nowrap
    def read_weights(self, path: Path) -> Parameters:
        """Implement `Network.read_weights`."""
        checkpoint = Checkpoint(path, lambda name: name.removeprefix("model.").removeprefix("vision_model."))
        return read_stack(checkpoint, "post_layernorm", self.stack.layer_count) | {
            "patches": checkpoint.read_dense("embeddings.patch_embedding"),
            "connector": checkpoint.read_dense("connector.modality_projection.proj"),
        }
