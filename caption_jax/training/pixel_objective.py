"""Training from pixels: the encoder runs inside the step, with augmentation if it is fine-tuned."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Key, UInt8
from ml_collections import ConfigDict

from caption_jax.common.errors import UserError, format_names
from caption_jax.config.builders import build_model
from caption_jax.data.batches import PairBatch
from caption_jax.encoders.architectures import Architecture
from caption_jax.encoders.encoder import TUNED_ENCODER_KEY, Encoder
from caption_jax.models import Noise
from caption_jax.ops import cast_kernels
from caption_jax.training.initialization import InitializationSource
from caption_jax.training.objective_base import Metrics, Objective, Total, create_static_field

_DIRECTION_WORD = re.compile(r"\b(left|right)", re.IGNORECASE)


def has_direction_word(captions: Iterable[str]) -> bool:
    """Return whether a caption mentions left or right."""
    return any(map(_DIRECTION_WORD.search, captions))


def get_loading_size(config: ConfigDict, encoder: Encoder) -> int:
    """Return the size of a batch's pixels, at which even the smallest crop has the encoder's input resolution."""
    return round(encoder.image_size / config.finetune.crop) if config.stage == "finetune" else encoder.image_size


def crop_randomly(key: Key[Array, ""], pixels: UInt8[Array, "row column 3"], size: int) -> Float[Array, "size size 3"]:
    """Crop a random box whose height and width are at least `size`, and resize it.

    Args:
        key: A random key.
        pixels: A square image, `[row, column, 3]`.
        size: The output height and width.

    Returns:
        The crop in float32, `[size, size, 3]`.
    """
    extent_key, corner_key = jax.random.split(key)
    extents = jax.random.uniform(extent_key, (2,), minval=size, maxval=len(pixels))
    corner = jax.random.uniform(corner_key, (2,)) * (len(pixels) - extents)
    scale = size / extents
    return jax.image.scale_and_translate(
        pixels.astype(jnp.float32), (size, size, 3), (0, 1), scale, -corner * scale, "linear"
    )


def flip_randomly(key: Key[Array, ""], pixels: Array, has_direction_word: Bool[Array, " image"]) -> Array:
    """Flip each image horizontally with probability 0.5.

    Args:
        key: A random key.
        pixels: The images, `[image, row, column, 3]`.
        has_direction_word: `[image]`. Images whose captions mention left or right are never flipped.

    Returns:
        The images, with the same shape.
    """
    should_flip = jax.random.bernoulli(key, 0.5, has_direction_word.shape) & ~has_direction_word
    return jnp.where(should_flip[:, None, None, None], pixels[:, :, ::-1], pixels)


class PixelObjective(Objective):
    """Wraps an objective so that it computes its features from augmented pixels.

    Attributes:
        objective: The wrapped objective.
        frozen_layers: The parameters of the encoder layers that are not among the variables.
        architecture: The encoder's architecture.
        size: The encoder's input height and width.
        precision: The encoder's compute dtype.
        names: The feature arrays that the model reads.
        flip: Whether to flip images at random.
    """

    objective: Objective
    frozen_layers: Any
    architecture: Architecture = create_static_field()
    size: int = create_static_field()
    precision: Any = create_static_field()
    names: tuple[str, ...] = create_static_field()
    flip: bool = create_static_field()

    @property
    def has_large_matrices(self) -> bool:
        """True if the encoder has weights, whose multiplications then take most of the time."""
        return bool(self.architecture.repository)

    def initial_state(self) -> dict[str, Array]:
        """Return the initial state of the wrapped objective."""
        return self.objective.initial_state()

    def next_state(self, state: dict[str, Array], metrics: Metrics) -> dict[str, Array]:
        """Delegate to the wrapped objective."""
        return self.objective.next_state(state, metrics)

    def __call__(self, variables: Any, batch: Any, key: Key[Array, ""], state: Any) -> tuple[Total, Metrics]:
        """Replace the pixels in `batch` with encoder features, and call the wrapped objective."""
        field = "images" if isinstance(batch, PairBatch) else "features"
        crop_key, flip_key = (Noise(key).draw_key(name) for name in ("crops", "flips"))
        inputs = getattr(batch, field)
        # LSTM-P's batches of unpaired text have no pixels.
        if (pixels := inputs.get("pixels")) is not None:
            if pixels.shape[1] > self.size:
                crop_keys = jax.random.split(crop_key, len(pixels))
                pixels = jax.vmap(crop_randomly, (0, 0, None))(crop_keys, pixels, self.size)
            if self.flip:
                pixels = flip_randomly(flip_key, pixels, inputs["has_direction_word"])
            tuned_layers = variables["params"].get(TUNED_ENCODER_KEY, {})
            parameters = cast_kernels(self.frozen_layers | tuned_layers, self.precision)
            arrays = self.architecture.compute_features(parameters, pixels, self.precision)
            features = {name: arrays[name] for name in self.names if name in arrays}
            batch = batch.replace(**{field: features | {"mask": inputs["mask"]}})
        return self.objective(variables, batch, key, state)


def list_tuned_layers(config: ConfigDict, encoder: Encoder) -> list[str]:
    """Resolve `finetune.layers` to layer names. A prefix such as `layer4` matches `layer4.0`, `layer4.1` and so on.

    Args:
        config: The run's config. An empty `finetune.layers` selects the encoder's last stage.
        encoder: The encoder to fine-tune.

    Returns:
        The sorted layer names. There are none unless `stage` is `finetune`.

    Raises:
        UserError: If the encoder has no weights, or a prefix matches no layer.
    """
    if config.stage != "finetune":
        return []
    layers = list(encoder.parameters)
    if not layers:
        raise UserError(f"The encoder {encoder.name} has no weights to fine-tune. Choose a pretrained encoder.")
    matches = {
        prefix: [layer for layer in layers if prefix == "all" or f"{layer}.".startswith(f"{prefix}.")]
        for prefix in config.finetune.layers or encoder.architecture.last_stage
    }
    if unknown := [prefix for prefix, matched_layers in matches.items() if not matched_layers]:
        raise UserError(
            f"finetune.layers contains {format_names(unknown)}, but {encoder.name} has: all, "
            f"{format_names(layers, 60)}. Choose from these."
        )
    return sorted({layer for matched_layers in matches.values() for layer in matched_layers})


def build_pixel_objective(objective: Objective, config: ConfigDict, encoder: Encoder) -> PixelObjective:
    """Wrap `objective` with `encoder`, whose layers are frozen except for those of `list_tuned_layers`."""
    tuned_layers, names = list_tuned_layers(config, encoder), tuple(build_model(config).feature_names)
    frozen_layers = {name: layer for name, layer in encoder.parameters.items() if name not in tuned_layers}
    settings = encoder.image_size, encoder.precision, names, config.stage == "finetune" and config.finetune.flip
    return PixelObjective(objective, cast_kernels(frozen_layers, encoder.precision), encoder.architecture, *settings)


class PixelTask:
    """Wraps a task whose batches contain pixels. With `stage=finetune`, it adds encoder layers to the variables.

    Args:
        task: The wrapped task, which supplies every attribute that this class does not define.
        config: The run's config.
        encoder: The pretrained encoder.
    """

    def __init__(self, task: Any, config: ConfigDict, encoder: Encoder) -> None:
        self._task, self._encoder = task, encoder
        self._layers = list_tuned_layers(config, encoder)
        self.objective = build_pixel_objective(task.objective, config, encoder)
        self.warm_objective = self.objective.replace(objective=task.warm_objective)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._task, name)

    def initialize_variables(self, tail: Mapping[str, Any], initialization: InitializationSource) -> dict[str, Any]:
        """Implement `Task.initialize_variables`, and extend `frozen` with inherited layers that are not selected."""
        variables = self._task.initialize_variables(tail, initialization)
        pretrained_layers = {name: self._encoder.parameters[name] for name in self._layers}
        tuned_layers = pretrained_layers | variables["params"].get(TUNED_ENCODER_KEY, {})
        # Layers that the parent run tuned are frozen, unless this run selects them too.
        self.frozen = (
            *self._task.frozen,
            *(f"{TUNED_ENCODER_KEY}/{name}" for name in tuned_layers if name not in self._layers),
        )
        return variables | {"params": variables["params"] | ({TUNED_ENCODER_KEY: tuned_layers} if tuned_layers else {})}
