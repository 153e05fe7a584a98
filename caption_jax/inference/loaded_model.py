"""A trained model, loaded for inference alone or as part of an ensemble."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from caption_jax.common.errors import UserError
from caption_jax.common.files import PathLike, hash_json
from caption_jax.config.builders import build_model
from caption_jax.config.loader import load_config
from caption_jax.data.records import Record
from caption_jax.features.extraction import FeatureSource, ImageFeatureSource, extract_features
from caption_jax.features.factory import (
    apply_tuned_layers,
    create_feature_source,
    create_language_model,
    create_text_source,
    get_source_identity,
)
from caption_jax.features.feature_set import FeatureSet
from caption_jax.features.inputs import identify_inputs
from caption_jax.features.lexicon import add_objects
from caption_jax.features.texts import TextFeatureSource
from caption_jax.features.training_data import TrainingData
from caption_jax.runtime.hosts import SINGLE_HOST, HostGroup
from caption_jax.runtime.pytrees import hash_arrays
from caption_jax.storage.model_directory import find_model


class LoadedModel:
    """One model's best weights, with its config, vocabulary and feature sources.

    Args:
        path: A run directory, an export, a bucket URL or a Hugging Face repository. `None` selects the default model.
        overrides: Config values by dotted key, which replace the stored ones.
        objects: Object names to add to an LSTM-P model.

    Attributes:
        directory: The model's directory.
        description: The contents of its `model.json`.
        config: The stored config with `overrides` applied.
        vocabulary: The vocabulary, including added objects.
        variables: The variables of the best checkpoint.
        added_objects: The names in `objects`.
        module: The Flax module.

    Raises:
        UserError: The model is missing or corrupt, an override is invalid, or the model cannot add `objects`.
    """

    def __init__(self, path: PathLike | None, overrides: Mapping[str, Any], objects: Sequence[str] = ()) -> None:
        self.directory = find_model(path)
        self.description = self.directory.read_description()
        self.config = load_config(self.description.config, overrides)
        self._language_model = create_language_model(self.config)
        if self._language_model:
            self._language_model.start_loading()
        vocabulary: Any = self._language_model.tokenizer if self._language_model else self.description.vocabulary
        self.vocabulary = vocabulary
        self.variables = self.directory.load_best_variables()
        self.added_objects = set(objects)
        if objects:
            self.vocabulary, self.variables = add_objects(self.config, self.vocabulary, self.variables, objects)
        self.module = build_model(self.config, self.vocabulary.vocab_size, self.vocabulary.special_tokens)

    @property
    def all_variables(self) -> dict[str, Any]:
        """`variables`, and the frozen weights of any language model."""
        return self.variables | (self._language_model.variables if self._language_model else {})

    def compute_digest(self) -> str:
        """Return a digest of the variables and model config, which determine the output for given features."""
        return hash_json([hash_arrays(self.variables), self.config.model.to_dict()])

    def _check_source_identity(self, source: Any, expected_identity: Mapping[str, Any], config_key: str) -> Any:
        if get_source_identity(source) != expected_identity:
            raise UserError(
                f"{self.directory.path} was trained with {expected_identity['name']} weights that differ from the "
                f"local ones. Pass the original file with --set {config_key}=PATH."
            )
        return source

    @cached_property
    def source(self) -> FeatureSource:
        """The source of image features, checked against the one used in training, with any fine-tuned layers."""
        pretrained = self._check_source_identity(
            create_feature_source(self.config), self.description.encoder, "encoder_weights"
        )
        return apply_tuned_layers(pretrained, self.variables)

    @cached_property
    def text_source(self) -> TextFeatureSource:
        """The source of text features, checked against the one used in training."""
        return self._check_source_identity(
            create_text_source(self.config), self.description.text_encoder, "text_weights"
        )

    @property
    def image_source(self) -> ImageFeatureSource:
        """`source`, for callers that encode images. It raises `UserError` for a model of precomputed features."""
        if not isinstance(self.source, ImageFeatureSource):
            raise UserError(
                f"{self.directory.path} was trained on precomputed bottom-up features. The detector that computed "
                "them is not part of caption-jax, so the model cannot read images. Run `evaluate` on precomputed "
                "features, or train with --set encoder=detr."
            )
        return self.source

    @cached_property
    def training_data(self) -> TrainingData:
        """The data that the model was trained on."""
        return self.directory.open_training_data(self.description)

    def load_features(self, records: Sequence[Record], directory: Path, hosts: HostGroup = SINGLE_HOST) -> FeatureSet:
        """Load the features of records, extracting those that the feature store lacks.

        Args:
            records: The records whose features are required.
            directory: The location of the images or the feature files.
            hosts: The hosts that divide the work. All of them must call this method.

        Returns:
            The features, in the order of `records`.

        Raises:
            UserError: An image is unusable, or the feature width differs from that in training.
        """
        inputs = identify_inputs(self.source, records, directory, hosts)
        features = extract_features(self.source, inputs, self.module.feature_names, hosts=hosts).features
        if features.width != self.description.feature_width:
            raise UserError(
                f"The features have width {features.width}, but {self.directory.path} was trained on width "
                f"{self.description.feature_width}. Use the same kind of features as in training."
            )
        return features
