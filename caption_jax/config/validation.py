"""Validation of config values."""

import dataclasses
import math
import typing
from typing import Any

from ml_collections import ConfigDict

from caption_jax.common.errors import UserError, format_names
from caption_jax.config.builders import build_model, get_task_name, is_captioner
from caption_jax.config.items import flatten_config
from caption_jax.data.held_out import parse_held_out_objects
from caption_jax.decoding.options import DecodeOptions
from caption_jax.encoders.text import TEXT_ENCODERS
from caption_jax.features import region_files
from caption_jax.models.fields import BOUNDS_KEY, FRACTION, NON_NEGATIVE, POSITIVE, Bounds
from caption_jax.models.registry import get_model_spec

_CHOICES: dict[str, tuple[Any, ...]] = {
    "stage": ("xe", "scst", "finetune"),
    "precision": ("auto", "float32", "bfloat16"),
    "sharding": ("replicated", "fsdp"),
    "optimizer.name": ("adam", "rmsprop", "adadelta"),
    "optimizer.schedule": ("linear", "cosine", "constant", "staircase"),
    "loss.coverage_scores": ("raw", "softmax"),
    "text_encoder": tuple(TEXT_ENCODERS),
    "loss.negatives": ("hardest", "all", "softmax"),
    "scst.baseline": ("leave_one_out", "greedy"),
}
# The other numeric keys of the schema must be non-negative. Each model declares the bounds of its fields.
_BOUNDS = {
    **dict.fromkeys(("epochs", "batch_size", "microbatches", "captions_per_image", "length_buckets"), POSITIVE),
    **dict.fromkeys(("log_every", "text_length", "vocabulary.max_words", "vocabulary.max_size"), POSITIVE),
    **dict.fromkeys(("optimizer.decay_every", "loss.sampling_every", "objects.classifier_epochs"), POSITIVE),
    **dict.fromkeys(("scst.samples", "scst.max_words", "stream.shuffle_buffer"), POSITIVE),
    **dict.fromkeys(("loss.word_dropout", "loss.label_smoothing", "loss.baseline_decay"), FRACTION),
    **dict.fromkeys(("feature_memory_fraction", "stream.max_bad_fraction"), FRACTION),
}


def validate_config(config: ConfigDict) -> None:
    """Check every value of a config, and the rules that involve several values.

    Args:
        config: A config built on `base_config`.

    Raises:
        UserError: A value is invalid. The message names its key.
    """
    module_class = get_model_spec(config.model.name).module_class
    fields = {f"model.{field.name}": field for field in dataclasses.fields(module_class)}
    for key, value in flatten_config(config):
        if not key.startswith("model."):
            _check_value(key, value, _CHOICES.get(key), _BOUNDS.get(key, NON_NEGATIVE))
        elif field := fields.get(key):
            choices = typing.get_args(field.type) if typing.get_origin(field.type) is typing.Literal else None
            _check_value(key, value, choices, field.metadata.get(BOUNDS_KEY))
        else:
            raise UserError(f"The model {config.model.name} has no field for {key}. Build the config with base_config.")
    build_model(config).validate_fields()
    _validate_stage(config)
    if is_captioner(config):
        _validate_captioner(config)


def _check_value(key: str, value: Any, choices: tuple[Any, ...] | None, bounds: Bounds | None) -> None:
    if choices and value not in choices:
        raise UserError(f"{key} must be one of {format_names(choices)}, not {value}.")
    if key in ("loss.temperature", "scst.temperature") and not value > 0:
        raise UserError(f"{key} must be above 0, not {value}.")
    if isinstance(value, int | float) and bounds and not bounds.minimum <= value < bounds.limit:
        raise UserError(f"{key} must be at least {bounds.minimum} and below {bounds.limit}, not {value}.")
    if isinstance(value, float) and not math.isfinite(value):
        raise UserError(f"{key} must be finite, not {value}.")


def _validate_stage(config: ConfigDict) -> None:
    if not 0.25 <= config.finetune.crop <= 1:
        raise UserError(f"finetune.crop must be from 0.25 to 1, not {config.finetune.crop}.")
    if config.stage == "finetune" and not config.optimizer.learning_rate:
        raise UserError(
            f"optimizer.learning_rate must be above 0 for stage=finetune, not {config.optimizer.learning_rate}. "
            "To freeze submodules, set frozen."
        )
    if config.stage == "finetune" and config.encoder == region_files.NAME:
        raise UserError(
            f"encoder={config.encoder} reads precomputed features, so stage=finetune has no encoder to train. "
            "Choose one with --set encoder=NAME."
        )
    if config.stage == "scst" and not is_captioner(config):
        raise UserError(f"stage=scst requires a captioner, but model.name is {config.model.name}. Use stage=xe.")


def _validate_captioner(config: ConfigDict) -> None:
    if config.scst.baseline == "leave_one_out" and config.scst.samples < 2:
        raise UserError(f"scst.baseline=leave_one_out requires scst.samples of at least 2, not {config.scst.samples}.")
    if get_task_name(config) == "novel_objects" and config.loss.doubly_stochastic:
        raise UserError(
            f"{config.model.name} has no attention, so loss.doubly_stochastic must be 0, "
            f"not {config.loss.doubly_stochastic}."
        )
    has_fixed_tokenizer = get_task_name(config) == "novel_objects" or build_model(config).has_language_model
    if has_fixed_tokenizer and config.vocabulary.tokenizer != "auto":
        raise UserError(
            f"{config.model.name} determines its tokenizer, so vocabulary.tokenizer must be auto, "
            f"not {config.vocabulary.tokenizer}."
        )
    parse_held_out_objects(config.held_out)
    build_model(config).configure_decoding(DecodeOptions(**config.decode).attention)
