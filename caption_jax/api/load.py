"""`load`: creates a captioning or retrieval pipeline from model directories."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from caption_jax.common.errors import UserError, format_names, parse_name_list
from caption_jax.common.files import PathLike
from caption_jax.config.builders import is_captioner
from caption_jax.config.items import FILE_SETTINGS
from caption_jax.decoding.options import DecodeOptions
from caption_jax.inference.caption_pipeline import CaptionPipeline
from caption_jax.inference.loaded_model import LoadedModel
from caption_jax.inference.retrieval_pipeline import RetrievalPipeline
from caption_jax.runtime.compilation import configure_process
from caption_jax.text.object_names import normalize_object_names

_MACHINE_SETTINGS = ("precision", *FILE_SETTINGS)


def load(
    model: PathLike | Sequence[PathLike] | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    beam: int | None = None,
    objects: str | Sequence[str] = (),
) -> Any:
    """Load a model or an ensemble for inference.

    Args:
        model: A run, an export, `pretrained:NAME` or a Hugging Face repository, or a list of them for an ensemble. The
            default is `pretrained:smolvlm`.
        overrides: Values by dotted key, as for `--set`. Only `decode.*`, `precision` and the paths of pretrained
            weights can change.
        beam: The beam size, as a shorthand for `decode.beam`.
        objects: Object names to add to those that an LSTM-P model was trained with, as a list or a comma-separated
            string.

    Returns:
        A `CaptionPipeline`, or for CAMERA a `RetrievalPipeline`.

    Raises:
        UserError: If a model cannot be read, an override is not allowed, or the models cannot form an ensemble.
    """
    configure_process()
    overrides = dict(overrides or {}) | ({} if beam is None else {"decode.beam": beam})
    objects = normalize_object_names(parse_name_list(objects))
    if immutable_keys := [key for key in overrides if not key.startswith("decode.") and key not in _MACHINE_SETTINGS]:
        mutable_keys = [*(f"decode.{option.name}" for option in dataclasses.fields(DecodeOptions)), *_MACHINE_SETTINGS]
        raise UserError(
            f"A trained model cannot change {format_names(immutable_keys)}. "
            f"It can change {format_names(mutable_keys, 30)}."
        )
    paths = [model] if model is None or isinstance(model, str | os.PathLike) else list(model)
    if not paths:
        raise UserError("model is an empty list. Pass at least one model.")
    loaded_models = [LoadedModel(path, overrides, objects) for path in paths]
    captioner_flags = [is_captioner(loaded_model.config) for loaded_model in loaded_models]
    if any(captioner_flags) != all(captioner_flags):
        raise UserError("An ensemble cannot mix captioners with camera models. Pass models of one kind.")
    return CaptionPipeline(loaded_models) if all(captioner_flags) else RetrievalPipeline(loaded_models)
