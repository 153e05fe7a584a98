"""Every config key and its default. docs/training.md describes the keys."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict

from caption_jax.decoding.options import DecodeOptions
from caption_jax.encoders.word_vectors import DEFAULT_VECTORS
from caption_jax.models.registry import get_model_spec
from caption_jax.text.vocabulary import MAX_SIZE, MIN_COUNT

# These module fields are set by Flax, the trainer or the decoders, so they have no config key.
_INTERNAL_FIELDS = ("vocab_size", "special_tokens", "text_only", "novel_bonus", "axis_name", "parent", "name")


def base_config(model: str, **fields: Any) -> ConfigDict:
    """Create the default config of a model.

    Args:
        model: The name of a registered model, such as `show_attend_tell`.
        **fields: Values for fields of the model's Flax module, which are the keys under `config.model`.

    Returns:
        A locked config: its values can be changed, but no key can be added.

    Raises:
        UserError: `model` is not registered.
    """
    module_class, task = get_model_spec(model)
    settings = _get_training_defaults()
    settings |= _get_matching_defaults() if task == "matching" else _get_captioning_defaults()
    if task == "novel_objects":
        settings["objects"] = {"names": (), "word_vectors": DEFAULT_VECTORS, "text": "", "classifier_epochs": 6}
        settings["loss"] |= {"coverage": 0.3, "coverage_scores": "raw", "coverage_absent": False}
    model_defaults = {
        field.name: field.default for field in dataclasses.fields(module_class) if field.name not in _INTERNAL_FIELDS
    }
    config = ConfigDict(settings | {"model": {"name": model, **model_defaults}}).lock()
    config.model.update(fields)
    return config


def _get_training_defaults() -> dict[str, Any]:
    return {
        "seed": 0,
        "stage": "xe",
        "encoder": "resnet50",
        "encoder_weights": "",
        "image_size": 0,
        "precision": "auto",
        "epochs": 16,
        "train_steps": 0,
        "eval_every_steps": 0,
        "warm_epochs": 0,
        "patience": 8,
        "batch_size": 24,
        "captions_per_image": 5,
        "length_buckets": 4,
        "checkpoint_minutes": 10.0,
        "log_every": 25,
        "frozen": (),
        "rematerialize": False,
        "sharding": "replicated",
        "feature_memory_fraction": 0.5,
        "finetune": {"layers": (), "learning_rate": 1e-4, "flip": True, "crop": 0.875},
        # `stage=finetune` applies these overrides before the user's.
        "finetune_stage": {"epochs": 4, "optimizer": {"learning_rate": 1e-4, "schedule": "linear"}},
        "optimizer": {
            "name": "adam",
            "learning_rate": 4e-3,
            "schedule": "linear",
            "warmup_steps": 100,
            "decay_every": 3,
            "decay_factor": 0.8,
            "plateau_patience": 0,
            "weight_decay": 0.1,
            "l2": 0.0,
            "clip_norm": 1.0,
            "clip_value": 0.0,
        },
    }


def _get_captioning_defaults() -> dict[str, Any]:
    return {
        "microbatches": 1,
        "stream": {
            "enabled": True,
            "sample_images": 50_000,
            "validation_images": 5000,
            "shuffle_buffer": 10_000,
            "workers": 0,
            "max_bad_fraction": 0.05,
        },
        "meteor": True,
        "held_out": (),
        "frequency_bias": False,
        "vocabulary": {"tokenizer": "auto", "min_count": MIN_COUNT, "max_size": MAX_SIZE, "max_words": 64},
        "loss": {
            "label_smoothing": 0.2,
            "word_dropout": 0.1,
            "per_caption": False,
            "doubly_stochastic": 0.0,
            "sampling_increase": 0.0,
            "sampling_every": 5,
            "sampling_limit": 0.25,
            "reinforce": 1.0,
            "entropy": 0.0,
            "baseline_decay": 0.9,
        },
        "scst": {"baseline": "leave_one_out", "samples": 5, "max_words": 20, "temperature": 0.6},
        "decode": dataclasses.asdict(DecodeOptions()),
        # `stage=scst` applies these overrides before the user's.
        "scst_stage": {
            "epochs": 4,
            "optimizer": {"learning_rate": 1e-4, "schedule": "linear", "plateau_patience": 0, "weight_decay": 0.0},
        },
    }


def _get_matching_defaults() -> dict[str, Any]:
    return {
        "text_encoder": "bert",
        "text_weights": "",
        "text_length": 64,
        "text_padding": False,
        "loss": {"negatives": "hardest", "margin": 0.2, "temperature": 0.05, "diversity": 0.01},
    }
