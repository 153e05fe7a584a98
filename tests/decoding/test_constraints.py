"""Compares constrained and diverse decoding with searches in plain Python, on a first-order Markov chain."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from caption_jax import UserError
from caption_jax.decoding import decode_greedily, sample_captions, search_beams
from caption_jax.decoding.constraints import TokenConstraints, build_automaton
from caption_jax.decoding.options import DecodeOptions
from caption_jax.text.vocabulary import WordTokenizer

VOCAB_SIZE, MAX_LENGTH = 4, 5
seeds = st.integers(0, 10**6)
CONSTRAINTS = [
    TokenConstraints(prefix=(2, 2), banned=((2, 3), (1, 1, 1))),
    TokenConstraints(min_length=3, banned=((1,),)),
    TokenConstraints(required=((1,), (3,))),
    TokenConstraints(prefix=(3,), required=((1, 1, 2), (2,))),
]


def create_table(seed):
    logits = 2 * np.random.default_rng(seed).standard_normal((VOCAB_SIZE, VOCAB_SIZE), np.float32)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def create_step(table):
    return lambda state, tokens, position: (state, table[tokens], {})


def compute_score(table, tokens):
    return sum(table[pair] for pair in itertools.pairwise((0, *tokens)))


def is_allowed(tokens, constraints):
    def contains(phrase):
        return bytes(phrase) in bytes(tokens)

    has_prefix = bytes(tokens).startswith(bytes(constraints.prefix))
    has_phrases = all(map(contains, constraints.required)) and not any(map(contains, constraints.banned))
    return has_prefix and has_phrases and len(tokens) >= constraints.min_length


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4, 5))
def run_search(table, width, n_best, constraints=TokenConstraints(), group_count=1, penalty=0.0):  # noqa: B008
    state = jnp.zeros((1, width * len(build_automaton(constraints.required).transitions)))
    return search_beams(
        create_step(table),
        state,
        MAX_LENGTH,
        n_best=n_best,
        constraints=constraints,
        group_count=group_count,
        diversity_penalty=penalty,
    )


def list_captions(hypotheses):
    return [
        tuple(row[:length]) for row, length in zip(hypotheses.tokens[0].tolist(), hypotheses.lengths[0], strict=True)
    ]


@pytest.mark.parametrize("constraints", CONSTRAINTS)
@given(seed=seeds)
def test_wide_constrained_search_matches_exhaustive_search(seed, constraints):
    table = create_table(seed)
    captions = (words for size in range(MAX_LENGTH) for words in itertools.product(range(1, VOCAB_SIZE), repeat=size))
    expected = max(compute_score(table, (*words, 0)) for words in captions if is_allowed(words, constraints))
    result = run_search(table, 400, 1, constraints)
    [tokens] = list_captions(result)
    assert is_allowed(tokens[:-1], constraints)
    assert [compute_score(table, tokens), result.scores[0, 0]] == pytest.approx([expected] * 2, abs=1e-4)


@given(seed=seeds)
def test_narrow_search_always_has_the_required_phrases(seed):
    [tokens] = list_captions(run_search(create_table(seed), 1, 1, CONSTRAINTS[3]))
    assert is_allowed(tokens, CONSTRAINTS[3])


@pytest.mark.parametrize("constraints", CONSTRAINTS[:2])
def test_greedy_and_sampled_captions_satisfy_the_constraints(constraints):
    step = create_step(jnp.array(create_table(0)))
    samples = sample_captions(step, jnp.zeros((1, 200)), 8, jax.random.key(0), constraints=constraints)
    greedy = decode_greedily(step, jnp.zeros((1, 1)), 8, constraints=constraints)
    captions = {bytes(tokens).rstrip(b"\0") for tokens in list_captions(samples) + list_captions(greedy)}
    assert len(captions) > 2 and all(is_allowed(tokens, constraints) for tokens in captions)


def search_groups(table, group_count, width, penalty):
    groups = [[()] for _ in range(group_count)]
    for _ in range(MAX_LENGTH):
        counts = np.zeros(VOCAB_SIZE)
        for group in groups:
            finished = [tokens for tokens in group if tokens[-1:] == (0,)]
            candidates = [(*tokens, token) for tokens in group if tokens not in finished for token in range(VOCAB_SIZE)]
            candidates.sort(key=lambda tokens: penalty * counts[tokens[-1]] - compute_score(table, tokens))
            group[:] = finished + (extended := candidates[: width - len(finished)])
            counts += np.bincount([tokens[-1] for tokens in extended], minlength=VOCAB_SIZE) if extended else 0
    return [tokens for group in groups for tokens in group]


@given(seed=seeds)
def test_diverse_search_matches_a_sequential_search_of_the_groups(seed):
    table = create_table(seed)
    result = run_search(table, 6, 6, group_count=3, penalty=1.7)
    expected = sorted(compute_score(table, tokens) for tokens in search_groups(table, 3, 2, 1.7))
    assert sorted(result.scores[0].tolist()) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefix": "a zebra"}, "does not know: zebra"),
        ({"required_words": ("b c",), "banned_words": ("c",)}, "banned_words has c"),
        ({"prefix": "a b", "required_words": ("c",), "max_length": 3}, "exceed the 3 tokens"),
        ({"required_words": tuple("abcdefghijklmnopqrstuvwxyz")}, "limit of 1000"),
        ({"required_words": ("a",), "method": "sample"}, "beam or greedy"),
        ({"beam_groups": 2, "diversity_penalty": 1.0}, r"divisor of beam \(5\)"),
        ({"beam_groups": 0}, "divisor"),
        ({"beam_groups": 5}, "diversity_penalty must be above 0"),
        ({"min_length": 65}, "below max_length"),
    ],
)
def test_unsatisfiable_options_are_rejected(options, message):
    with pytest.raises(UserError, match=message):
        parsed = DecodeOptions(**options)
        parsed.count_rows(parsed.encode_constraints(WordTokenizer("abcdefghijklmnopqrstuvwxyz")))
