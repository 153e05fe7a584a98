"""The parts that all decoders share: the step function, the result type, and the constraints on the next token."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from caption_jax.decoding.constraints import TokenConstraints
from caption_jax.models.captioner import BoundCaptioner, Extras
from caption_jax.models.noise import Noise
from caption_jax.text.special_tokens import SpecialTokens

# A step function maps (state, previous tokens, position) to (state, log-probabilities, extras).
# The position is a scalar, and all other arrays are shaped [image, beam, ...].
StepFunction = Callable[[Any, Array, Array], tuple[Any, Array, Extras]]


class Hypotheses(struct.PyTreeNode):
    """Decoded captions.

    Attributes:
        tokens: `[image, caption, step]`, padded with the padding token.
        lengths: `[image, caption]`, the number of tokens, including the end token if there is one.
        finished: `[image, caption]`, whether the caption has an end token.
        scores: `[image, caption]`, the log-probability. Beam search returns it normalized by length.
        extras: The model's extras, such as `attention`, each shaped `[image, caption, step, ...]`.
    """

    tokens: Int[Array, "*image caption step"]
    lengths: Int[Array, "*image caption"]
    finished: Bool[Array, "*image caption"]
    scores: Float[Array, "*image caption"]
    extras: Extras


def create_step_function(models: Sequence[BoundCaptioner], memories: Sequence[Any], noise: Noise) -> StepFunction:
    """Create the step function of one model, or of an ensemble that averages probabilities.

    Args:
        models: One or more models with the same vocabulary.
        memories: The memory from `encode` of each model.
        noise: The step at `position` uses `noise.fold_index(position)`.

    Returns:
        A function from `(states, tokens, position)` to `(states, log_probs, extras)`. `states` has one state per model,
        `tokens` is `[image, beam]`, and `log_probs` is `[image, beam, vocab]` after `mask_forbidden_tokens`. The extras
        are those of the first model.
    """

    def run_step(states: Any, tokens: Array, position: Array) -> tuple[Any, Array, Extras]:
        results = [
            model.decode_step(memory, state, tokens, noise.fold_index(position))
            for model, memory, state in zip(models, memories, states, strict=True)
        ]
        new_states, log_probs, extras = zip(*results, strict=True)
        if len(models) == 1:
            ensemble_log_probs = log_probs[0]
        else:
            ensemble_log_probs = jax.nn.logsumexp(jnp.stack(log_probs), 0) - math.log(len(models))
        return (
            new_states,
            mask_forbidden_tokens(ensemble_log_probs, position, models[0].module.special_tokens),
            extras[0],
        )

    return run_step


def mask_forbidden_tokens(
    log_probs: Float[Array, "*batch vocab"], position: Int[Array, "..."], special_tokens: SpecialTokens
) -> Float[Array, "*batch vocab"]:
    """Mask the suppressed tokens, such as the unknown word, and the end token at position 0.

    Args:
        log_probs: `[..., vocab]`.
        position: The index of the step. It broadcasts against the leading axes of `log_probs`.
        special_tokens: The IDs of the suppressed tokens and the end token.

    Returns:
        `log_probs` with `-inf` for those tokens. It is not renormalized.
    """
    token_ids = jnp.arange(log_probs.shape[-1])
    is_suppressed = np.isin(np.arange(len(token_ids)), special_tokens.suppressed_ids)
    is_early_end = (token_ids == special_tokens.eos_id) & (position[..., None] == 0)
    return jnp.where(is_suppressed | is_early_end, -jnp.inf, log_probs)


def mask_repeated_ngrams(
    log_probs: Float[Array, "image beam vocab"],
    tokens: Int[Array, "image beam step"],
    position: Array,
    ngram_size: int,
) -> Float[Array, "image beam vocab"]:
    """Mask each token that would complete an n-gram that the caption already contains.

    Args:
        log_probs: `[image, beam, vocab]`.
        tokens: `[image, beam, step]`, the captions, which are valid before `position`.
        position: The index of the current step.
        ngram_size: The number of tokens in an n-gram. 0 disables masking.

    Returns:
        `log_probs` with `-inf` for those tokens. It is not renormalized.
    """
    if ngram_size == 0:
        return log_probs
    positions = jnp.arange(tokens.shape[-1])
    is_repeat = jnp.broadcast_to((positions >= ngram_size - 1) & (positions < position), tokens.shape)
    for offset in range(1, ngram_size):
        is_repeat &= jnp.roll(tokens, offset, axis=-1) == tokens[..., position - offset, None]
    image_indices, beam_indices, _ = jnp.indices(tokens.shape, sparse=True)
    return log_probs.at[image_indices, beam_indices, tokens].add(jnp.where(is_repeat, -jnp.inf, 0))


def constrain_tokens(
    log_probs: Float[Array, "image beam vocab"],
    tokens: Int[Array, "image beam step"],
    position: Array,
    block_ngrams: int,
    constraints: TokenConstraints,
    special_tokens: SpecialTokens,
) -> Float[Array, "image beam vocab"]:
    """Apply `mask_repeated_ngrams`, and the masks and the prefix of `constraints`."""
    masked = mask_repeated_ngrams(log_probs, tokens, position, block_ngrams)
    masked = constraints.mask_tokens(masked, tokens, position, special_tokens.eos_id)
    return constraints.force_prefix(masked, log_probs, position)


def get_previous_tokens(
    tokens: Int[Array, "image beam step"], position: Array, bos_id: int
) -> Int[Array, "image beam"]:
    """Select the input tokens of a step.

    Args:
        tokens: `[image, beam, step]`.
        position: The index of the current step.
        bos_id: The input token at position 0.

    Returns:
        `[image, beam]`.
    """
    return jnp.where(position == 0, bos_id, tokens[..., position - 1])


def create_empty_hypotheses(step: StepFunction, state: Any, max_length: int, pad_id: int) -> Hypotheses:
    """Allocate the result of a decoder.

    Args:
        step: The step function. It is traced, but not run, to find the shapes of the extras.
        state: The initial state, shaped `[image, beam, ...]`.
        max_length: The size of the step axis.
        pad_id: The padding token.

    Returns:
        Unfinished hypotheses with length 0 and score 0, shaped `[image, beam, ...]`.
    """
    shape = jax.tree.leaves(state)[0].shape[:2]
    extras = jax.eval_shape(lambda state: step(state, jnp.full(shape, pad_id), jnp.array(0))[2], state)
    return Hypotheses(
        tokens=jnp.full((*shape, max_length), pad_id),
        lengths=jnp.zeros(shape, int),
        finished=jnp.zeros(shape, bool),
        scores=jnp.zeros(shape),
        extras=jax.tree.map(lambda leaf: jnp.zeros((*shape, max_length, *leaf.shape[2:]), leaf.dtype), extras),
    )


def record_extras(history: Extras, extras: Extras, position: Array) -> Extras:
    """Write the extras of one step into those of all steps.

    Args:
        history: Arrays shaped `[image, beam, step, ...]`.
        extras: Arrays with the same names, shaped `[image, beam, ...]`.
        position: The index of the step.

    Returns:
        The updated `history`.
    """
    return jax.tree.map(lambda all_steps, current: all_steps.at[:, :, position].set(current), history, extras)
