"""The settings that a run takes from the model that initializes it."""

from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from caption_jax.common import console
from caption_jax.common.errors import UserError
from caption_jax.common.files import PathLike
from caption_jax.config.items import FILE_SETTINGS, flatten_config
from caption_jax.config.loader import list_config_names, load_config
from caption_jax.data import shapes
from caption_jax.storage.model_directory import ModelDescription

_INPUT_KEYS = (
    *("encoder", "encoder_weights", "image_size", "text_encoder", "text_weights", "text_padding"),
    *("vocabulary.tokenizer", "model.prompt", "model.lora_scale"),
)


def _check_model_name(config: ConfigDict, parent: ConfigDict) -> None:
    """Raise `UserError` unless the `--init` model, whose config is `parent`, is of the same kind as `config`."""
    if parent.model.name != config.model.name:
        raise UserError(f"--init is a {parent.model.name} model, not {config.model.name}. Use its config.")


def select_inherited_settings(config: ConfigDict, parent: ConfigDict) -> dict[str, Any]:
    """Select a model's encoders, tokenizer and sizes, which determine whether its weights fit.

    Args:
        config: The config of the new run.
        parent: The config of a model of the same kind.

    Returns:
        The parent's values that differ from those of `config`, by dotted key. The path of pretrained weights is omitted
        if it does not exist on this machine.
    """
    current = dict(flatten_config(config))
    return {
        key: value
        for key, value in flatten_config(parent)
        if (key in _INPUT_KEYS or (key.startswith("model.") and type(value) is int))
        and value != current[key]
        and not (key in FILE_SETTINGS and Path(value).is_absolute() and not Path(value).exists())
    }


def resolve_run_config(
    config: PathLike | ConfigDict,
    overrides: dict[str, Any],
    data: PathLike,
    origin: ModelDescription | None,
    is_resumed: bool,
) -> ConfigDict:
    """Apply, in increasing precedence, the defaults of `shapes`, the inherited settings, and `overrides`.

    Args:
        config: The `config` argument of `train`.
        overrides: Config values by dotted key.
        data: The `data` argument of `train`.
        origin: The description of the `--init` model, or that of a resumed run that had one.
        is_resumed: Whether `origin` is the run's own description.

    Returns:
        The config, with absolute file paths.
    """
    settings = load_config(config, overrides)
    if data == shapes.NAME and not isinstance(config, ConfigDict):
        defaults = shapes.SETTINGS | shapes.MODEL_SETTINGS.get(settings.model.name, {})
        settings = load_config(config, defaults | overrides)
    if origin and not is_resumed:
        _check_model_name(settings, origin.config)
    if (
        origin
        and origin.config.model.name == settings.model.name
        and str(config).partition(":")[0] in list_config_names()
    ):
        inherited = select_inherited_settings(settings, origin.config)
        if inherited := {key: value for key, value in inherited.items() if key not in overrides}:
            changes = " ".join(f"{key}={value}" for key, value in inherited.items())
            console.log_info(f"Using these settings of the --init model: {changes}")
            settings = load_config(settings, inherited)
    files = {key: Path(value).expanduser() for key, value in flatten_config(settings) if key in FILE_SETTINGS and value}
    return load_config(settings, {key: str(path.absolute()) for key, path in files.items() if path.exists()})
