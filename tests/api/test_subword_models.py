"""Trains, resumes, exports and decodes models with sub-word tokens."""

import json

import numpy as np
import pytest
from support import QUICK_RUN, assert_equal, read_latest_arrays, read_log_entries
from tiny_smolvlm import write_checkpoint

import caption_jax
from caption_jax import UserError
from caption_jax.text.byte_pairs import learn_byte_pairs
from caption_jax.text.subwords import SubwordTokenizer
from caption_jax.text.vocabulary import WordTokenizer, split_words
from caption_jax.training.reward import CiderReward
from caption_jax.training.subword_reward import SubwordReward


def pad_captions(captions, eos_id):
    length = 1 + max(len(tokens) for row in captions for tokens in row)
    tokens = [[[*caption, *[eos_id] * (length - len(caption))] for caption in row] for row in captions]
    return np.array(tokens, np.int32), np.array([[len(caption) + 1 for caption in row] for row in captions], np.int32)


def test_subword_reward_equals_the_reward_on_words():
    references = [["A red dog runs.", "The dog cannot run!"], ["Two cats sit.", "A red cat sits, too."]]
    samples = [["a RED dog runs", "Zebra yak zebra dog"], ["Two cats, sit", "The dog cannot run."]]
    subwords = SubwordTokenizer(learn_byte_pairs(references[0], 1, 270))
    words = WordTokenizer(word for row in references + samples for text in row for word in split_words(text))

    def compute_rewards(tokenizer, create_reward):
        encoded = [[list(map(tokenizer.encode_text, row)) for row in texts] for texts in (samples, references)]
        arrays = [array for captions in encoded for array in pad_captions(captions, tokenizer.special_tokens.eos_id)]
        return create_reward(encoded[1])(*arrays)

    expected = compute_rewards(words, CiderReward.from_captions)
    assert expected[0, 0] > expected[0, 1] > 0
    actual = compute_rewards(subwords, lambda captions: SubwordReward.from_captions(captions, subwords))
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.slow
def test_learned_tokenizer_keeps_case_and_punctuation_through_export_and_init(scenes, tmp_path):
    images = sorted(scenes.rglob("*.png"))[:20]
    rows = [{"image": str(path), "caption": "A Shape, here!", "split": "train"} for path in images]
    rows[0]["split"] = rows[1]["split"] = "val"
    (data := tmp_path / "captions.json").write_text(json.dumps(rows))
    settings = QUICK_RUN | {"epochs": 12, "patience": 0, "batch_size": 4, "optimizer.learning_rate": 0.05}
    caption_jax.train("sat_soft", data, tmp_path / "run", overrides=settings | {"vocabulary.tokenizer": "bpe"})
    caption_jax.export(tmp_path / "run", tmp_path / "export")
    [result] = caption_jax.load(tmp_path / "export").describe(images[0])
    assert result.caption == "A Shape, here!"
    assert result.attention.shape == (3, 16) and result.words == result.caption.split()
    with pytest.raises(UserError, match=r"vocabulary\.tokenizer=bpe"):
        overrides = settings | {"vocabulary.tokenizer": "auto"}
        caption_jax.train("sat_soft", data, tmp_path / "child", init=tmp_path / "export", overrides=overrides)


@pytest.mark.slow
def test_pretrained_tokenizer_is_stored_with_the_run(scenes, tmp_path):
    write_checkpoint(tmp_path / "source")
    settings = QUICK_RUN | {"epochs": 1, "vocabulary.tokenizer": str(tmp_path / "source")}
    caption_jax.train("sat_soft", scenes, tmp_path / "run", overrides=settings)
    (tmp_path / "source" / "tokenizer.json").unlink()
    assert len(caption_jax.load(tmp_path / "run").vocabulary.encode_text("short caption")) == 2


@pytest.mark.slow
def test_smolvlm_stores_only_adapters_and_continues_with_self_critical_training(scenes, tmp_path):
    settings = write_checkpoint(tmp_path / "base") | {"batch_size": 8, "log_every": 1, "meteor": False}
    settings |= {"optimizer.learning_rate": 0.03, "optimizer.schedule": "constant", "optimizer.warmup_steps": 0}
    settings |= {"decode.max_length": 12, "model.lora_rank": 4, "scst.max_words": 8}
    for name, epochs in [("run", 2), ("resumed", 1), ("resumed", 2)]:
        caption_jax.train("smolvlm", scenes, tmp_path / name, overrides=settings | {"epochs": epochs})
    assert_equal(arrays := read_latest_arrays(tmp_path / "run"), read_latest_arrays(tmp_path / "resumed"))
    assert max(array.size for array in arrays.values()) == 2 * 4 * 40
    losses = [entry["loss"] for entry in read_log_entries(tmp_path / "run", "train")]
    assert losses[-1] < losses[0] - 0.5

    caption_jax.export(tmp_path / "run", tmp_path / "export")
    assert sum(path.stat().st_size for path in (tmp_path / "export").iterdir()) < 12_000
    image = next(scenes.rglob("*.png"))
    [result] = caption_jax.load(tmp_path / "export").describe(image, prefix="A red", min_length=5)
    assert result.caption.startswith("A red") and result.attention.shape == (len(result.words), 9)

    overrides = settings | {"stage": "scst"}
    caption_jax.train("smolvlm", scenes, tmp_path / "scst", init=tmp_path / "export", overrides=overrides)
    assert all(entry["reward"] >= 0 for entry in read_log_entries(tmp_path / "scst", "train"))
    assert read_latest_arrays(tmp_path / "scst")["step"] == 5


@pytest.mark.parametrize("config", ["lstm_p", "smolvlm"])
def test_model_with_a_fixed_tokenizer_rejects_another(config):
    with pytest.raises(UserError, match=r"vocabulary\.tokenizer must be auto"):
        caption_jax.load_config(config, {"vocabulary.tokenizer": "bpe"})
