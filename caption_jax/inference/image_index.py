"""The persistent search index, which stores each image's embeddings under a digest of its contents."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from caption_jax.data.images import BadImageError
from caption_jax.features.extraction import map_readable_images, populate_store
from caption_jax.features.feature_set import Arrays, stack_features
from caption_jax.features.store import FeatureStore
from caption_jax.inference.embedder import Embedder
from caption_jax.inference.loaded_model import LoadedModel

ARRAY_NAMES = ("views", "weights", "boxes")


class ImageIndex:
    """An on-disk cache of the image embeddings of one CAMERA model.

    Args:
        model: The loaded model.
        embedder: The model's embedder.
        device_variables: The result of `embedder.place_variables`.

    Attributes:
        origin: The metadata that determines the embeddings. It selects the store.
        store: The feature store that holds the arrays in `ARRAY_NAMES`.
    """

    def __init__(self, model: LoadedModel, embedder: Embedder, device_variables: Any) -> None:
        self._model, self._embedder, self._device_variables = model, embedder, device_variables
        self.origin = {
            "name": "camera",
            "encoder": model.description.encoder,
            "model": model.compute_digest(),
            "precision": model.config.precision,
        }
        self.store = FeatureStore(self.origin)

    def add_images(self, paths: dict[str, Path]) -> dict[str, BadImageError]:
        """Embed and store the images that the index lacks.

        Args:
            paths: The path of each image, by the digest of its contents.

        Returns:
            The error of each unusable image, by digest.
        """
        self.store.verify_shards(paths)
        pending = {key: (key, path) for key, path in paths.items() if not self.store.get_array_names(key)}
        return populate_store(self.store, self, pending, ARRAY_NAMES, "images")

    def compute_features(self, images: Sequence[tuple[str, Path]]) -> Iterator[Arrays | BadImageError]:
        """Compute index entries without storing them. `populate_store` calls this method.

        Args:
            images: The digest and path of each image.

        Returns:
            An iterator over each image's arrays, as in `embed_images`, or its error.
        """
        features = self._load_encoder_features(images)
        return map_readable_images(partial(map, self.embed_images), features, self._embedder.batch_size)

    def embed_images(self, features: Sequence[Arrays]) -> list[Arrays]:
        """Embed one batch of encoder features.

        Args:
            features: The encoder's arrays for each of at most `Embedder.batch_size` images.

        Returns:
            For each image, the float16 arrays `views`, `[view, width]`, `weights`, `[view, region]`, and, if the
                encoder provides them, `boxes`, `[region, 4]`.
        """
        names = self._model.module.feature_names
        inputs = [{name: arrays[name] for name in names if name in arrays} for arrays in features]
        batch = stack_features(inputs, len(features[0]["regions"]))
        outputs = batch | self._embedder.embed_image_batch(self._device_variables, batch)
        return [
            {name: outputs[name][row].astype(np.float16) for name in ARRAY_NAMES if name in outputs}
            for row in range(len(features))
        ]

    def _load_encoder_features(self, images: Sequence[tuple[str, Path]]) -> Iterator[Arrays | BadImageError]:
        """Read features that training stored, and compute the rest. They are too large to store for every image."""
        source = self._model.image_source
        store = FeatureStore(source.origin)
        names = source.array_names.intersection(self._model.module.feature_names)
        computed = source.compute_features([path for key, path in images if names - store.get_array_names(key)])
        return (
            next(computed) if names - store.get_array_names(key) else store.read_arrays(key, names) for key, _ in images
        )
