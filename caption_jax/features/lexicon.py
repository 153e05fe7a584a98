"""Builds LSTM-P's `lexicon` collection, which holds the untrained word vectors and object classifiers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from ml_collections import ConfigDict

from caption_jax.common.errors import UserError, format_names
from caption_jax.encoders.encoder import RANDOM_WEIGHTS
from caption_jax.encoders.text import TextEncoder
from caption_jax.encoders.word_vectors import load_word_vectors
from caption_jax.features.texts import TextFeatureSource
from caption_jax.models.registry import get_model_spec
from caption_jax.text.special_tokens import FIRST_WORD_ID
from caption_jax.text.vocabulary import WordTokenizer

_PROMPT = "a photo of a {}"
_VECTOR_RMS = 0.5
# The ridge penalty of the whitening, as a multiple of the mean variance.
_RIDGE = 10.0
# An object's logit is _LOGIT_SLOPE * (z - _Z_SCORE_THRESHOLD), where z is the standardized image-name similarity.
_Z_SCORE_THRESHOLD = 3.5
_LOGIT_SLOPE = 3.0


def _normalize_l2(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-12)


def _build_kernel(vectors: Float[np.ndarray, "word width"]) -> Float[np.ndarray, "width word"]:
    """Scale each vector to a root mean square of `_VECTOR_RMS`, and transpose."""
    return (_normalize_l2(vectors) * _VECTOR_RMS * vectors.shape[1] ** 0.5).T.astype(np.float32)


def build_word_table(config: ConfigDict, vocabulary: WordTokenizer) -> dict[str, np.ndarray]:
    """Build the table of centered word vectors, scaled to equal norm.

    The end token and the unknown word get random vectors.

    Args:
        config: A config whose `objects.word_vectors` names the source of the vectors.
        vocabulary: The model's vocabulary.

    Returns:
        `kernel`, `[width, word]`, and the subtracted mean, `centre`, `[width]`.
    """
    vectors = load_word_vectors(config.objects.word_vectors, vocabulary.words[FIRST_WORD_ID:])
    special_vectors = np.random.default_rng(0).standard_normal((FIRST_WORD_ID, vectors.shape[1]))
    return {
        "kernel": _build_kernel(np.concatenate([special_vectors, vectors - vectors.mean(0)])),
        "centre": vectors.mean(0),
    }


def _embed_object_names(config: ConfigDict, names: Sequence[str]) -> Float[np.ndarray, "object width"]:
    if config.encoder_weights == RANDOM_WEIGHTS:
        raise UserError(
            f"SigLIP cannot score objects with encoder_weights={RANDOM_WEIGHTS}. "
            "Use pretrained weights, or another encoder."
        )
    encoder = TextEncoder("siglip", config.encoder_weights, precision=config.precision, config_key="encoder_weights")
    states = TextFeatureSource(encoder).extract_features([_PROMPT.format(name) for name in names], "object prompts")
    return _normalize_l2(states.gather_vectors("pooled").astype(np.float32))


def _fit_classifiers(
    vectors: Float[np.ndarray, "object width"], statistics: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    """Fit one linear classifier per name. Scores are standardized, so that one threshold suits all names."""
    covariance = np.asarray(statistics["covariance"], np.float64)
    ridge = _RIDGE * covariance.diagonal().mean() + 1e-12
    directions = np.linalg.solve(covariance + ridge * np.eye(len(covariance)), (vectors - statistics["name_mean"]).T)
    # With few images, the variance along a direction can be zero, so it is regularized.
    variances = (directions * (covariance @ directions)).sum(0) + 1e-3 * ridge * (directions**2).sum(0) + 1e-12
    directions = (_LOGIT_SLOPE * directions / np.sqrt(variances)).astype(np.float32)
    return {
        "directions": directions,
        "offsets": -statistics["image_mean"] @ directions - _LOGIT_SLOPE * _Z_SCORE_THRESHOLD,
    }


def build_name_matcher(
    config: ConfigDict, names: Sequence[str], image_embeddings: Float[np.ndarray, "image width"]
) -> dict[str, np.ndarray]:
    """Build a zero-shot object classifier from SigLIP embeddings. It does not use the captions.

    Args:
        config: A config whose `encoder_weights` name a SigLIP checkpoint.
        names: The object names.
        image_embeddings: The `pooled` embeddings of the training images, `[image, width]`.

    Returns:
        The weights `directions`, `[width, object]`, the biases `offsets`, `[object]`, and the statistics
            `image_mean`, `covariance` and `name_mean`, which `add_objects` uses for further names.

    Raises:
        UserError: `encoder_weights` is `random`.
    """
    image_embeddings = _normalize_l2(image_embeddings.astype(np.float32))
    vectors = _embed_object_names(config, [*names, "thing"])
    statistics = {
        "image_mean": image_embeddings.mean(0),
        "covariance": np.cov(image_embeddings.T, bias=True).astype(np.float32),
        "name_mean": vectors.mean(0),
    }
    return statistics | _fit_classifiers(vectors[:-1], statistics)


def add_objects(
    config: ConfigDict, vocabulary: WordTokenizer, variables: Mapping[str, Any], names: Sequence[str]
) -> tuple[WordTokenizer, dict[str, Any]]:
    """Add objects to a trained LSTM-P model, and mark all of them as novel by setting their counts to zero.

    Args:
        config: The model's config.
        vocabulary: The model's vocabulary.
        variables: The model's variables, which are not modified.
        names: The object names. They may include objects that the model already has.

    Returns:
        The extended vocabulary and variables.

    Raises:
        UserError: The model does not copy, cannot accept new objects, or was trained with word vectors of a
            different width.
    """
    if get_model_spec(config.model.name).task != "novel_objects" or not config.model.copying:
        raise UserError(
            f"This {config.model.name} model does not copy object names, so it does not support --objects. "
            "Train lstm_p with model.copying=true."
        )
    lexicon = dict(variables["lexicon"])
    known_names = vocabulary.words[FIRST_WORD_ID : FIRST_WORD_ID + len(lexicon["counts"])]
    known_name_set = set(known_names)
    new_names = [name for name in names if name not in known_name_set]
    lexicon["counts"] = np.pad(np.where(np.isin(known_names, names), 0, lexicon["counts"]), (0, len(new_names)))
    if not new_names:
        return vocabulary, {**variables, "lexicon": lexicon}
    if config.encoder != "siglip" or config.model.copy_layer != "open":
        raise UserError(
            f"This model cannot add {format_names(new_names)} to its objects ({format_names(known_names, 5)}). "
            f"New objects require encoder=siglip and model.copy_layer=open, but it was trained with "
            f"encoder={config.encoder} and model.copy_layer={config.model.copy_layer}."
        )
    vectors = load_word_vectors(config.objects.word_vectors, new_names)
    if vectors.shape[1] != len(lexicon["centre"]):
        raise UserError(
            f"objects.word_vectors={config.objects.word_vectors} has width {vectors.shape[1]}, but the model was "
            f"trained with width {len(lexicon['centre'])}. Set it to the vectors that were used in training."
        )
    columns = dict(zip(new_names, _build_kernel(vectors - lexicon["centre"]).T, strict=True))
    columns |= zip(vocabulary.words, lexicon["kernel"].T, strict=True)
    extended_vocabulary = WordTokenizer([*known_names, *new_names, *vocabulary.words])
    lexicon["kernel"] = np.stack([columns[word] for word in extended_vocabulary.words], axis=1)
    learner = lexicon["learner"]
    added = _fit_classifiers(_embed_object_names(config, new_names), learner)
    lexicon["learner"] = learner | {name: np.concatenate([learner[name], added[name]], axis=-1) for name in added}
    return extended_vocabulary, {**variables, "lexicon": lexicon}
