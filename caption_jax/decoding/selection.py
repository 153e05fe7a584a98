"""The rules by which beam search selects the continuations that it keeps: plain, diverse and constrained."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from caption_jax import ops
from caption_jax.decoding.constraints import PhraseAutomaton


class Selection(NamedTuple):
    """The continuations of one step.

    Attributes:
        parents: `[image, beam]`, the beam that each one extends.
        tokens: `[image, beam]`, the added token. It is arbitrary if the parent is finished.
        scores: `[image, beam]`, the log-probability of the extended caption, or `-inf` for an empty beam.
    """

    parents: Int[Array, "image beam"]
    tokens: Int[Array, "image beam"]
    scores: Float[Array, "image beam"]


def _gather_candidates(scores: Array, tokens: Array, priorities: Array, indices: Array) -> Selection:
    """Select from `[image, beam, candidate]` by indices into the last two axes."""
    selected_scores, selected_tokens = (
        jnp.take_along_axis(array.reshape(len(array), -1), indices, 1) for array in (scores, tokens)
    )
    return Selection(
        indices // scores.shape[2], selected_tokens, jnp.where(priorities > -jnp.inf, selected_scores, -jnp.inf)
    )


def select_best(
    scores: Float[Array, "image beam"],
    finished: Bool[Array, "image beam"],
    log_probs: Float[Array, "image beam vocab"],
    penalties: Float[Array, "image vocab"] | None = None,
) -> Selection:
    """Keep the finished captions, and fill the other beams with the most probable continuations.

    Args:
        scores: `[image, beam]`, the log-probability of each caption.
        finished: `[image, beam]`, whether it has ended.
        log_probs: `[image, beam, vocab]`, the distribution of its next token.
        penalties: `[image, vocab]`, which lower a token's rank in this step, but not its score.

    Returns:
        The continuations.
    """
    candidate_count = min(scores.shape[1], log_probs.shape[-1])
    ranked = log_probs if penalties is None else log_probs - penalties[:, None]
    top_values, tokens = ops.select_top_k(ranked, candidate_count)
    token_log_probs = top_values if penalties is None else jnp.take_along_axis(log_probs, tokens, -1)
    # Exactly one candidate of a finished beam is selected, so the beam is neither dropped nor duplicated.
    finished_priorities = jnp.where(jnp.arange(candidate_count) == 0, jnp.inf, -jnp.inf)
    priorities = jnp.where(finished[..., None], finished_priorities, scores[..., None] + top_values)
    new_scores = scores[..., None] + jnp.where(finished[..., None], 0, token_log_probs)
    return _gather_candidates(new_scores, tokens, *lax.top_k(priorities.reshape(len(scores), -1), scores.shape[1]))


def select_diverse(
    scores: Float[Array, "image beam"],
    finished: Bool[Array, "image beam"],
    log_probs: Float[Array, "image beam vocab"],
    group_count: int,
    penalty: float,
) -> Selection:
    """Select as in diverse beam search (Vijayakumar et al., AAAI 2018), with Hamming diversity.

    Args:
        scores: As in `select_best`.
        finished: As in `select_best`.
        log_probs: As in `select_best`.
        group_count: The number of equal groups of beams, each of which is a separate beam search.
        penalty: The cost of a token, for each beam of an earlier group that selected it in this step.

    Returns:
        The continuations.
    """
    image_count, beam_count = scores.shape

    def select_group(penalties: Array, group: tuple[Array, ...]) -> tuple[Array, Selection]:
        selection = select_best(group[0], group[1], group[2], penalties)
        is_new = ~jnp.take_along_axis(group[1], selection.parents, 1) & (selection.scores > -jnp.inf)
        return penalties.at[jnp.arange(image_count)[:, None], selection.tokens].add(penalty * is_new), selection

    groups = tuple(
        array.reshape(image_count, group_count, -1, *array.shape[2:]).swapaxes(0, 1)
        for array in (scores, finished, log_probs)
    )
    selections = lax.scan(select_group, jnp.zeros_like(log_probs[:, 0]), groups)[1]
    parents, tokens, new_scores = (array.swapaxes(0, 1).reshape(image_count, -1) for array in selections)
    group_width = beam_count // group_count
    return Selection(parents + np.arange(beam_count) // group_width * group_width, tokens, new_scores)


def select_constrained(
    scores: Float[Array, "image beam"],
    finished: Bool[Array, "image beam"],
    log_probs: Float[Array, "image beam vocab"],
    automaton: PhraseAutomaton,
    eos_id: int,
) -> Selection:
    """Select as in constrained beam search (Anderson et al., EMNLP 2017), which has equal beams for each state.

    A finished caption keeps its beam only while its score is among the best. Otherwise the first captions to reach the
    accepting state, which are improbable, would block the later ones.

    Args:
        scores: As in `select_best`.
        finished: As in `select_best`.
        log_probs: As in `select_best`.
        automaton: The required phrases. A caption can end only in its accepting state.
        eos_id: The end token.

    Returns:
        The continuations, ordered by state.
    """
    state_count = len(automaton.transitions)
    width = scores.shape[1] // state_count
    states = np.arange(scores.shape[1]) // width
    other_log_probs = log_probs.at[..., automaton.tokens].set(-jnp.inf)
    other_log_probs = other_log_probs.at[:, states < state_count - 1, eos_id].set(-jnp.inf)
    top_values, top_tokens = ops.select_top_k(other_log_probs, min(width, log_probs.shape[-1]))
    token_log_probs = jnp.concatenate([log_probs[..., automaton.tokens], top_values], -1)
    tokens = jnp.concatenate(
        [jnp.broadcast_to(automaton.tokens, (*scores.shape, len(automaton.tokens))), top_tokens], -1
    )
    columns = np.minimum(np.arange(tokens.shape[-1]), len(automaton.tokens))
    unchanged = np.where(np.arange(tokens.shape[-1]) == 0, 0, -np.inf)
    new_scores = scores[..., None] + jnp.where(finished[..., None], unchanged, token_log_probs)
    is_destination = automaton.transitions[states][:, columns].ravel() == np.arange(state_count)[:, None]
    priorities = jnp.where(is_destination, new_scores.reshape(len(scores), 1, -1), -jnp.inf)
    top = jax.tree.map(lambda array: array.reshape(scores.shape), lax.top_k(priorities, width))
    return _gather_candidates(new_scores, tokens, *top)
