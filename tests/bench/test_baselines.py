"""The PyTorch baselines compute the same results as the JAX code. No test here measures time."""

import re
from dataclasses import dataclass

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import needs_torch

from caption_jax import UserError, load_config
from caption_jax.bench.cases import MODELS, Case
from caption_jax.bench.jax_runner import create_runner
from caption_jax.bench.runner import ARRAYS_FILE
from caption_jax.text.special_tokens import END_ID, FIRST_WORD_ID
from caption_jax.training.reward import CiderReward

pytestmark = [needs_torch, pytest.mark.slow]


@dataclass(frozen=True)
class TinyCase(Case):
    vocab_size = 40
    gallery_size = 20
    language_model_sizes = (2, 24, 8, 4, 10)

    @property
    def config_arguments(self):
        name, overrides = super().config_arguments
        model = load_config(name, overrides).model
        overrides |= {f"model.{key}": 24 for key in model if key.endswith("width") and model[key]}
        overrides["batch_size"] = 2
        if "heads" in model:
            overrides["model.heads"] = 4
        if "decoder_layers" in model:
            overrides |= {"model.encoder_layers": 1, "model.decoder_layers": 2}
        if "views" not in model:
            overrides["scst.max_words"] = 5
        return name, overrides

    def generate_captions(self):
        return super().generate_captions(30)


def create_baseline_runner(case, input_directory):
    from caption_jax.bench.baselines import tasks

    return tasks.create_runner(case, input_directory)


@pytest.mark.parametrize(
    ("model", "task", "shape"),
    [
        *((model, "train", "small") for model in MODELS if "train" in MODELS[model]),
        *((model, "train", "large") for model in ("sat_soft", "up_down", "aoanet", "lstm_p", "camera")),
        ("lstm_p", "beam", "small"),
        ("lstm_p", "scst", "small"),
        ("camera", "retrieve", "small"),
        ("resnet50", "encode", "small"),
        ("sat_hard", "scst", "small"),
        ("aoanet", "scst", "small"),
        ("up_down", "beam", "small"),
        ("sat_soft", "greedy", "small"),
        ("transformer", "beam", "small"),
        ("smolvlm", "beam", "small"),
        ("smolvlm", "scst", "small"),
    ],
)
def test_baseline_matches_jax_and_is_rejected_with_negated_weights(tmp_path, model, task, shape):
    case = TinyCase(model, task, shape, "float32", quick=True)
    create_runner(case).write_inputs(tmp_path)
    runner = create_baseline_runner(case, tmp_path)
    runner.compile_steps()
    assert runner.prepare_timing()["flop_count"] > 0

    pattern = r"texts|variables/base/logits|variables/.*(logits|generator|stem|patches)/kernel"
    arrays = load_file(tmp_path / ARRAYS_FILE)
    negated = {path: -array for path, array in arrays.items() if re.fullmatch(pattern, path)}
    save_file(arrays | negated, tmp_path / ARRAYS_FILE)
    with pytest.raises(UserError, match="differs from"):
        create_baseline_runner(case, tmp_path)


def test_compiled_form_of_additive_attention_matches_jax(tmp_path, monkeypatch):
    case = TinyCase("sat_soft", "train", "small", "float32", quick=True)
    create_runner(case).write_inputs(tmp_path)
    monkeypatch.setattr("torch.compiler.is_compiling", lambda: True)
    assert create_baseline_runner(case, tmp_path).find_mismatch() is None


def pad_captions(captions, step_count):
    """Return tokens and lengths. A caption of `step_count` words has no end token, like a truncated sample."""
    tokens = [[[*words, *[END_ID] * step_count][:step_count] for words in row] for row in captions]
    lengths = [[min(len(words) + 1, step_count) for words in row] for row in captions]
    return np.array(tokens, np.int64), np.array(lengths, np.int64)


@pytest.mark.parametrize(("seed", "first_token_id"), [(0, FIRST_WORD_ID), (1, FIRST_WORD_ID), (2, 9490)])
def test_baseline_cider_reward_equals_jax_reward(seed, first_token_id):
    import torch

    from caption_jax.bench.baselines import reward

    generator = np.random.default_rng(seed)

    def generate_captions(image_count, word_count, max_length):
        lengths = generator.integers(1, max_length + 1, (image_count, 5))
        return [[(first_token_id + generator.integers(0, word_count, n)).tolist() for n in row] for row in lengths]

    # A small vocabulary makes n-grams repeat. The candidates also use two words that the corpus lacks.
    corpus = generate_captions(image_count=30, word_count=6, max_length=9)
    references = corpus[:8]
    candidates = generate_captions(image_count=8, word_count=8, max_length=12)
    candidates[0][0] = references[0][0]
    candidates[1][0] = [first_token_id] * 12
    candidates[2][0] = []
    arguments = (*pad_captions(candidates, 12), *pad_captions(references, 10))

    expected = CiderReward.from_captions(corpus)(*(array.astype(np.int32) for array in arguments))
    actual = reward.CiderReward(corpus, torch.device("cpu"))(*map(torch.from_numpy, arguments))
    assert expected[0, 0] > 1
    np.testing.assert_allclose(actual.numpy(), expected, rtol=1e-4, atol=1e-6)
