"""Conversion of configs to flat items and to plain dictionaries."""

from collections.abc import Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict

# These keys give the locations of pretrained weights, which may differ between machines.
FILE_SETTINGS = ("encoder_weights", "text_weights", "objects.word_vectors")
# These keys do not change the trained weights: they affect only logging, checkpointing, memory use and file locations.
INCIDENTAL_SETTINGS = (
    *("checkpoint_minutes", "log_every", "meteor", "rematerialize", "feature_memory_fraction", "sharding"),
    *("stream.workers", "stream.max_bad_fraction", *FILE_SETTINGS),
)


def flatten_config(settings: Mapping[str, Any] | ConfigDict, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Iterate over the leaves of a nested config.

    Args:
        settings: A config or a nested mapping.
        prefix: A prefix for every key.

    Yields:
        Each dotted key, such as `optimizer.name`, and its value. Lists are converted to tuples.
    """
    for key, value in settings.items():
        if isinstance(value, Mapping | ConfigDict):
            yield from flatten_config(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", tuple(value) if isinstance(value, list) else value


def serialize_config(config: ConfigDict) -> dict[str, Any]:
    """Convert a config to the form that `model.json` stores and `restore_config` reads.

    Args:
        config: A config built on `base_config`.

    Returns:
        A nested dictionary, without the stage overrides such as `scst_stage`.
    """
    return {key: value for key, value in config.to_dict().items() if not key.endswith("_stage")}
