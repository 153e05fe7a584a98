"""Compares the encoders that are built from Hugging Face config files with transformers."""

import json

import jax
import numpy as np
import pytest
from matplotlib import cbook
from support import QUICK_RUN, needs_download

import caption_jax
from caption_jax import UserError
from caption_jax.data.images import load_pixels
from caption_jax.encoders import Encoder

IMAGE_PATH = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
SIZES = {"hidden_size": 12, "num_attention_heads": 2, "num_hidden_layers": 2, "patch_size": 4}
FAMILIES = {
    "vit": ("ViTForImageClassification", "ViTConfig", {"image_size": 24, "intermediate_size": 7, "qkv_bias": False}),
    "dinov2": ("Dinov2Model", "Dinov2Config", {"image_size": 24}),
    "dinov2 giant": ("Dinov2Model", "Dinov2Config", {"image_size": 24, "use_swiglu_ffn": True}),
    "siglip": ("SiglipVisionModel", "SiglipVisionConfig", {"image_size": 24, "intermediate_size": 7}),
    "siglip2": ("Siglip2VisionModel", "Siglip2VisionConfig", {"num_patches": 36, "intermediate_size": 7}),
}


def assert_matches_reference(encoder, reference, mean, standard_deviation):
    import torch

    pixels = load_pixels(IMAGE_PATH, encoder.image_size)[None]
    actual = jax.jit(encoder.compute_features)(encoder.parameters, pixels)
    inputs = torch.tensor((pixels / 255 - mean) / standard_deviation).float().permute(0, 3, 1, 2)
    patch_size, family = reference.config.patch_size, reference.config.model_type
    side = encoder.image_size // patch_size
    with torch.no_grad():
        if family.startswith("siglip2"):
            patches = inputs.unfold(2, patch_size, patch_size).unfold(3, patch_size, patch_size)
            patches = patches.permute(0, 2, 3, 4, 5, 1).reshape(1, side**2, -1)
            outputs = reference(patches, torch.ones(1, side**2, dtype=torch.int32), torch.tensor([[side, side]]))
        else:
            outputs = reference(inputs, **({} if family == "dinov2" else {"interpolate_pos_encoding": True}))
    states = outputs.last_hidden_state
    grid = states[:, -(side**2) :].mT.unflatten(2, (side, side))
    regions = torch.nn.functional.avg_pool2d(grid, 2, ceil_mode=True).flatten(2).mT
    np.testing.assert_allclose(actual["regions"], regions, atol=1e-3)
    np.testing.assert_allclose(
        actual["pooled"], outputs.pooler_output if "siglip" in family else states[:, 0], atol=1e-3
    )


def save_random_model(family, directory):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    model_class, config_class, fields = FAMILIES[family]
    torch.manual_seed(0)
    model = getattr(transformers, model_class)(getattr(transformers, config_class)(**SIZES, **fields)).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    model.bfloat16().save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.4] * 3, "image_std": [0.3] * 3}))
    return getattr(model, "vit", model).float()


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_random_checkpoint_matches_transformers_at_several_sizes(tmp_path, family):
    reference = save_random_model(family, tmp_path)
    for image_size in (24, 16, 38):
        assert_matches_reference(Encoder("org/name", str(tmp_path), image_size, "float32"), reference, 0.4, 0.3)


@pytest.mark.slow
@needs_download
@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "facebook/dinov2-small"])
def test_published_checkpoint_matches_transformers(name):
    reference = pytest.importorskip("transformers").AutoModel.from_pretrained(name).eval()
    statistics = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]) if "dino" in name else (0.5, 0.5)
    encoder = Encoder(name, precision="float32")
    assert encoder.image_size == 224
    assert_matches_reference(encoder, reference, *statistics)


@pytest.mark.slow
def test_model_trains_and_captions_with_a_hub_encoder(tmp_path, scenes):
    save_random_model("siglip", tmp_path)
    settings = {"encoder": "org/name", "encoder_weights": str(tmp_path), "epochs": 1, "length_buckets": 1}
    caption_jax.train("sat_soft", scenes, tmp_path / "run", overrides=QUICK_RUN | settings)
    [result] = caption_jax.load(tmp_path / "run").describe(IMAGE_PATH)
    assert result.attention.shape == (len(result.words), 9)
    assert any(entry["name"].startswith("features/org--name-") for entry in caption_jax.list_cache())


@pytest.mark.parametrize(
    ("config", "message"),
    [({"model_type": "clip"}, "is a clip model"), ({"model_type": "vit", "patch_size": [4, 8]}, "unsupported value")],
)
def test_unsupported_checkpoint_is_rejected(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        Encoder("org/name", str(tmp_path))
