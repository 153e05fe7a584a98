"""Embeds images and texts with CAMERA on all devices, for validation, `evaluate` and `search`."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from caption_jax.common.prefetch import prefetch_map
from caption_jax.features.feature_set import Arrays, FeatureSet
from caption_jax.models import CAMERA, Noise
from caption_jax.models.camera import compute_view_weights
from caption_jax.ops import cast_features, cast_kernels
from caption_jax.runtime.batch_runner import ShardedBatchRunner
from caption_jax.runtime.mesh import DeviceMesh
from caption_jax.runtime.precision import is_cpu_backend

_LENGTH_STEP = 16


class Embedder:
    """Runs the image and text towers of a CAMERA model in batches.

    Args:
        module: The model.
        precision: The compute dtype.
        mesh: The devices over which rows are sharded.

    Attributes:
        batch_size: The maximum number of images or texts in a batch.
    """

    def __init__(self, module: CAMERA, precision: Any, mesh: DeviceMesh) -> None:
        self._module, self._precision, self._mesh = module, precision, mesh
        self.batch_size = mesh.device_count * (32 if is_cpu_backend() else 256)
        batch_sizes = (mesh.device_count, self.batch_size)
        # With the kernels for large matrices, equal inputs in different rows could get different embeddings.
        self._image_runner = ShardedBatchRunner(
            self._embed_images_on_device, mesh, batch_sizes, has_large_matrices=False
        )
        self._text_runner = ShardedBatchRunner(self._embed_texts_on_device, mesh, batch_sizes, has_large_matrices=False)

    def place_variables(self, variables: Any) -> Any:
        """Cast the model's kernels to the compute dtype, and replicate its variables on the devices.

        Args:
            variables: The model's variables.

        Returns:
            The `device_variables` argument of the other methods.
        """
        return self._mesh.replicate_tree(cast_kernels(variables, self._precision))

    def _apply_module(self, variables: Any, features: Any, method: str) -> Any:
        return self._module.apply(variables, cast_features(features, self._precision), Noise(), method=method)

    def _embed_images_on_device(self, variables: Any, features: Any, _batch_index: Array) -> dict[str, Any]:
        views, logits = self._apply_module(variables, features, "embed_images")
        return {"views": views, "weights": compute_view_weights(logits, features["mask"]).mT}

    def _embed_texts_on_device(self, variables: Any, features: Any, _batch_index: Array) -> dict[str, Any]:
        return {"vectors": self._apply_module(variables, features, "embed_texts")}

    def embed_image_batch(self, device_variables: Any, features: Arrays) -> Arrays:
        """Embed one batch of images.

        Args:
            device_variables: The result of `place_variables`.
            features: The features of at most `batch_size` images, as returned by `stack_features`.

        Returns:
            `views`, `[image, view, width]`, and each view's attention `weights`, `[image, view, region]`.
        """
        return self._image_runner.run_batch(device_variables, features)

    def embed_text_batch(self, device_variables: Any, features: Arrays) -> Float[np.ndarray, "text width"]:
        """Embed one batch of texts.

        Args:
            device_variables: The result of `place_variables`.
            features: The features of at most `batch_size` texts, as returned by `stack_features`.

        Returns:
            The embeddings, `[text, width]`.
        """
        return self._text_runner.run_batch(device_variables, features)["vectors"]

    def embed_images(self, device_variables: Any, features: FeatureSet) -> Float[np.ndarray, "image view width"]:
        """Embed all images of a feature set. All of its hosts must call this method.

        Args:
            device_variables: The result of `place_variables`.
            features: The stored features of the images.

        Returns:
            The embeddings in the order of `features`, `[image, view, width]`, on every host.
        """
        return self._embed_feature_set(
            features, features.read_batch, lambda batch: self.embed_image_batch(device_variables, batch)["views"]
        )

    def embed_texts(self, device_variables: Any, features: FeatureSet) -> Float[np.ndarray, "text width"]:
        """Embed all texts of a feature set. All of its hosts must call this method.

        Args:
            device_variables: The result of `place_variables`.
            features: The stored features of the texts.

        Returns:
            The embeddings in the order of `features`, `[text, width]`, on every host.
        """

        def read_batch(indices: np.ndarray) -> Arrays:
            return features.read_batch(indices, round_up_length(features.region_counts[indices].max()))

        return self._embed_feature_set(
            features, read_batch, lambda batch: self.embed_text_batch(device_variables, batch)
        )

    def _embed_feature_set(
        self,
        features: FeatureSet,
        read_batch: Callable[[Any], Arrays],
        embed_batch: Callable[[Arrays], Any],
    ) -> np.ndarray:
        """Embed each host's items in the order of their lengths, and restore the original order."""
        order, hosts = np.argsort(features.region_counts, kind="stable"), features.hosts
        index_batches = [
            list(map(np.array, itertools.batched(order[features.owners[order] == index], self.batch_size)))
            for index in range(hosts.count)
        ]
        local_batches = prefetch_map(read_batch, index_batches[hosts.index], thread_count=1, buffer_size=2)
        results = np.empty(0)
        for indices_by_host in itertools.zip_longest(*index_batches):
            # A host that has no batch left must still take part in the collective.
            batch = next(local_batches, None)
            embeddings_by_host = hosts.gather_values(batch and embed_batch(batch))
            for indices, embeddings in zip(indices_by_host, embeddings_by_host, strict=True):
                if indices is None:
                    continue
                if not results.size:
                    results = np.empty((len(order), *embeddings.shape[1:]), embeddings.dtype)
                results[indices] = embeddings
        return results


def round_up_length(token_count: int) -> int:
    """Round a sequence length up, to limit the number of compiled shapes.

    Args:
        token_count: The length of the longest text in a batch.

    Returns:
        The smallest multiple of 16 that is at least `token_count`.
    """
    return -(-token_count // _LENGTH_STEP) * _LENGTH_STEP
