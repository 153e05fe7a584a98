"""The image encoders that a config can name: built-in, registered, or described by a Hugging Face repository."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Shaped

from caption_jax.common.errors import UserError, format_names
from caption_jax.common.files import read_json
from caption_jax.encoders.detr import DETR
from caption_jax.encoders.network import Network
from caption_jax.encoders.pixels import Pixels
from caption_jax.encoders.resnet import ResNet
from caption_jax.encoders.siglip import SigLIP
from caption_jax.encoders.smolvlm import SmolVLMVision
from caption_jax.encoders.transformer import ACTIVATIONS, StackConfig
from caption_jax.encoders.vgg import VGG
from caption_jax.encoders.vision_transformer import VisionTransformer, ViT
from caption_jax.encoders.weights import Parameters, find_weights

_PREPROCESSOR_FILE = "preprocessor_config.json"


@dataclass(frozen=True)
class Architecture:
    """An image network with its default weights and preprocessing.

    Attributes:
        network: The Flax module.
        repository: The Hugging Face repository of the default weights, or `None` if the network has no weights.
        last_stage: The layers that fine-tuning trains by default.
        image_size: The default height and width of the input, in pixels.
        image_sizes: All supported input sizes.
        mean: The per-channel mean for normalization, on a scale from 0 to 1.
        standard_deviation: The per-channel standard deviation, on the same scale.
    """

    network: Network
    repository: str | None
    last_stage: tuple[str, ...]
    image_size: int = 224
    image_sizes: range = range(32, 1345, 32)
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    standard_deviation: tuple[float, ...] = (0.229, 0.224, 0.225)

    def compute_features(
        self, parameters: Parameters, pixels: Shaped[Array, "image row column 3"], precision: Any
    ) -> Any:
        """Normalize images and apply the network.

        Args:
            parameters: The network's `params` collection.
            pixels: RGB values from 0 to 255, `[image, row, column, 3]`.
            precision: The dtype to which the normalized pixels are cast.

        Returns:
            The network's outputs by name, each `[image, ...]`.
        """
        normalized = (pixels / 255 - jnp.array(self.mean)) / jnp.array(self.standard_deviation)
        return self.network.apply({"params": parameters}, normalized.astype(precision))


# As both the mean and the standard deviation, this maps pixels to the range from -1 to 1.
_HALVES = (0.5, 0.5, 0.5)

ENCODERS = {
    "resnet50": Architecture(ResNet((3, 4, 6, 3)), "timm/resnet50.a1_in1k", ("layer4",)),
    "resnet101": Architecture(ResNet((3, 4, 23, 3)), "timm/resnet101.tv_in1k", ("layer4",)),
    "resnet152": Architecture(ResNet((3, 8, 36, 3)), "timm/resnet152.tv_in1k", ("layer4",)),
    "vgg16": Architecture(VGG((2, 2, 3, 3, 3)), "timm/vgg16.tv_in1k", ("features.24", "features.26", "features.28")),
    "vgg19": Architecture(
        VGG((2, 2, 4, 4, 4)), "timm/vgg19.tv_in1k", ("features.28", "features.30", "features.32", "features.34")
    ),
    "siglip": Architecture(
        SigLIP(), "google/siglip-base-patch16-224", ("layers.10", "layers.11"), 224, range(16, 1345), _HALVES, _HALVES
    ),
    "smolvlm": Architecture(
        SmolVLMVision(grid_size=32),
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        ("connector",),
        512,
        range(64, 1345, 64),
        _HALVES,
        _HALVES,
    ),
    "detr": Architecture(DETR(), "facebook/detr-resnet-50", ("decoder.layers.5",), 640),
    "pixels": Architecture(Pixels(), None, (), 32, range(8, 257, 8), _HALVES, _HALVES),
}


# transformers omits default values from a config. These are those of each `model_type`.
_BASE_DEFAULTS = {
    **{"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 12},
    **{"image_size": 224, "patch_size": 16, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6},
}
_FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "vit": {"hidden_act": "gelu", "layer_norm_eps": 1e-12},
    "dinov2": {"hidden_act": "gelu", "patch_size": 14, "mlp_ratio": 4},
    "siglip": {},
    "siglip2": {"num_patches": 256},
    "idefics3": {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32},
}


def register_encoder(name: str, architecture: Architecture) -> None:
    """Register an image encoder, so that the config key `encoder` can name it.

    Args:
        name: The name, which stored runs and features record. Use a new one when the network's outputs change.
        architecture: The network, with its default weights and preprocessing.
    """
    ENCODERS[name] = architecture


def _build_network(family: str, config: Mapping[str, Any], model_config: Mapping[str, Any]) -> VisionTransformer:
    width, hidden_width, activation = config["hidden_size"], config["intermediate_size"], config["hidden_act"]
    if family == "dinov2":
        hidden_width = int(width * config["mlp_ratio"])
    if config.get("use_swiglu_ffn"):
        hidden_width, activation = 2 * 8 * math.ceil(int(hidden_width * 2 / 3) / 8), "swiglu"
    if activation not in ACTIVATIONS:
        raise UserError(f"The encoder's hidden_act ({activation}) must be one of {format_names(ACTIVATIONS)}.")
    counts = config["num_attention_heads"], config["num_hidden_layers"]
    stack = StackConfig(width, hidden_width, *counts, activation, config["layer_norm_eps"])
    if family == "siglip2":
        return SigLIP(stack, config["patch_size"], math.isqrt(config["num_patches"]), has_bilinear_positions=True)
    sizes = stack, config["patch_size"], config["image_size"] // config["patch_size"]
    if family == "idefics3":
        token_width = model_config["text_config"]["hidden_size"]
        return SmolVLMVision(*sizes, block_size=model_config.get("scale_factor", 2), token_width=token_width)
    return (SigLIP if family == "siglip" else ViT)(*sizes)


def find_architecture(name: str, source: str) -> Architecture:
    """Look up an encoder, or build it from the config files of a ViT, DINOv2, SigLIP (2) or SmolVLM checkpoint.

    Args:
        name: A key of `ENCODERS`, or a Hugging Face repository.
        source: The repository or the local path that has those files.

    Returns:
        The architecture.

    Raises:
        UserError: `name` is unknown, a file cannot be read, or the checkpoint is of another family.
    """
    if name in ENCODERS:
        return ENCODERS[name]
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise UserError(
            f"encoder={name} is unknown. Choose from {format_names(ENCODERS)}, or a Hugging Face repository ORG/NAME. "
            "For a local copy of one, also set encoder_weights."
        )
    config_path = find_weights(source, "config.json")
    try:
        stored = read_json(config_path)
        if (family := str(stored.get("model_type")).removesuffix("_vision_model")) not in _FAMILY_DEFAULTS:
            raise UserError(
                f"encoder={name} is a {family} model. The supported kinds are {format_names(_FAMILY_DEFAULTS)}."
            )
        config = _BASE_DEFAULTS | _FAMILY_DEFAULTS[family] | stored.get("vision_config", stored)
        network = _build_network(family, config, stored)
        # `save_pretrained` writes no preprocessing unless it is called on the processor too.
        is_optional = Path(source).expanduser().exists() and not config_path.with_name(_PREPROCESSOR_FILE).exists()
        preprocessing = {} if is_optional else read_json(find_weights(source, _PREPROCESSOR_FILE))
        defaults = (Architecture.mean, Architecture.standard_deviation) if family == "dinov2" else (_HALVES, _HALVES)
        mean, deviation = (
            tuple(preprocessing.get(key, values))
            for key, values in zip(("image_mean", "image_std"), defaults, strict=True)
        )
        # DINOv2's position embeddings are for 518 pixels, but it is used at the size of its processor's crop.
        size = preprocessing.get("crop_size", {"height": 224})["height"] if family == "dinov2" else config["image_size"]
        size = network.grid_size * network.patch_size if family == "siglip2" else size
        last_stage = tuple(f"layers.{index}" for index in range(network.stack.layer_count)[-2:])
    except (TypeError, KeyError, AttributeError, ZeroDivisionError) as error:
        raise UserError(f"The config files of encoder={name} have an unsupported value ({error}).") from None
    step = network.patch_size * network.block_size if isinstance(network, SmolVLMVision) else 1
    sizes = range(max(step, network.patch_size), 1345, step)
    return Architecture(network, name, last_stage, size, sizes, mean, deviation)
