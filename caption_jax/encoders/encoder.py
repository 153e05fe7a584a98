"""Image encoders, which combine a network, its weights and its preprocessing."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt8

from caption_jax.common.errors import UserError
from caption_jax.data.digests import hash_file_cached
from caption_jax.encoders.architectures import find_architecture
from caption_jax.encoders.weights import Parameters, find_weights
from caption_jax.ops import cast_kernels
from caption_jax.runtime.batch_runner import ShardedBatchRunner
from caption_jax.runtime.mesh import DeviceMesh
from caption_jax.runtime.precision import is_cpu_backend, resolve_precision
from caption_jax.runtime.pytrees import hash_tree

RANDOM_WEIGHTS = "random"
# The key in a model's `params` collection that holds the fine-tuned layers of the encoder.
TUNED_ENCODER_KEY = "encoder"


class Encoder:
    """Encodes square RGB images as named float16 arrays, on all local devices. Weights load on first use.

    Args:
        name: As for `find_architecture`.
        weights: A Hugging Face repository, a local file or directory, or `random`. An empty string selects the
            architecture's default.
        image_size: The height and width of the input in pixels, or 0 for the architecture's default.
        precision: `float32`, `bfloat16` or `auto`.

    Raises:
        UserError: `name`, `image_size` or `precision` is invalid.
    """

    def __init__(self, name: str, weights: str = "", image_size: int = 0, precision: str = "auto") -> None:
        self.name = name
        self.architecture = find_architecture(name, name if weights in ("", RANDOM_WEIGHTS) else weights)
        self.weights = self.architecture.repository and (weights or self.architecture.repository)
        self.image_size = image_size or self.architecture.image_size
        sizes = self.architecture.image_sizes
        if self.image_size not in sizes:
            raise UserError(
                f"encoder={name} does not support image_size={image_size}. "
                f"Set image_size to a value from {sizes[0]} to {sizes[-1]} in steps of {sizes.step}."
            )
        self.precision = resolve_precision(precision)
        self._mesh = DeviceMesh()
        # Batches on a CPU are small, so that their activations fit in its cache.
        images_per_device = max(1, (4 if is_cpu_backend() else 128) * 224**2 // max(self.image_size, 112) ** 2)
        self.batch_size = self._mesh.device_count * images_per_device
        self.runner: ShardedBatchRunner[Any, Any] = ShardedBatchRunner(
            self._encode_on_device, self._mesh, (self._mesh.device_count, self.batch_size)
        )

    @cached_property
    def _weights_file(self) -> Path | None:
        return find_weights(self.weights) if self.weights and self.weights != RANDOM_WEIGHTS else None

    @cached_property
    def identity(self) -> dict[str, Any]:
        """The metadata that determines the features of an image, apart from the precision."""
        return {
            "name": self.name,
            "weights": hash_file_cached(self._weights_file) if self._weights_file else self.weights,
            "image_size": self.image_size,
            "resize": "squash, bicubic",
            "mean": list(self.architecture.mean),
            "deviation": list(self.architecture.standard_deviation),
        }

    @cached_property
    def parameters(self) -> Parameters:
        """The network's float32 parameters."""
        network = self.architecture.network
        if self._weights_file:
            return network.read_weights(self._weights_file)
        pixels = jnp.zeros((1, self.image_size, self.image_size, 3))
        return dict(jax.jit(network.init)(jax.random.key(0), pixels).get("params", {}))

    def replace_layers(self, layers: Parameters) -> "Encoder":
        """Create a copy of the encoder that uses fine-tuned layers.

        Args:
            layers: Parameters by top-level layer name. They replace the pretrained ones.

        Returns:
            An encoder whose `identity` includes a digest of `layers`.
        """
        tuned = copy.copy(self)
        tuned.parameters = self.parameters | layers
        tuned.identity = self.identity | {"tuned": hash_tree(layers)}
        vars(tuned).pop("device_parameters", None)
        return tuned

    @property
    def array_names(self) -> set[str]:
        """The names of the arrays that the encoder computes."""
        return set(self.architecture.network.outputs)

    def get_parameter_shapes(self) -> Parameters:
        """Return the shapes and dtypes of `parameters`, without loading them."""
        pixels = jax.ShapeDtypeStruct((1, self.image_size, self.image_size, 3), jnp.float32)
        return dict(jax.eval_shape(self.architecture.network.init, jax.random.key(0), pixels).get("params", {}))

    def get_feature_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Return the shapes of the arrays of a batch of one image, without running the network."""
        pixels = jax.ShapeDtypeStruct((1, self.image_size, self.image_size, 3), jnp.uint8)
        return jax.eval_shape(self._encode_on_device, self.parameters, pixels, 0)

    def get_tail_parameters(self) -> Parameters:
        """Return the parameters of the final layers, which SCA-CNN reruns for each word."""
        return self.architecture.network.get_tail_parameters(self.parameters)

    def compute_features(self, parameters: Parameters, pixels: UInt8[Array, "image row column 3"]) -> dict[str, Array]:
        """Apply the network to a batch. This method is traceable, and does not cast its results to float16.

        Args:
            parameters: The network's `params` collection.
            pixels: RGB values, `[image, row, column, 3]`.

        Returns:
            The network's outputs by name, each `[image, ...]`.
        """
        return self.architecture.compute_features(parameters, pixels, self.precision)

    def _encode_on_device(self, parameters: Parameters, pixels: Array, _batch_index: Array) -> dict[str, Array]:
        return {name: array.astype(jnp.float16) for name, array in self.compute_features(parameters, pixels).items()}

    @cached_property
    def device_parameters(self) -> Parameters:
        """The parameters, with kernels cast to `precision`, replicated on the devices."""
        return self._mesh.replicate_tree(cast_kernels(self.parameters, self.precision))

    def __call__(self, images: Sequence[UInt8[np.ndarray, "row column 3"]]) -> list[dict[str, np.ndarray]]:
        """Encode one batch.

        Args:
            images: At most `batch_size` images, each `[image_size, image_size, 3]`.

        Returns:
            The float16 arrays of each image, by name.
        """
        return next(self.encode_batches([images]))

    def encode_batches(
        self, batches: Iterable[Sequence[UInt8[np.ndarray, "row column 3"]]]
    ) -> Iterator[list[dict[str, np.ndarray]]]:
        """Encode batches in order. The devices encode later batches while the caller handles a result.

        Args:
            batches: Sequences of at most `batch_size` images, each `[image_size, image_size, 3]`.

        Yields:
            For each batch, the float16 arrays of each image, by name.
        """
        for arrays in self.runner.run_batches(self.device_parameters, (np.stack(batch) for batch in batches)):
            yield [dict(zip(arrays, rows, strict=True)) for rows in zip(*arrays.values(), strict=True)]
