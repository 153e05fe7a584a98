"""Tests of the decoders, mostly on a second-order Markov chain whose best captions can be enumerated."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CAPTIONERS, assert_close, create_random_features, create_random_variables

from caption_jax import ops
from caption_jax.decoding import Sampler, beam, create_step_function, decode_greedily, sample_captions, search_beams
from caption_jax.decoding.options import DecodeOptions, decode
from caption_jax.models import BoundCaptioner, Noise
from caption_jax.text.special_tokens import END_ID, UNKNOWN_ID

VOCAB_SIZE, MAX_LENGTH, KEY = 4, 4, jax.random.key(0)
seeds = st.integers(0, 10**6)


def create_transition_table(seed, end_bias=0.0):
    """Return log-probabilities indexed by `[image, second-last token, last token, next token]`."""
    logits = 2 * np.random.default_rng(seed).standard_normal((2, VOCAB_SIZE, VOCAB_SIZE, VOCAB_SIZE), np.float32)
    logits[..., END_ID] += end_bias
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def create_table_step_function(table):
    def run_step(second_last, last, position):
        return last, table[jnp.arange(2)[:, None], second_last, last], {"context": second_last * VOCAB_SIZE + last}

    return run_step


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4, 5))
def run_beam_search(table, beam_width, length_penalty=0.0, n_best=1, block_ngrams=0, max_length=MAX_LENGTH):
    step = create_table_step_function(table)
    return search_beams(step, jnp.zeros((2, beam_width), int), max_length, length_penalty, n_best, block_ngrams)


@functools.partial(jax.jit, static_argnums=(1, 2))
def run_greedy_decoding(table, block_ngrams=0, max_length=MAX_LENGTH):
    return decode_greedily(create_table_step_function(table), jnp.zeros((2, 1), int), max_length, block_ngrams)


def has_repeated_ngram(tokens, size):
    ngrams = [tuple(tokens[start : start + size]) for start in range(len(tokens) - size + 1)]
    return size > 0 and len(set(ngrams)) < len(ngrams)


def search_exhaustively(table, length_penalty, block_ngrams):
    candidates = []
    for length in range(MAX_LENGTH):
        for tokens in itertools.product(range(1, VOCAB_SIZE), repeat=length):
            path = (END_ID, END_ID, *tokens, END_ID)
            score = sum(table[path[step : step + 3]] for step in range(length + 1))
            if not has_repeated_ngram(tokens, block_ngrams):
                candidates.append(
                    (score / (length + 1) ** length_penalty, [*tokens, *[END_ID] * (MAX_LENGTH - length)])
                )
    return sorted(candidates, reverse=True)


@given(seeds, st.sampled_from([(0.0, 0), (0.7, 0), (1.5, 1), (1.5, 2)]))
def test_beam_wider_than_search_space_matches_exhaustive_search(seed, setting):
    table, (length_penalty, block_ngrams) = create_transition_table(seed), setting
    best = jax.device_get(run_beam_search(table, 150, length_penalty, 5, block_ngrams))
    for image in range(2):
        scores, tokens = zip(*search_exhaustively(table[image], length_penalty, block_ngrams)[:5], strict=True)
        assert best.tokens[image].tolist() == list(tokens)
        assert_close(best.scores[image], np.array(scores))


@given(seeds, st.sampled_from([0.0, 2.0]))
def test_beam_width_one_matches_greedy_decoding(seed, length_penalty):
    table = create_transition_table(seed)
    greedy = jax.device_get(run_greedy_decoding(table))
    assert (run_beam_search(table, 1, length_penalty).tokens == greedy.tokens).all()
    for image in range(2):
        path = [END_ID, END_ID]
        while len(path) < MAX_LENGTH + 2 and (len(path) == 2 or path[-1] != END_ID):
            path.append(table[image, path[-2], path[-1]].argmax())
        assert greedy.tokens[image, 0, : greedy.lengths[image, 0]].tolist() == path[2:]


@given(seeds)
def test_extras_correspond_to_returned_hypotheses(seed):
    best = jax.device_get(run_beam_search(create_transition_table(seed, end_bias=-2.0), 3, 0.7, 2))
    for (image, rank), length in np.ndenumerate(best.lengths):
        path = np.array([END_ID, END_ID, *best.tokens[image, rank]])
        assert (best.extras["context"][image, rank, :length] == (path[:-2] * VOCAB_SIZE + path[1:-1])[:length]).all()


@given(seed=seeds)
def test_separate_first_step_of_large_batches_changes_no_result(seed):
    table = create_transition_table(seed)
    assert_close(vars(run_beam_search_with_first_step(table)), vars(run_beam_search(table, 3, n_best=3)))


@jax.jit
def run_beam_search_with_first_step(table):
    with pytest.MonkeyPatch.context() as patch, ops.use_backend("cpu"):
        patch.setattr(beam, "_MIN_IMAGES_FOR_FIRST_STEP", 1)
        return search_beams(create_table_step_function(table), jnp.zeros((2, 3), int), MAX_LENGTH, n_best=3)


def test_beam_search_without_end_token_returns_best_unfinished_caption():
    table = create_transition_table(0)
    table[..., END_ID] = -np.inf
    best = run_beam_search(table, 81)
    for image in range(2):
        paths = [(END_ID, END_ID, *tokens) for tokens in itertools.product(range(1, VOCAB_SIZE), repeat=MAX_LENGTH)]
        expected_path = max(
            paths, key=lambda path: sum(table[image][path[step : step + 3]] for step in range(MAX_LENGTH))
        )
        assert tuple(best.tokens[image, 0].tolist()) == expected_path[2:]
    assert not best.finished.any() and (best.lengths == MAX_LENGTH).all()


@given(seeds, st.sampled_from([2, 3]))
def test_blocked_ngrams_never_repeat(seed, size):
    table = create_transition_table(seed, end_bias=-20.0)
    assert all(has_repeated_ngram(tokens, size) for tokens in run_greedy_decoding(table, 0, 40).tokens[:, 0].tolist())
    for result in (run_greedy_decoding(table, size, 12), run_beam_search(table, 3, 0.0, 1, size, 12)):
        assert not any(
            has_repeated_ngram([token for token in tokens if token], size) for tokens in result.tokens[:, 0].tolist()
        )


@pytest.mark.parametrize(
    ("sampler", "weights"),
    [
        (Sampler(), [1, 4, 0, 2, 8, 5]),
        (Sampler(temperature=0.5), [1, 16, 0, 4, 64, 25]),
        (Sampler(temperature=0.0), [0, 0, 0, 0, 1, 0]),
        (Sampler(top_k=2), [0, 0, 0, 0, 8, 5]),
        (Sampler(top_k=99, top_p=0.7), [0, 4, 0, 0, 8, 5]),
        (Sampler(top_p=0.01), [0, 0, 0, 0, 1, 0]),
    ],
)
def test_sampler_frequencies_match_expected_distribution(sampler, weights):
    log_probs = jnp.log(jnp.tile(jnp.array([1, 4, 0, 2, 8, 5]) / 20, (20_000, 1)))
    frequencies = np.bincount(jax.jit(sampler)(KEY, log_probs), minlength=6) / 20_000
    assert ((frequencies == 0) == (np.array(weights) == 0)).all()
    assert_close(frequencies, np.array(weights) / sum(weights), 0.012)


def test_sampled_caption_frequencies_match_their_scores():
    step = create_table_step_function(jnp.asarray(create_transition_table(3)))
    samples = jax.device_get(sample_captions(step, jnp.zeros((2, 20_000), int), MAX_LENGTH, KEY))
    _, first_indices, counts = np.unique(samples.tokens[0], axis=0, return_index=True, return_counts=True)
    assert_close(counts / 20_000, np.exp(samples.scores[0, first_indices]), 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["beam", "greedy", "sample"])
def test_decoder_never_produces_unknown_token_or_empty_caption(method):
    module = CAPTIONERS["up_down"]
    variables = jax.tree.map(np.copy, create_random_variables(module))
    variables["params"]["logits"]["bias"][[UNKNOWN_ID, END_ID]] = 60, 30
    result = decode(
        [BoundCaptioner(module, variables)], [create_random_features()], DecodeOptions(method, max_length=4), KEY
    )
    assert (result.tokens != UNKNOWN_ID).all() and (result.lengths == 2).all()


def test_ensemble_averages_probabilities():
    models = [
        BoundCaptioner(module, create_random_variables(module))
        for module in (CAPTIONERS["sat_soft"], CAPTIONERS["up_down"])
    ]

    @jax.jit
    def compute_probabilities(models):
        memories, states = zip(*(model.encode(create_random_features(), Noise()) for model in models), strict=True)
        states = jax.tree.map(lambda leaf: leaf[:, None], states)
        _, log_probs, _ = create_step_function(models, memories, Noise())(states, jnp.full((2, 1), 3), jnp.array(1))
        return jnp.exp(log_probs)

    expected = (compute_probabilities(models[:1]) + compute_probabilities(models[1:])) / 2
    assert_close(compute_probabilities(models), expected)
