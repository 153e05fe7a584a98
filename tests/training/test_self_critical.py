"""The CIDEr-D reward and self-critical sequence training."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocoevalcap.cider.cider import Cider
from support import CAPTIONERS, DATA_DIRECTORY, assert_close, create_random_batch, create_random_variables, needs_data

from caption_jax.common.files import read_json
from caption_jax.data.reading import read_dataset
from caption_jax.decoding import Hypotheses
from caption_jax.models import Noise
from caption_jax.runtime.mesh import DeviceMesh
from caption_jax.text.special_tokens import END_ID, UNKNOWN_ID, WORD_SPECIAL_TOKENS
from caption_jax.text.vocabulary import WordTokenizer, split_words
from caption_jax.training.reward import CiderReward
from caption_jax.training.self_critical import Rollout, SelfCritical
from caption_jax.training.step import TrainState, train_step

KEY = jax.random.key(0)


def pad_captions(images, caption_count, step_count):
    tokens, lengths = (
        np.zeros((len(images), caption_count, step_count), np.int32),
        np.zeros((len(images), caption_count), np.int32),
    )
    for row, image in enumerate(images):
        for column, words in enumerate(image):
            tokens[row, column, : len(words)], lengths[row, column] = words, len(words) + 1
    return tokens, lengths


def compute_rewards(candidates, references, caption_count=3, step_count=9):
    reward = CiderReward.from_captions(references)
    return jax.jit(CiderReward.__call__)(
        reward,
        *pad_captions(candidates, len(candidates[0]), step_count),
        *pad_captions(references, caption_count, step_count),
    )


def compute_official_scores(candidates, references):
    texts = [
        {index: [" ".join(map(str, [*words, END_ID])) for words in image] for index, image in enumerate(corpus)}
        for corpus in (references, candidates)
    ]
    return Cider().compute_score(*texts)[1]


def generate_captions(max_token_id):
    return st.lists(st.integers(1, max_token_id), max_size=8)


@given(
    st.lists(
        st.tuples(generate_captions(5), st.lists(generate_captions(4), min_size=1, max_size=3)), min_size=4, max_size=4
    )
)
def test_reward_equals_pycocoevalcap(images):
    candidates, references = [[words] for words, _ in images], [texts for _, texts in images]
    assert_close(compute_rewards(candidates, references)[:, 0], compute_official_scores(candidates, references))


@pytest.mark.slow
@needs_data
def test_reward_equals_pycocoevalcap_on_coco_captions():
    records = read_dataset(DATA_DIRECTORY / "coco_scoring/references.json").records[:2000]
    predictions = {
        entry["image_id"]: split_words(entry["caption"])
        for entry in read_json(DATA_DIRECTORY / "coco_scoring/predictions.json")
    }
    words = [[split_words(caption) for caption in record.captions] for record in records]
    vocabulary = WordTokenizer().extend_vocabulary((caption for image in words for caption in image), 1, 10**6)
    references = [[vocabulary.encode_words(caption) for caption in image] for image in words]
    candidates = [[vocabulary.encode_words(predictions[record.id])] for record in records]
    assert (
        np.abs(
            compute_rewards(candidates, references, 7, 56)[:, 0] - compute_official_scores(candidates, references)
        ).max()
        < 1e-4
    )


@pytest.mark.slow
def test_trie_stores_million_ngrams_without_collisions():
    corpus = np.random.default_rng(0).integers(1, 2**17, (20_000, 2, 9))
    corpus[::2, 0, :4] = 5, 6, 7, 8
    reward = CiderReward.from_captions(corpus.tolist())
    assert sum(len(level.words) for level in reward.levels) > 1_000_000
    nodes = jnp.zeros((2, 20_000), int)
    queries = np.stack([corpus[:, 0, :4], corpus[:, 0, :4] + [0, 0, 0, 1]])
    for order, level in enumerate(reward.levels):
        nodes = level.find_nodes(nodes, jnp.asarray(queries[..., order]))
    assert_close(level.weights[nodes[0]], np.log(20_000 / np.tile([10_000, 1], 10_000)))
    assert len(np.unique(nodes[0])) == 10_001 and (nodes[1] == len(level.words) - 1).all()


def test_truncated_caption_gets_lower_reward():
    a, dog, on, bed, cat = range(2, 7)
    references = [[[a, dog, on, a, bed]], [[cat]]]
    complete, fragment = compute_rewards([[[a, dog, on, a, bed], [a, dog, on, a]]] * 2, references)[0]
    _, official_scores = Cider().compute_score({0: ["a dog on a bed"], 1: ["cat"]}, {0: ["a dog on a"], 1: ["cat"]})
    without_end_token = official_scores[0]
    assert complete == pytest.approx(10) and fragment < without_end_token - 1


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_nll_gradient_includes_eos_and_excludes_padding(temperature):
    class StubModel:
        """A stub model whose logits at each step are parameters."""

        module = SimpleNamespace(special_tokens=WORD_SPECIAL_TOKENS)

        def __init__(self, logits):
            self.forward_sequence = lambda *_: (logits, {})
            self.readout = lambda outputs, _: jax.nn.log_softmax(outputs)

    samples = Hypotheses(
        jnp.array([[[2, 3, END_ID, END_ID, END_ID]]]), jnp.array([[3]]), jnp.array([[True]]), jnp.zeros((1, 1)), {}
    )
    gradient = jax.grad(
        lambda logits: Rollout(StubModel(logits), None, None, Noise(), temperature, samples).compute_nll().sum()
    )(jnp.zeros((5, 1, 1, 4)))[:, 0, 0]
    assert_close(gradient[2], np.array([1 / 3 - 1, 0, 1 / 3, 1 / 3]) / temperature)
    assert not gradient[3:].any()


def build_objective(module, batch, **settings):
    corpus = [
        [words[: length - 1] for words, length in zip(*image, strict=True) if length]
        for image in zip(batch.tokens.tolist(), batch.lengths, strict=True)
    ]
    return SelfCritical(module, reward=CiderReward.from_captions(corpus), max_length=6, **settings)


def test_nll_reuses_dropout_masks_from_sampling():
    module, batch = CAPTIONERS["aoanet"], create_random_batch()
    variables = jax.tree.map(np.copy, create_random_variables(module))
    variables["params"]["logits"]["bias"][UNKNOWN_ID] = -100

    @jax.jit
    def compute_nll_and_expected(variables):
        rollout = build_objective(module, batch).sample_rollout(variables, batch, KEY)
        model, memory, encoder_state, noise, _, samples = rollout
        state = model.init_decode_state(encoder_state, 5, 6)
        _, log_probs, _ = model.decode_step(memory, state, jnp.zeros((2, 5), int), noise.fold_index(0))
        first_eos_log_prob = log_probs[..., END_ID]
        return rollout.compute_nll(), jnp.log1p(-jnp.exp(first_eos_log_prob)) - samples.scores

    assert_close(*compute_nll_and_expected(variables))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sat_soft", "sat_hard", "sca_cnn", "up_down", "aoanet", "transformer", "lstm_p_open"])
def test_training_increases_reward_without_host_transfers(name):
    module, batch, mesh = CAPTIONERS[name], create_random_batch(captions=2), DeviceMesh(1)
    objective = build_objective(module, batch, samples=8, greedy_baseline=name == "up_down")
    state = TrainState.create(create_random_variables(module), optax.adam(0.02), objective)
    state, objective, batch = *mesh.replicate_tree((state, objective)), mesh.shard_batch(batch)
    lowered = mesh.map_step(train_step).lower(state, objective, batch)
    assert "callback" not in lowered.as_text()
    step, history = lowered.compile(), []
    with jax.transfer_guard("disallow"):
        for _ in range(200):
            state, metrics = step(state, objective, batch)
            history.append(metrics["reward"])
    means = [reward.mean() for reward in jax.device_get(history)]
    assert np.mean(means[-20:]) > 1.5 * np.mean(means[:3])
