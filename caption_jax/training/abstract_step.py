"""The training step of a config on devices that need not exist, built from shapes instead of features and weights."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from caption_jax.config.builders import build_model, is_captioner
from caption_jax.data.batches import Batch, PairBatch
from caption_jax.data.records import Record
from caption_jax.encoders.encoder import TUNED_ENCODER_KEY, Encoder
from caption_jax.features.factory import create_text_source
from caption_jax.runtime.mesh import DeviceMesh
from caption_jax.training.batch_sources import BatchSource
from caption_jax.training.captioning import CaptioningTask, Captions, build_batch_source
from caption_jax.training.initialization import InitializationSource, run_initializers
from caption_jax.training.matching import build_ranking
from caption_jax.training.objective_base import Objective
from caption_jax.training.pixel_objective import build_pixel_objective, get_loading_size, list_tuned_layers


class AbstractStep(NamedTuple):
    """The inputs of a training step.

    Attributes:
        variables: The shapes of the model's variables.
        objective: The loss.
        batch: The shapes of one row of the batch with the longest captions, without the image axis.
        frozen: The paths of the submodules that are not trained.
        row_count: The number of rows in an epoch of the given records.
    """

    variables: Any
    objective: Objective
    batch: Any
    frozen: Sequence[str]
    row_count: int


def _describe_array(shape: Sequence[int], dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(shape), dtype)


def resize_batch(row: Any, *leading_shape: int) -> Any:
    """Prepend axes to a pytree of shapes."""
    return jax.tree.map(lambda leaf: _describe_array((*leading_shape, *leaf.shape), leaf.dtype), row)


def _create_zeros(shapes: Any) -> Any:
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


class _VocabularyTask(CaptioningTask):
    """Builds a run's vocabulary and objective, and records the shape of its captions."""

    def _create_batch_source(self, captions: Captions) -> BatchSource[Any]:
        self.max_length = max(len(tokens) for row in captions for tokens in row)
        return build_batch_source(self._config, captions, lambda _: {}, self._mesh)

    def compute_variable_shapes(self, features: Any, tail: Mapping[str, Any]) -> dict[str, Any]:
        presets = self._build_preset_variables(tail)
        return jax.eval_shape(partial(run_initializers, self.module), presets, [features], jax.random.key(0))


def _describe_text_features(config: ConfigDict) -> dict[str, Any]:
    network = create_text_source(config).encoder.network
    shape = (1, network.fixed_length or config.text_length)
    tokens = _describe_array(shape, np.int32), _describe_array(shape, bool)
    arrays = jax.eval_shape(network.init_with_output, jax.random.key(0), *tokens)[0]
    texts = {name: _describe_array(array.shape[1:], np.float16) for name, array in arrays.items()}
    width = texts["regions"].shape[-1]
    return texts | {
        "regions": _describe_array((config.text_length, width), np.float16),
        "mask": _describe_array((config.text_length,), bool),
    }


def build_abstract_step(
    config: ConfigDict,
    records: Sequence[Record],
    features: dict[str, Any],
    encoder: Encoder | None,
    stream_length: int | None,
    initialization: InitializationSource,
) -> AbstractStep:
    """Describe a run's training step.

    Args:
        config: The run's config.
        records: The training records, or a sample of them.
        features: The shapes of one image's features and mask.
        encoder: The encoder, whose parameters can be zeros, or `None` for precomputed features.
        stream_length: `None` for stored features. For a stream, its caption length, or 0 for that of `records`.
        initialization: The parent model, whose vocabulary is extended.

    Returns:
        The step's inputs.
    """
    caption_counts = np.array([len(record.captions) for record in records])
    caption_count = int(caption_counts.max())
    if config.stage != "scst":
        caption_count = min(caption_count, config.captions_per_image)
    inputs, frozen = features, tuple(config.frozen)
    pixel_encoder = encoder if stream_length is not None or config.stage == "finetune" else None
    if pixel_encoder:
        size = get_loading_size(config, pixel_encoder)
        pixels, flag = _describe_array((size, size, 3), np.uint8), _describe_array((), bool)
        inputs = {"pixels": pixels, "has_direction_word": flag, "mask": features["mask"]}
    if is_captioner(config):
        task = _VocabularyTask(config, records, records[:2], DeviceMesh(1), initialization)
        tail = encoder.get_tail_parameters() if encoder else {}
        variables, objective = task.compute_variable_shapes(resize_batch(features, 2), tail), task.objective
        tokens = _describe_array((caption_count, (stream_length or task.max_length) + 1), np.int32)
        batch: Any = Batch(inputs, tokens, _describe_array((caption_count,), np.int32))
        frozen += ("learner",) if "learner" in variables["params"] else ()
    else:
        texts, module = _describe_text_features(config), build_model(config)
        variables = jax.eval_shape(
            partial(run_initializers, module), {}, resize_batch([features, texts], 2), jax.random.key(0)
        )
        objective = build_ranking(config).replace(rematerialize=config.rematerialize)
        batch = PairBatch(inputs, resize_batch(texts, caption_count), _describe_array((), np.int32))
    if pixel_encoder:
        objective = build_pixel_objective(objective, config, pixel_encoder)
        if layers := {name: pixel_encoder.parameters[name] for name in list_tuned_layers(config, pixel_encoder)}:
            variables["params"] |= {TUNED_ENCODER_KEY: jax.eval_shape(lambda: layers)}
    row_count = len(records) if stream_length is not None else int((-(-caption_counts // caption_count)).sum())
    return AbstractStep(variables, objective, batch, frozen, row_count)


def use_zero_weights(encoder: Encoder) -> None:
    """Replace an encoder's parameters with zeros, so that its weights are not downloaded."""
    encoder.parameters = _create_zeros(encoder.get_parameter_shapes())
