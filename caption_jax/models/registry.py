"""The models that a config can name."""

from typing import Any, Literal, NamedTuple

from caption_jax.common.errors import UserError, format_names
from caption_jax.models.aoanet import AoANet
from caption_jax.models.camera import CAMERA
from caption_jax.models.captioner import Captioner
from caption_jax.models.lstm_p import LSTMP
from caption_jax.models.sca_cnn import SCACNN
from caption_jax.models.show_attend_tell import ShowAttendTell
from caption_jax.models.smolvlm import SmolVLM
from caption_jax.models.transformer import Transformer
from caption_jax.models.up_down import UpDown

TaskName = Literal["captioning", "novel_objects", "matching"]


class ModelSpec(NamedTuple):
    """A registered model.

    Attributes:
        module_class: The Flax module. Its fields are the config keys under `model`.
        task: Selects the other config keys, the batches, the objective and the validation.
    """

    module_class: Any
    task: TaskName


MODELS = {
    "show_attend_tell": ModelSpec(ShowAttendTell, "captioning"),
    "sca_cnn": ModelSpec(SCACNN, "captioning"),
    "up_down": ModelSpec(UpDown, "captioning"),
    "aoanet": ModelSpec(AoANet, "captioning"),
    "transformer": ModelSpec(Transformer, "captioning"),
    "smolvlm": ModelSpec(SmolVLM, "captioning"),
    "lstm_p": ModelSpec(LSTMP, "novel_objects"),
    "camera": ModelSpec(CAMERA, "matching"),
}


def register(name: str, captioner: type[Captioner]) -> None:
    """Register a captioner, so that `base_config` can name it and `load` can open its runs.

    Args:
        name: The value of `model.name` in configs and in stored runs.
        captioner: A subclass of `Captioner`. Each of its fields becomes a config key under `model`.
    """
    MODELS[name] = ModelSpec(captioner, "captioning")


def get_model_spec(name: str) -> ModelSpec:
    """Look up a registered model.

    Args:
        name: The value of `model.name`.

    Returns:
        The model's class and task.

    Raises:
        UserError: No model has that name.
    """
    if name not in MODELS:
        raise UserError(
            f"There is no model {name}. Set model.name to one of {format_names(MODELS)}. For a custom model, import "
            "the file that registers it, or run: caption-jax --define FILE.py COMMAND ..."
        )
    return MODELS[name]
