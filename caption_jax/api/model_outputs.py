"""Runs several models on the same images, for `compare`."""

from collections.abc import Sequence

import numpy as np

from caption_jax.api.evaluate import exclude_training_images
from caption_jax.api.load import load
from caption_jax.common import console
from caption_jax.common.errors import UserError
from caption_jax.common.files import PathLike, hash_json
from caption_jax.config.builders import is_captioner
from caption_jax.config.items import INCIDENTAL_SETTINGS, flatten_config, serialize_config
from caption_jax.data.formats.columns import ReadOptions
from caption_jax.data.reading import Selection
from caption_jax.features.factory import create_locator
from caption_jax.runtime.hosts import SINGLE_HOST
from caption_jax.storage.model_directory import ModelDescription, find_model


def _hash_recipe(description: ModelDescription) -> str:
    items = flatten_config(serialize_config(description.config))
    settings = {key: value for key, value in items if key not in ("seed", *INCIDENTAL_SETTINGS)}
    inputs = description.encoder, description.text_encoder, description.data.get("digest"), description.init
    return hash_json([settings, *inputs])


class ModelSet:
    """Models that are loaded one at a time, and the images that none of them was trained on.

    Args:
        paths: The models.
        data: The data set, or `None` for that of the first model.
        images: The image directory, or `None` for the default.
        options: The columns that the user named.
        split: The split to score.

    Attributes:
        records: The images to score.
        are_captioners: False if the models are camera models.
        held_out: The first model's held-out objects.
        recipes: For each model, a digest of its data and of its settings other than the seed, and its seed.

    Raises:
        UserError: A model or the data cannot be read, or captioners are mixed with camera models.
    """

    def __init__(
        self, paths: Sequence[str], data: PathLike | None, images: PathLike | None, options: ReadOptions, split: str
    ) -> None:
        directories = list(map(find_model, paths))
        descriptions = [directory.read_description() for directory in directories]
        configs = [description.config for description in descriptions]
        self.are_captioners, self.held_out = is_captioner(configs[0]), configs[0].get("held_out", ())
        if any(is_captioner(config) != self.are_captioners for config in configs):
            raise UserError("Captioners cannot be compared with camera models. Pass models of one kind.")
        self.recipes = {path: (_hash_recipe(d), d.config.seed) for path, d in zip(paths, descriptions, strict=True)}
        training_data = [
            directory.open_training_data(d) for directory, d in zip(directories, descriptions, strict=True)
        ]
        dataset, self._image_directory = training_data[0].locate_dataset(data, images, options, Selection(split))
        records = [r for r in dataset.log_problems().select_split(split) if not training_data[0].is_skipped(r)]
        histories = list(zip(map(create_locator, configs), training_data, strict=True))
        self.records = exclude_training_images(histories, records, self._image_directory, SINGLE_HOST)

    def decode_captions(self, path: str) -> list[str]:
        """Return a captioner's caption of each record."""
        console.log_info(f"Decoding with {path}")
        pipeline = load(path)
        features = pipeline.models[0].load_features(self.records, self._image_directory)
        decoder = pipeline.get_decoder(pipeline.build_options())
        return decoder.decode_captions([pipeline.models[0].all_variables], [features], pipeline.vocabulary)

    def compute_ranks(self, path: str) -> tuple[np.ndarray, np.ndarray]:
        """Return a camera model's ranks for the images and for the texts."""
        pipeline = load(path)
        features = pipeline.models[0].load_features(self.records, self._image_directory)
        ranks = pipeline.compute_ranks(self.records, [features])
        return ranks.image_ranks, ranks.text_ranks
