"""The fine-tuning stage, which trains encoder layers together with the model, from pixels."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from caption_jax.common.errors import UserError
from caption_jax.common.prefetch import READER_THREAD_COUNT, prefetch_map
from caption_jax.data.images import BadImageError, load_pixels
from caption_jax.encoders.encoder import TUNED_ENCODER_KEY, Encoder
from caption_jax.features.extraction import Extraction, ImageFeatureSource, populate_store
from caption_jax.features.feature_set import Arrays, FeatureSet, open_feature_set
from caption_jax.features.store import FeatureStore
from caption_jax.runtime.hosts import HostGroup
from caption_jax.training.pixel_objective import PixelTask, get_loading_size, has_direction_word


@dataclass
class PixelFeatures(FeatureSet):
    """A feature set whose training batches contain pixels instead of the stored features.

    Attributes:
        paths: The image file of each key.
        has_direction_word: For each key, whether a caption of the image mentions left or right.
        size: The height and width of the loaded images, before cropping.
    """

    paths: Mapping[str, Path]
    has_direction_word: Mapping[str, bool]
    size: int

    are_constant = False

    def _load_pixels(self, key: str) -> np.ndarray:
        try:
            return load_pixels(self.paths[key], self.size)
        except BadImageError as error:
            raise UserError(f"{self.paths[key]} can no longer be read: {error}. Restore the file and resume.") from None

    def read_training_batch(self, indices: np.ndarray) -> Arrays:
        """Load the images at `indices`.

        Args:
            indices: Indices into `keys`, `[image]`.

        Returns:
            `pixels` `[image, size, size, 3]`, `has_direction_word` `[image]` and `mask` `[image, region]`.

        Raises:
            UserError: If an image can no longer be read.
        """
        keys = [self.keys[index] for index in indices]
        return {
            "pixels": np.stack(list(prefetch_map(self._load_pixels, keys, READER_THREAD_COUNT, len(keys)))),
            "has_direction_word": np.array([self.has_direction_word[key] for key in keys]),
            "mask": np.ones((len(keys), self.max_region_count), bool),
        }


def attach_pixels(images: Extraction, paths: Sequence[Path], config: ConfigDict, encoder: Encoder) -> Extraction:
    """Make an extraction supply pixels for training.

    Args:
        images: The records and their stored features.
        paths: The image file of each record.
        config: The run's config, for `finetune.crop`.
        encoder: The encoder to fine-tune.

    Returns:
        A copy of `images` whose features are `PixelFeatures`.
    """
    stored_features = images.features
    paths_by_key = dict(zip(stored_features.keys, paths, strict=True))
    records = zip(stored_features.keys, images.records, strict=True)
    direction_flags = {key: has_direction_word(record.captions) for key, record in records}
    size = get_loading_size(config, encoder)
    features = PixelFeatures(
        stored_features.store, stored_features.keys, stored_features.array_names, paths_by_key, direction_flags, size
    )
    return replace(images, features=features)


class FineTuningTask(PixelTask):
    """A `PixelTask` on `PixelFeatures`, which extracts the validation features again for each validation.

    Args:
        task: The wrapped task.
        config: The run's config.
        encoder: The pretrained encoder.
        hosts: The hosts that train.
    """

    def __init__(self, task: Any, config: ConfigDict, encoder: Encoder, hosts: HostGroup) -> None:
        super().__init__(task, config, encoder)
        self._hosts = hosts

    def validate_model(self, variables: Any) -> Callable[[], dict[str, Any]]:
        """Implement `Task.validate_model` on temporary features from the current encoder weights."""
        features = self._task.validation.features
        assert isinstance(features, PixelFeatures)
        source = ImageFeatureSource(self._encoder.replace_layers(variables["params"][TUNED_ENCODER_KEY]))
        store = FeatureStore({**source.origin, "scratch": True})
        missing_paths = {
            key: features.paths[key] for key in features.select_shard().keys if not store.get_array_names(key)
        }
        try:
            for key, error in populate_store(
                store, source, missing_paths, features.array_names, "images", self._hosts
            ).items():
                raise UserError(
                    f"Cannot extract the validation features of {features.paths[key]}: {error}. "
                    "Lower finetune.learning_rate."
                )
            tuned_features = open_feature_set(store, features.keys, features.array_names, self._hosts)
            result = self._task.validate_model(variables, tuned_features)
            self._hosts.wait_for_hosts()
        finally:
            shutil.rmtree(store.directory, ignore_errors=True)
        return result
