"""Creates the feature sources that a config specifies."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from caption_jax.common.errors import UserError
from caption_jax.encoders.encoder import RANDOM_WEIGHTS, TUNED_ENCODER_KEY, Encoder
from caption_jax.encoders.language_model import LanguageModel
from caption_jax.encoders.smolvlm import SmolVLMVision
from caption_jax.encoders.text import TextEncoder
from caption_jax.features import region_files
from caption_jax.features.extraction import FeatureSource, ImageFeatureSource
from caption_jax.features.inputs import ImageFiles, InputLocator
from caption_jax.features.texts import TextFeatureSource
from caption_jax.models.registry import get_model_spec


def create_feature_source(config: ConfigDict) -> FeatureSource:
    """Create the source of image features.

    Args:
        config: A config with `encoder`, `encoder_weights`, `image_size` and `precision`.

    Returns:
        A reader of precomputed features if `encoder` is `bottom_up`, and otherwise an encoder-based source.

    Raises:
        UserError: One of those settings is invalid.
    """
    if config.encoder == region_files.NAME:
        return region_files.RegionFiles()
    return ImageFeatureSource(Encoder(config.encoder, config.encoder_weights, config.image_size, config.precision))


def create_language_model(config: ConfigDict) -> LanguageModel | None:
    """Create the reader of the language model that the encoder's checkpoint contains, if the captioner uses it.

    Args:
        config: A config built on `base_config`.

    Returns:
        The reader, or `None` for a model that is trained from scratch.

    Raises:
        UserError: The captioner needs a language model, and the encoder has none.
    """
    if not getattr(get_model_spec(config.model.name).module_class, "has_language_model", False):
        return None
    source = create_feature_source(config)
    encoder = source.encoder if isinstance(source, ImageFeatureSource) else None
    if not encoder or not isinstance(encoder.architecture.network, SmolVLMVision) or encoder.weights == RANDOM_WEIGHTS:
        raise UserError(
            f"{config.model.name} reads its language model from the encoder's checkpoint, and encoder={config.encoder} "
            f"with encoder_weights={config.encoder_weights or 'default'} has none. Use encoder=smolvlm."
        )
    return LanguageModel(str(encoder.weights), config.model.prompt, encoder.precision)


def create_locator(config: ConfigDict) -> InputLocator:
    """Return the part of `create_feature_source` that finds and hashes inputs, which needs no encoder weights."""
    return region_files.RegionFiles() if config.encoder == region_files.NAME else ImageFiles()


def apply_tuned_layers(source: FeatureSource, variables: Mapping[str, Any]) -> FeatureSource:
    """Apply a model's fine-tuned encoder layers to a feature source.

    Args:
        source: A source with pretrained weights.
        variables: The model's variables.

    Returns:
        A source that uses the fine-tuned layers, or `source` if there are none.
    """
    layers = variables.get("params", {}).get(TUNED_ENCODER_KEY)
    if layers and isinstance(source, ImageFeatureSource):
        return ImageFeatureSource(source.encoder.replace_layers(layers))
    return source


def create_text_source(config: ConfigDict) -> TextFeatureSource:
    """Create the source of text features.

    Args:
        config: A config with `text_encoder`, `text_weights`, `text_length`, `text_padding` and `precision`.

    Returns:
        A source that runs the configured text encoder.

    Raises:
        UserError: One of those settings is invalid.
    """
    encoder = TextEncoder(
        config.text_encoder, config.text_weights, config.text_length, config.text_padding, config.precision
    )
    return TextFeatureSource(encoder)


def get_source_identity(source: FeatureSource | TextFeatureSource) -> dict[str, object]:
    """Return the metadata that must match between training and inference.

    Args:
        source: A source of image or text features.

    Returns:
        The source's `origin` without the precision, which may differ between machines.
    """
    return {key: value for key, value in source.origin.items() if key != "precision"}
