"""The base class of vision Transformers, and ViT (Dosovitskiy et al., ICLR 2021) and DINOv2 (Oquab et al., 2024)."""

import re
from pathlib import Path
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float

from caption_jax import ops
from caption_jax.encoders.layers import flatten_grid
from caption_jax.encoders.network import Network
from caption_jax.encoders.pixels import extract_patches
from caption_jax.encoders.transformer import StackConfig, apply_stack
from caption_jax.encoders.weights import Checkpoint, Parameters
from caption_jax.models.layers import Dense

# Maps the tensor names of ViT and DINOv2 checkpoints to those of this module.
_RENAMES = {
    r"^(vit|dinov2)\.": "",
    r"^encoder\.layer\.": "layers.",
    r"attention\.attention\.([qkv])[a-z]+": r"attention.\1_proj",
    r"attention\.(output\.dense|o_proj)": "attention.out_proj",
    r"intermediate\.dense|mlp\.weights_in": "mlp.fc1",
    r"output\.dense|mlp\.weights_out": "mlp.fc2",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
}


def _compute_bicubic_weights(source_size: int, target_size: int) -> Float[np.ndarray, "target source"]:
    """Return PyTorch's interpolation matrix. Its kernel has a = -0.75, whereas that of `jax.image` has -0.5."""
    centers = (np.arange(target_size)[:, None] + 0.5) * source_size / target_size - 0.5
    taps = np.floor(centers).astype(int) + np.arange(-1, 3)
    distances = np.abs(taps - centers)
    kernel = np.where(
        distances <= 1, np.polyval([1.25, -2.25, 0, 1], distances), -0.75 * np.polyval([1, -5, 8, -4], distances)
    )
    weights = np.zeros((target_size, source_size), np.float32)
    np.add.at(weights, (np.arange(target_size)[:, None], taps.clip(0, source_size - 1)), kernel)
    return weights


class VisionTransformer(Network):
    """A Transformer over the patches of an image. Position embeddings are interpolated for another image size.

    `regions` are the final patch states, averaged over 2x2 blocks. `pooled` represents the whole image.

    Attributes:
        stack: The dimensions.
        patch_size: The height and width of a patch, in pixels.
        grid_size: The number of patches along each side of the position embeddings.
        has_bilinear_positions: Whether those are resized bilinearly with antialiasing, instead of bicubically.
    """

    stack: StackConfig = StackConfig()
    patch_size: int = 16
    grid_size: int = 14
    has_bilinear_positions: bool = False

    outputs: ClassVar[tuple[str, ...]] = ("regions", "pooled")

    @nn.nowrap
    def embed_patches(self, pixels: Float[Array, "image row column 3"]) -> Float[Array, "image _ _ width"]:
        """Project the patches, and add their positions. Pixels beyond the last whole patch are ignored."""
        size, width = pixels.shape[1] // self.patch_size, self.stack.width
        patches = extract_patches(pixels[:, : size * self.patch_size, : size * self.patch_size], self.patch_size)
        positions = self.param("positions", nn.initializers.normal(), (self.grid_size**2, width))
        positions = positions.reshape(self.grid_size, self.grid_size, width)
        if size != self.grid_size:
            positions = self.resize_positions(jnp.asarray(positions), size)
        return Dense(width, name="patches")(patches) + positions

    @nn.nowrap
    def resize_positions(self, positions: Float[Array, "row column width"], size: int) -> Float[Array, "size size _"]:
        """Interpolate the position embeddings for a grid of `size` by `size` patches."""
        if self.has_bilinear_positions:
            return jax.image.resize(positions, (size, size, self.stack.width), "linear")
        weights = jnp.asarray(_compute_bicubic_weights(self.grid_size, size))
        return ops.contract_arrays("ia,jb,abw->ijw", weights, weights, positions)


def pool_patches(grid: Float[Array, "image row column width"]) -> Float[Array, "image region width"]:
    """Average blocks of 2x2 patch states. With an odd side, the last blocks are smaller."""
    return flatten_grid(nn.avg_pool(grid, (2, 2), (2, 2), "SAME", count_include_pad=False))


def _rename_tensor(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


class ViT(VisionTransformer):
    """ViT or DINOv2. `pooled` is the final state of the class token."""

    @nn.compact
    def __call__(self, pixels: Float[Array, "image row column 3"]) -> dict[str, Array]:
        """Implement `Network.__call__`."""
        patches = self.embed_patches(pixels)
        class_token = self.param("class_token", nn.initializers.normal(), (1, 1, self.stack.width))
        tokens = jnp.concatenate([class_token.repeat(len(patches), axis=0), flatten_grid(patches)], axis=1)
        tokens = apply_stack(self, tokens, self.stack, pixels.dtype)
        return {"regions": pool_patches(tokens[:, 1:].reshape(patches.shape)), "pooled": tokens[:, 0]}

    @nn.nowrap
    def read_weights(self, path: Path) -> Parameters:
        """Implement `Network.read_weights`. DINOv2's layer scales are folded into the layers before them."""
        checkpoint = Checkpoint(path, _rename_tensor)
        positions = checkpoint["embeddings.position_embeddings"][0]
        parameters: Parameters = {
            "patches": checkpoint.read_dense("embeddings.patch_embeddings.projection"),
            "positions": positions[1:],
            "class_token": checkpoint["embeddings.cls_token"] + positions[0],
            "post_layernorm": checkpoint.read_layer_norm("layernorm"),
        }
        for name in (f"layers.{index}" for index in range(self.stack.layer_count)):
            attention, layer = (
                checkpoint.read_attention(f"{name}.attention"),
                checkpoint.read_feed_forward(f"{name}.mlp"),
            )
            for number, dense in enumerate((attention["out_proj"], layer["fc2"]), 1):
                layer[f"layer_norm{number}"] = checkpoint.read_layer_norm(f"{name}.norm{number}")
                if (scale_name := f"{name}.layer_scale{number}.lambda1") in checkpoint:
                    dense |= {key: array * checkpoint[scale_name] for key, array in dense.items()}
            parameters[name] = layer | {"self_attn": attention}
        return parameters
