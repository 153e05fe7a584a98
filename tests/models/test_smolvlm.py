"""Compares SmolVLM with transformers, and its cached decoding with teacher forcing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import cbook
from support import assert_close, needs_download
from tiny_smolvlm import write_checkpoint

from caption_jax import UserError, load_config
from caption_jax.config.builders import build_model
from caption_jax.data.images import load_image, load_pixels
from caption_jax.decoding.options import DecodeOptions, decode
from caption_jax.features.factory import create_feature_source, create_language_model
from caption_jax.models import BoundCaptioner, Noise
from caption_jax.models.captioner import shift_targets

IMAGE_PATH = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
REPOSITORY = "HuggingFaceTB/SmolVLM-256M-Instruct"


def load_captioner(settings):
    config = load_config("smolvlm", settings)
    language_model, encoder = create_language_model(config), create_feature_source(config).encoder
    tokenizer, pixels = language_model.tokenizer, load_pixels(IMAGE_PATH, encoder.image_size)[None]
    features = jax.jit(encoder.compute_features)(encoder.parameters, pixels)
    module = build_model(config, tokenizer.vocab_size, tokenizer.special_tokens)
    mask = np.ones(features["regions"].shape[:2], bool)
    return BoundCaptioner(module, language_model.variables), features | {"mask": mask}, pixels


def add_random_adapters(model, features):
    params = jax.eval_shape(
        lambda: model.module.apply(model.variables, features, rngs=jax.random.key(0), mutable="params")[1]
    )
    generator = np.random.default_rng(0)
    params = jax.tree.map(lambda leaf: 0.1 * generator.standard_normal(leaf.shape, np.float32), params)
    return model.replace(variables=model.variables | params)


@jax.jit(static_argnums=2)
def decode_and_rescore(model, features, options):
    hypotheses = decode([model], [features], options, jax.random.key(0))
    inputs = shift_targets(jnp.moveaxis(hypotheses.tokens, 2, 0), model.module.special_tokens.bos_id)
    outputs, extras = model.forward_sequence(*model.encode(features, Noise()), inputs, Noise())
    return hypotheses, jnp.moveaxis(model.readout(outputs, Noise()), 0, 2), jnp.moveaxis(extras["attention"], 0, 2)


def assert_matches_reference(model, features, pixels, reference):
    import torch

    hypotheses, log_probs, _ = decode_and_rescore(model, features, DecodeOptions("greedy", max_length=8))
    base, special_tokens = model.variables["base"], model.module.special_tokens
    image_tokens = [reference.config.image_token_id] * features["regions"].shape[1]
    prompt = [*base["before_image"].tolist(), *image_tokens, *base["after_image"].tolist(), special_tokens.bos_id]
    image = torch.tensor(pixels / 127.5 - 1).float().permute(0, 3, 1, 2)[None]
    embeddings = []
    reference.model.connector.register_forward_hook(lambda module, inputs, output: embeddings.append(output))
    expected = reference.generate(
        torch.tensor([prompt]),
        pixel_values=image,
        max_new_tokens=8,
        min_new_tokens=8,
        suppress_tokens=list(special_tokens.suppressed_ids),
        output_logits=True,
        return_dict_in_generate=True,
    )
    np.testing.assert_allclose(features["regions"], embeddings[0], atol=1e-3)
    np.testing.assert_allclose(log_probs[0, 0], torch.cat(expected.logits).log_softmax(-1), atol=1e-3)
    assert hypotheses.tokens[0, 0].tolist() == expected.sequences[0, -8:].tolist()
    return prompt


def load_reference(source):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    return transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "image_size"), [(jnp.bfloat16, 24), (np.float32, 16)])
def test_adapted_model_matches_transformers_with_merged_weights(tmp_path, dtype, image_size):
    model, features, pixels = load_captioner(write_checkpoint(tmp_path, dtype) | {"image_size": image_size})
    model, reference = add_random_adapters(model, features), load_reference(tmp_path)
    params = model.variables["params"]
    for index, layer in enumerate(reference.model.text_model.layers):
        fused, output = (2 * params[f"{n}_down"][index] @ params[f"{n}_up"][index] for n in ("projections", "output"))
        for name, update in zip("qkvo", [*np.split(fused, [24, 32], axis=1), output], strict=True):
            getattr(layer.self_attn, f"{name}_proj").weight.detach().numpy()[...] += update.T
    assert_matches_reference(model, features, pixels, reference)


@pytest.mark.slow
@needs_download
def test_published_model_and_its_chat_template_match_transformers():
    reference, (model, *inputs) = load_reference(REPOSITORY), load_captioner({"precision": "float32"})
    prompt = assert_matches_reference(model, *inputs, reference)
    processor = pytest.importorskip("transformers").AutoProcessor.from_pretrained(REPOSITORY, do_image_splitting=False)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": model.module.prompt}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    assert processor(text=text, images=[load_image(IMAGE_PATH)])["input_ids"] == [prompt]


@pytest.mark.slow
def test_beam_search_scores_and_attention_equal_teacher_forcing(tmp_path):
    model, features, _ = load_captioner(write_checkpoint(tmp_path))
    features = {name: np.concatenate([array, array[:, ::-1]]) for name, array in features.items()}
    options = DecodeOptions(beam=3, n_best=3, length_penalty=0.0, max_length=6)
    hypotheses, log_probs, attention = decode_and_rescore(add_random_adapters(model, features), features, options)
    mask = np.arange(6) < hypotheses.lengths[..., None]
    token_log_probs = np.take_along_axis(log_probs, hypotheses.tokens[..., None], -1)[..., 0]
    assert_close(hypotheses.scores, (token_log_probs * mask).sum(-1))
    assert_close(hypotheses.extras["attention"][mask], attention[mask])
    assert_close(attention.sum(-1), np.ones((2, 3, 6)))


@pytest.mark.parametrize("settings", [{"encoder": "pixels"}, {"encoder": "bottom_up"}, {"encoder_weights": "random"}])
def test_encoder_without_a_language_model_is_rejected(settings):
    with pytest.raises(UserError, match="Use encoder=smolvlm"):
        create_language_model(load_config("smolvlm", settings))
