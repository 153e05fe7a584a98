"""An image network without weights, whose regions are raw pixel patches."""

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from caption_jax.encoders.layers import flatten_grid
from caption_jax.encoders.network import Network

_PATCH_SIZE = 8


def extract_patches(pixels: Float[Array, "image row column _"], patch_size: int) -> Float[Array, "image _ _ width"]:
    """Split images into non-overlapping square patches, and flatten each patch.

    Args:
        pixels: `[image, row, column, channel]`.
        patch_size: The height and width of a patch. It must divide those of the image.

    Returns:
        The patches, `[image, row / patch_size, column / patch_size, channel * patch_size**2]`.
    """
    image_count, height, width, _ = pixels.shape
    row_count, column_count = height // patch_size, width // patch_size
    patches = pixels.reshape(image_count, row_count, patch_size, column_count, patch_size, -1).swapaxes(2, 3)
    return patches.reshape(image_count, row_count, column_count, -1)


class Pixels(Network):
    """A network whose regions concatenate an 8x8 patch with one-hot encodings of its row and column."""

    @nn.compact
    def __call__(self, pixels: Float[Array, "image row column 3"]) -> dict[str, Array]:
        """Implement `Network.__call__`."""
        patches = extract_patches(pixels, _PATCH_SIZE)
        grid_size = patches.shape[1]
        rows, columns = jnp.divmod(jnp.arange(grid_size * grid_size), grid_size)
        positions = jnp.concatenate([nn.one_hot(rows, grid_size), nn.one_hot(columns, grid_size)], axis=-1)
        return {"regions": jnp.concatenate([flatten_grid(patches), positions[None].repeat(len(pixels), 0)], axis=-1)}
