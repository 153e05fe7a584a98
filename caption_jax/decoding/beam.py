"""Beam search."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Int

from caption_jax import ops
from caption_jax.decoding.constraints import TokenConstraints, build_automaton
from caption_jax.decoding.selection import Selection, select_best, select_constrained, select_diverse
from caption_jax.decoding.steps import (
    Hypotheses,
    StepFunction,
    constrain_tokens,
    create_empty_hypotheses,
    get_previous_tokens,
    record_extras,
)
from caption_jax.text.special_tokens import WORD_SPECIAL_TOKENS, SpecialTokens

_MIN_IMAGES_FOR_FIRST_STEP = 16


class _SearchState(struct.PyTreeNode):
    """The loop state. Extras are not reordered with the beams; `ancestry` gives the beam index of each past step."""

    position: Int[Array, ""]
    state: Any
    beams: Hypotheses
    ancestry: Int[Array, "image beam step"]


def _gather_beams(tree: Any, indices: Int[Array, "image selected"]) -> Any:
    return jax.tree.map(lambda leaf: leaf[jnp.arange(len(indices))[:, None], indices], tree)


def search_beams(
    step: StepFunction,
    state: Any,
    max_length: int,
    length_penalty: float = 0.0,
    n_best: int = 1,
    block_ngrams: int = 0,
    special_tokens: SpecialTokens = WORD_SPECIAL_TOKENS,
    constraints: TokenConstraints = TokenConstraints(),  # noqa: B008
    group_count: int = 1,
    diversity_penalty: float = 0.0,
) -> Hypotheses:
    """Find the most probable captions of each image by beam search.

    A finished caption continues to occupy its beam, as in Show, Attend and Tell, so a width of 1 is greedy decoding.
    The search stops when no unfinished caption can enter the `n_best`. Captions are ranked by this score, with finished
    captions before unfinished ones:

        score = log p(caption) / length ** length_penalty

    Args:
        step: The step function; see `create_step_function`.
        state: The initial state, shaped `[image, beam, ...]`. Its second axis is the beam width, times the
            number of states of `build_automaton` if phrases are required.
        max_length: The maximum number of tokens, including the end token.
        length_penalty: The exponent of the length. 0 disables length normalization.
        n_best: The number of captions to return per image, at most the beam width.
        block_ngrams: The size of the n-grams that must not repeat. 0 disables blocking.
        special_tokens: The IDs of the start, end and padding tokens.
        constraints: The prefix, the minimum length, and the banned and required phrases.
        group_count: The number of groups of `select_diverse`. It must divide the width, and be 1 with required phrases.
        diversity_penalty: The penalty of `select_diverse`.

    Returns:
        Hypotheses shaped `[image, n_best, ...]`, best first, with normalized scores. If fewer than `n_best` captions
        are possible, the remaining scores are `-inf`.
    """
    empty_beams = create_empty_hypotheses(step, state, max_length, special_tokens.pad_id)
    image_count, beam_width = empty_beams.scores.shape

    select_beams: Callable[[Array, Array, Array], Selection] = select_best
    beam_indices, is_incomplete = jnp.arange(beam_width), jnp.array(False)
    if constraints.required and (automaton := build_automaton(constraints.required)):
        select_beams = partial(select_constrained, automaton=automaton, eos_id=special_tokens.eos_id)
        is_incomplete = beam_indices < beam_width - beam_width // len(automaton.transitions)
    elif group_count > 1:
        select_beams = partial(select_diverse, group_count=group_count, penalty=diversity_penalty)

    def normalize_scores(beams: Hypotheses) -> Array:
        return beams.scores / jnp.maximum(beams.lengths, 1) ** float(length_penalty)

    def should_continue_search(search: _SearchState) -> Array:
        beams = search.beams
        score_threshold = jnp.sort(jnp.where(beams.finished, normalize_scores(beams), -jnp.inf))[:, -n_best]
        # A log-probability cannot increase, so dividing it by the largest length bounds the normalized score.
        best_reachable_score = jnp.where(beams.finished, -jnp.inf, beams.scores).max(1) / max_length**length_penalty
        return (search.position < max_length) & (best_reachable_score > score_threshold).any()

    def run_first_step(state: Any, tokens: Array, position: Array) -> Any:
        results = step(jax.tree.map(lambda leaf: leaf[:, :1], state), tokens[:, :1], position)
        return jax.tree.map(lambda leaf: leaf.repeat(beam_width, axis=1), results)

    def extend_beams(search: _SearchState, step: StepFunction = step) -> _SearchState:
        position, previous = search.position, search.beams
        input_tokens = get_previous_tokens(previous.tokens, position, special_tokens.bos_id)
        state, log_probs, extras = step(search.state, input_tokens, position)
        log_probs = constrain_tokens(log_probs, previous.tokens, position, block_ngrams, constraints, special_tokens)
        parent_indices, tokens, scores = select_beams(previous.scores, previous.finished, log_probs)
        state, parents, ancestry = _gather_beams((state, previous.replace(extras={}), search.ancestry), parent_indices)
        tokens = jnp.where(parents.finished, special_tokens.pad_id, tokens)
        beams = Hypotheses(
            tokens=parents.tokens.at[..., position].set(tokens),
            lengths=parents.lengths + ~parents.finished,
            finished=(parents.finished | (tokens == special_tokens.eos_id)) & (scores > -jnp.inf),
            scores=scores,
            extras=record_extras(previous.extras, extras, position),
        )
        return _SearchState(position + 1, state, beams, ancestry.at[..., position].set(parent_indices))

    # All beams start with the same state, so only the first of each group is extended in the first step.
    is_first = beam_indices % (beam_width // group_count) == 0
    initial_beams = empty_beams.replace(scores=jnp.where(is_first, empty_beams.scores, -jnp.inf))
    initial_search = _SearchState(jnp.array(0), state, initial_beams, jnp.zeros_like(empty_beams.tokens))
    # A separate first step saves arithmetic but is compiled separately, which pays off only for large CPU batches.
    if ops.get_backend() == "cpu" and image_count >= _MIN_IMAGES_FOR_FIRST_STEP:
        initial_search = extend_beams(initial_search, run_first_step)
    search = lax.while_loop(should_continue_search, extend_beams, initial_search)

    beams = search.beams.replace(scores=normalize_scores(search.beams))
    order = jnp.lexsort((-beams.scores, ~beams.finished, jnp.broadcast_to(is_incomplete, beams.scores.shape)))[
        :, :n_best
    ]
    best, ancestry = _gather_beams((beams.replace(extras={}), search.ancestry), order)
    history_indices = (jnp.arange(image_count)[:, None, None], ancestry, jnp.arange(max_length))
    return best.replace(extras=jax.tree.map(lambda history: history[history_indices], beams.extras))
