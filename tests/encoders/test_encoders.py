"""Compares the image encoders with their PyTorch reference implementations."""

import re

import jax
import numpy as np
import pytest
from matplotlib import cbook
from safetensors.numpy import load_file, save_file
from support import needs_download, needs_torch

from caption_jax import UserError
from caption_jax.data.images import load_pixels
from caption_jax.encoders import Encoder
from caption_jax.encoders.weights import find_weights

IMAGE_PATH = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
IMAGENET_STATISTICS = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        yield torch


def encode_sample_image(torch, encoder, mean, standard_deviation):
    """Return the encoder's outputs for the sample image, and the normalized input tensor for the PyTorch model."""
    pixels = load_pixels(IMAGE_PATH, encoder.image_size)[None]
    actual = jax.device_get(jax.jit(encoder.compute_features)(encoder.parameters, pixels))
    return actual, torch.tensor((pixels / 255 - mean) / standard_deviation).float().permute(0, 3, 1, 2)


def assert_matches_tensor(actual, tensor):
    expected = (tensor.flatten(2).mT if tensor.ndim == 4 else tensor).numpy()
    assert expected.std() > 1e-3
    assert np.abs(actual - expected).max() < 2e-4 * np.abs(expected).max()


def build_torch_vgg(torch, depths):
    layers, channels = [], 3
    for depth, width in zip(depths, (64, 128, 256, 512, 512), strict=True):
        for _ in range(depth):
            layers += [torch.nn.Conv2d(channels, width, 3, padding=1), torch.nn.ReLU()]
            torch.nn.init.kaiming_normal_(layers[-2].weight)
            channels = width
        layers.append(torch.nn.MaxPool2d(2))
    return torch.nn.ModuleDict({"features": torch.nn.Sequential(*layers[:-1])})


def save_weights(module, directory):
    save_file({name: value.numpy() for name, value in module.state_dict().items()}, directory / "model.safetensors")
    return str(directory)


@pytest.mark.slow
@needs_download
@pytest.mark.parametrize("weights", ["microsoft/resnet-50", "timm/resnet50.a1_in1k"])
def test_resnet50_matches_pytorch(torch, transformers, weights):
    """The two repositories contain the same weights under different tensor names."""
    actual, pixels = encode_sample_image(torch, Encoder("resnet50", weights, precision="float32"), *IMAGENET_STATISTICS)
    assert_matches_tensor(actual["regions"], transformers.ResNetModel.from_pretrained("microsoft/resnet-50")(pixels)[0])


@pytest.mark.slow
@needs_download
def test_vgg16_matches_pytorch(torch):
    reference = build_torch_vgg(torch, (2, 2, 3, 3, 3))
    weights = jax.tree.map(torch.from_numpy, load_file(find_weights("timm/vgg16.tv_in1k")))
    assert not reference.load_state_dict(weights, strict=False).missing_keys
    actual, pixels = encode_sample_image(torch, Encoder("vgg16", precision="float32"), *IMAGENET_STATISTICS)
    assert_matches_tensor(actual["regions"], reference["features"](pixels))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "depths"), [("resnet101", [3, 4, 23, 3]), ("resnet152", [3, 8, 36, 3])])
def test_deep_resnet_with_local_weights_matches_pytorch(torch, transformers, tmp_path, name, depths):
    reference = transformers.ResNetModel(transformers.ResNetConfig(depths=depths)).eval()
    for layer in reference.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_var.uniform_(1, 3)
            layer.running_mean.normal_(0, 0.1)
    actual, pixels = encode_sample_image(
        torch, Encoder(name, save_weights(reference, tmp_path), 64, "float32"), *IMAGENET_STATISTICS
    )
    assert_matches_tensor(actual["regions"], reference(pixels)[0])
    with pytest.raises(UserError, match="deeper ResNet"):
        Encoder("resnet50", str(tmp_path)).get_tail_parameters()


@pytest.mark.slow
@needs_torch
def test_vgg19_with_local_weights_matches_pytorch(torch, tmp_path):
    reference = build_torch_vgg(torch, (2, 2, 4, 4, 4))
    actual, pixels = encode_sample_image(
        torch, Encoder("vgg19", save_weights(reference, tmp_path), 64, "float32"), *IMAGENET_STATISTICS
    )
    assert_matches_tensor(actual["regions"], reference["features"](pixels))


@pytest.mark.slow
@needs_download
def test_siglip_matches_pytorch(torch, transformers):
    actual, pixels = encode_sample_image(torch, Encoder("siglip", precision="float32"), 0.5, 0.5)
    states, pooled = transformers.SiglipVisionModel.from_pretrained("google/siglip-base-patch16-224")(pixels)[:2]
    assert_matches_tensor(actual["pooled"], pooled)
    assert_matches_tensor(actual["regions"], torch.nn.functional.avg_pool2d(states.mT.unflatten(2, (14, 14)), 2))


def load_torch_detr(transformers, directory):
    """Load the published weights, renaming the backbone to transformers' ResNet because timm requires torchvision."""
    renames = {
        r"model\.conv1": "model.embedder.embedder.convolution",
        r"model\.bn1": "model.embedder.embedder.normalization",
        r"layer(\d)\.": lambda match: f"encoder.stages.{int(match[1]) - 1}.layers.",
        r"\.conv(\d)\.": lambda match: f".layer.{int(match[1]) - 1}.convolution.",
        r"\.bn(\d)\.": lambda match: f".layer.{int(match[1]) - 1}.normalization.",
        r"downsample\.0": "shortcut.convolution",
        r"downsample\.1": "shortcut.normalization",
    }
    weights = load_file(find_weights("facebook/detr-resnet-50"))
    for pattern, replacement in renames.items():
        weights = {re.sub(pattern, replacement, name): array for name, array in weights.items()}
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    backbone = transformers.ResNetConfig(out_features=["stage1", "stage2", "stage3", "stage4"])
    config = transformers.DetrConfig(backbone_config=backbone, num_labels=91)
    model, loading_info = transformers.DetrForObjectDetection.from_pretrained(
        directory, config=config, output_loading_info=True
    )
    assert not loading_info["missing_keys"]
    return model


@pytest.mark.slow
@needs_download
def test_detr_matches_pytorch(torch, transformers, tmp_path):
    actual, pixels = encode_sample_image(
        torch, Encoder("detr", image_size=384, precision="float32"), *IMAGENET_STATISTICS
    )
    reference = load_torch_detr(transformers, tmp_path)
    outputs = reference(pixels)
    classes = outputs.logits.softmax(-1)[..., :-1]
    top_indices = classes.amax(-1)[0].topk(36).indices
    centers, sizes = outputs.pred_boxes[:, top_indices].chunk(2, -1)
    assert_matches_tensor(actual["regions"][..., :256], outputs.last_hidden_state[:, top_indices])
    assert_matches_tensor(actual["boxes"], torch.cat([centers - sizes / 2, centers + sizes / 2], -1).clamp(0, 1))
    assert_matches_tensor(actual["object_scores"], classes.amax(1))
    person_id, tie_id = 1, 32
    assert set(np.argsort(-actual["object_scores"][0])[:2]) == {person_id, tie_id}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("resnet49",), "Choose from resnet50"),
        (("resnet50", "", 250), "image_size"),
        (("vgg16", "", 0, "half"), "precision"),
    ],
)
def test_encoder_rejects_invalid_arguments(arguments, message):
    with pytest.raises(UserError, match=message):
        Encoder(*arguments)


def test_encoder_rejects_missing_corrupt_or_mismatched_weights(tmp_path):
    with pytest.raises(UserError, match=r"does not contain model\.safetensors"):
        Encoder("vgg16", str(tmp_path)).get_tail_parameters()
    (tmp_path / "model.safetensors").write_bytes(b"truncated")
    with pytest.raises(UserError, match="not a valid safetensors file"):
        Encoder("vgg16", str(tmp_path)).get_tail_parameters()
    save_file({"other": np.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="different network"):
        Encoder("vgg16", str(tmp_path)).get_tail_parameters()
