"""Constraints on the tokens of a caption: a prefix, a minimum length, and banned and required phrases."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

Phrase = tuple[int, ...]


def contains_phrase(tokens: Sequence[int], phrase: Phrase) -> bool:
    """Return whether `phrase` is a contiguous part of `tokens`."""
    return any(tuple(tokens[start : start + len(phrase)]) == phrase for start in range(len(tokens)))


@dataclass(frozen=True)
class TokenConstraints:
    """Constraints in token ids. Instances are hashable, so they can be static arguments of `jax.jit`.

    Attributes:
        prefix: The first tokens of every caption. The other constraints do not mask them.
        min_length: The minimum number of tokens before the end token.
        banned: Phrases that a caption must not contain.
        required: Phrases that a caption must contain. Only beam search supports them.
    """

    prefix: Phrase = ()
    min_length: int = 0
    banned: tuple[Phrase, ...] = ()
    required: tuple[Phrase, ...] = ()

    def mask_tokens(
        self,
        log_probs: Float[Array, "image beam vocab"],
        tokens: Int[Array, "image beam step"],
        position: Array,
        eos_id: int,
    ) -> Float[Array, "image beam vocab"]:
        """Mask the tokens that would end the caption early or complete a banned phrase.

        Args:
            log_probs: `[image, beam, vocab]`.
            tokens: `[image, beam, step]`, the captions, which are valid before `position`.
            position: The index of the current step.
            eos_id: The end token.

        Returns:
            `log_probs` with `-inf` for those tokens. It is not renormalized.
        """
        if self.min_length:
            log_probs = log_probs.at[..., eos_id].add(jnp.where(position < self.min_length, -jnp.inf, 0))
        for length in sorted({len(phrase) for phrase in self.banned}):
            phrases = np.array([phrase for phrase in self.banned if len(phrase) == length])
            history = tokens[..., position + np.arange(1 - length, 0)]
            is_completed = (history[..., None, :] == phrases[:, :-1]).all(-1) & (position >= length - 1)
            log_probs = log_probs.at[..., phrases[:, -1]].add(jnp.where(is_completed, -jnp.inf, 0))
        return log_probs

    def force_prefix(
        self, masked: Float[Array, "image beam vocab"], log_probs: Float[Array, "image beam vocab"], position: Array
    ) -> Float[Array, "image beam vocab"]:
        """Allow only the prefix's token while `position` is in the prefix.

        Args:
            masked: The log-probabilities after all masks, which apply after the prefix.
            log_probs: The log-probabilities before those masks.
            position: The index of the current step.

        Returns:
            `[image, beam, vocab]`.
        """
        if not self.prefix:
            return masked
        is_forced = jnp.arange(log_probs.shape[-1]) == jnp.array(self.prefix)[position]
        return jnp.where(position < len(self.prefix), jnp.where(is_forced, log_probs.clip(-1e4), -jnp.inf), masked)


@dataclass(frozen=True)
class PhraseAutomaton:
    """A finite-state machine that accepts the captions that contain all of some phrases.

    State 0 is the start, and the last state is the only accepting one.

    Attributes:
        tokens: The distinct tokens of the phrases.
        transitions: `[state, token]`, the next state after each of `tokens`, and in the last column after any other.
    """

    tokens: Int[np.ndarray, " token"]
    transitions: Int[np.ndarray, "state column"]


_State = tuple[frozenset[Phrase], Phrase]


def _advance_state(state: _State, token: int | None) -> _State:
    """Return the phrases that are still missing, and the longest end of the caption that starts one of them."""
    if token is None:
        return state[0], ()
    suffixes = [(*state[1], token)[start:] for start in range(len(state[1]) + 1)]
    missing = state[0].difference(suffixes)
    return missing, next((part for part in suffixes if any(phrase[: len(part)] == part for phrase in missing)), ())


@functools.lru_cache(16)
def build_automaton(phrases: Iterable[Phrase], max_state_count: int = 2**16) -> PhraseAutomaton | None:
    """Build the automaton of required phrases. With `n` single tokens, it has `2 ** n` states.

    Args:
        phrases: A hashable collection of non-empty phrases.
        max_state_count: The size at which to give up.

    Returns:
        The automaton, or `None` if it would have more than `max_state_count` states.
    """
    tokens = sorted({token for phrase in phrases for token in phrase})
    states: list[_State] = [(frozenset(phrases), ())]
    successors = {}
    for state in states:
        successors[state] = [_advance_state(state, token) for token in (*tokens, None)]
        states += [new_state for new_state in dict.fromkeys(successors[state]) if new_state not in states]
        if len(states) > max_state_count:
            return None
    indices = {state: index for index, state in enumerate(sorted(states, key=lambda state: not state[0]))}
    transitions = [[indices[successor] for successor in successors[state]] for state in indices]
    return PhraseAutomaton(np.array(tokens, int), np.array(transitions))
