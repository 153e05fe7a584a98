"""Greedy decoding and sampling, which select one token per caption at each step."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Key

from caption_jax import ops
from caption_jax.decoding.constraints import TokenConstraints
from caption_jax.decoding.steps import (
    Hypotheses,
    StepFunction,
    constrain_tokens,
    create_empty_hypotheses,
    get_previous_tokens,
    record_extras,
)
from caption_jax.text.special_tokens import WORD_SPECIAL_TOKENS, SpecialTokens


def _sample_index(key: Array, weights: Float[Array, "*batch choice"]) -> Int[Array, "*batch"]:
    return jax.random.categorical(key, jnp.log(weights))


def sample_categorical(key: Key[Array, ""], logits: Float[Array, "*batch vocab"]) -> Int[Array, "*batch"]:
    """Sample from a categorical distribution in two stages: a block of tokens, then a token in that block.

    This requires about `2 sqrt(vocab)` random numbers per sample, where `jax.random.categorical` requires `vocab`.

    Args:
        key: A random key.
        logits: `[..., vocab]`, unnormalized log-probabilities.

    Returns:
        `[...]`, the sampled indices.
    """
    block_size = math.isqrt(logits.shape[-1]) + 1
    weights = jnp.exp(logits - logits.max(-1, keepdims=True))
    padding = [(0, 0)] * (logits.ndim - 1) + [(0, -logits.shape[-1] % block_size)]
    blocks = jnp.pad(weights, padding).reshape(*logits.shape[:-1], -1, block_size)
    block_key, offset_key = jax.random.split(key)
    block_index = _sample_index(block_key, blocks.sum(-1))
    block_start = block_index * block_size
    block_weights = jnp.take_along_axis(blocks, block_index[..., None, None], -2)[..., 0, :]
    return block_start + _sample_index(offset_key, block_weights)


@dataclass(frozen=True)
class Sampler:
    """Sampling with a temperature, then top-k filtering, then nucleus (top-p) filtering.

    Attributes:
        temperature: The divisor of the log-probabilities. 0 selects the most probable token.
        top_k: Only this many of the most probable tokens can be sampled. 0 disables the filter.
        top_p: Of those, only the smallest set whose renormalized probability reaches `top_p` can be sampled.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0

    def __call__(self, key: Key[Array, ""], log_probs: Float[Array, "*batch vocab"]) -> Int[Array, "*batch"]:
        """Sample one token from each distribution.

        Args:
            key: A random key.
            log_probs: `[..., vocab]`.

        Returns:
            `[...]`, the token IDs.
        """
        if self.temperature == 0:
            return ops.select_top_k(log_probs, 1)[1][..., 0]
        logits = log_probs / self.temperature
        if self.top_k == 0 and self.top_p >= 1:
            return sample_categorical(key, logits)
        logits, tokens = lax.top_k(logits, min(self.top_k or logits.shape[-1], logits.shape[-1]))
        probabilities = jax.nn.softmax(logits)
        if self.top_p < 1:
            logits = jnp.where(probabilities.cumsum(-1) - probabilities < self.top_p, logits, -jnp.inf)
        return jnp.take_along_axis(tokens, sample_categorical(key, logits)[..., None], -1)[..., 0]


def decode_greedily(
    step: StepFunction,
    state: Any,
    max_length: int,
    block_ngrams: int = 0,
    special_tokens: SpecialTokens = WORD_SPECIAL_TOKENS,
    constraints: TokenConstraints = TokenConstraints(),  # noqa: B008
) -> Hypotheses:
    """Select the most probable token at each step.

    Args:
        step: The step function; see `create_step_function`.
        state: The initial state, shaped `[image, 1, ...]`.
        max_length: The maximum number of tokens, including the end token.
        block_ngrams: The size of the n-grams that must not repeat. 0 disables blocking.
        special_tokens: The IDs of the start, end and padding tokens.
        constraints: The prefix, the minimum length and the banned phrases.

    Returns:
        Hypotheses shaped `[image, 1, ...]`. Each score is the caption's log-probability.
    """

    def select_tokens(log_probs: Array, position: Array) -> Array:
        return ops.select_top_k(log_probs, 1)[1][..., 0]

    return _run_decode_loop(step, state, max_length, block_ngrams, special_tokens, constraints, select_tokens)


def sample_captions(
    step: StepFunction,
    state: Any,
    max_length: int,
    key: Key[Array, ""],
    sampler: Sampler = Sampler(),
    block_ngrams: int = 0,
    special_tokens: SpecialTokens = WORD_SPECIAL_TOKENS,
    constraints: TokenConstraints = TokenConstraints(),  # noqa: B008
) -> Hypotheses:
    """Sample one caption for each row of `state`.

    Args:
        step: The step function; see `create_step_function`.
        state: The initial state, shaped `[image, caption, ...]`.
        max_length: The maximum number of tokens, including the end token.
        key: A random key.
        sampler: The temperature and the filters.
        block_ngrams: The size of the n-grams that must not repeat. 0 disables blocking.
        special_tokens: The IDs of the start, end and padding tokens.
        constraints: The prefix, the minimum length and the banned phrases.

    Returns:
        Hypotheses shaped `[image, caption, ...]`. Each score is the caption's log-probability under `step`, without
        the temperature and the filters.
    """

    def sample_tokens(log_probs: Array, position: Array) -> Array:
        return sampler(jax.random.fold_in(key, position), log_probs)

    return _run_decode_loop(step, state, max_length, block_ngrams, special_tokens, constraints, sample_tokens)


def _run_decode_loop(
    step: StepFunction,
    state: Any,
    max_length: int,
    block_ngrams: int,
    special_tokens: SpecialTokens,
    constraints: TokenConstraints,
    select_tokens: Callable[[Array, Array], Array],
) -> Hypotheses:
    def should_continue_decoding(carry: tuple[Array, Any, Hypotheses]) -> Array:
        position, _, hypotheses = carry
        return (position < max_length) & ~hypotheses.finished.all()

    def append_token(carry: tuple[Array, Any, Hypotheses]) -> tuple[Array, Any, Hypotheses]:
        position, state, previous = carry
        input_tokens = get_previous_tokens(previous.tokens, position, special_tokens.bos_id)
        state, log_probs, extras = step(state, input_tokens, position)
        log_probs = constrain_tokens(log_probs, previous.tokens, position, block_ngrams, constraints, special_tokens)
        tokens = jnp.where(previous.finished, special_tokens.pad_id, select_tokens(log_probs, position))
        token_log_probs = jnp.take_along_axis(log_probs, tokens[..., None], -1)[..., 0]
        hypotheses = Hypotheses(
            tokens=previous.tokens.at[..., position].set(tokens),
            lengths=previous.lengths + ~previous.finished,
            finished=previous.finished | (tokens == special_tokens.eos_id),
            scores=previous.scores + jnp.where(previous.finished, 0, token_log_probs),
            extras=record_extras(previous.extras, extras, position),
        )
        return position + 1, state, hypotheses

    initial_carry = (jnp.array(0), state, create_empty_hypotheses(step, state, max_length, special_tokens.pad_id))
    _, _, hypotheses = lax.while_loop(should_continue_decoding, append_token, initial_carry)
    return hypotheses
