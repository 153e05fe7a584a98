"""Construction of models and batch layouts from a config."""

from typing import Any

from ml_collections import ConfigDict

from caption_jax.features import region_files
from caption_jax.models.registry import TaskName, get_model_spec
from caption_jax.runtime.mesh import DeviceMesh
from caption_jax.text.special_tokens import FIRST_WORD_ID, WORD_SPECIAL_TOKENS, SpecialTokens


def get_task_name(config: ConfigDict) -> TaskName:
    """Look up the task of a config's model.

    Args:
        config: A config built on `base_config`.

    Returns:
        The task under which the model is registered.
    """
    return get_model_spec(config.model.name).task


def is_captioner(config: ConfigDict) -> bool:
    """Test whether a config's model generates captions.

    Args:
        config: A config built on `base_config`.

    Returns:
        False for an image-text matching model, and True for any other.
    """
    return get_task_name(config) != "matching"


def build_model(
    config: ConfigDict, vocab_size: int = FIRST_WORD_ID, special_tokens: SpecialTokens = WORD_SPECIAL_TOKENS
) -> Any:
    """Construct a config's Flax module.

    Args:
        config: A config built on `base_config`.
        vocab_size: The number of token ids. A matching model ignores it.
        special_tokens: The tokenizer's special token ids. A matching model ignores them.

    Returns:
        The unbound module, with the fields of `config.model`.
    """
    fields = config.model.to_dict()
    module_class = get_model_spec(fields.pop("name")).module_class
    if is_captioner(config):
        return module_class(vocab_size=vocab_size, special_tokens=special_tokens, **fields)
    # Zero-shot similarity requires image and text features from the same pretrained model.
    fields["zero_shot"] = fields["zero_shot"] and config.encoder == config.text_encoder
    return module_class(**fields)


def needs_boxes(config: ConfigDict) -> bool:
    """Test whether a matching model requires the dataset to provide bounding boxes.

    Args:
        config: The config of a matching model.

    Returns:
        Whether it encodes the positions of precomputed regions, whose boxes cannot be derived from a grid.
    """
    return config.encoder == region_files.NAME and config.model.position and config.model.self_attention


def get_batch_layout(config: ConfigDict, mesh: DeviceMesh) -> dict[str, int]:
    """Collect the keyword arguments that the batch samplers take from the config and the mesh.

    Args:
        config: A config built on `base_config`.
        mesh: The training devices.

    Returns:
        The arguments. `device_count` is the number of shards in a batch, so each microbatch counts as a device.
    """
    return {
        "batch_size": config.batch_size,
        "captions_per_row": config.captions_per_image,
        "bucket_count": config.length_buckets,
        "device_count": mesh.device_count * config.get("microbatches", 1),
        "seed": config.seed,
    }
