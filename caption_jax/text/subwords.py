"""The sub-word tokenizer, which keeps case and punctuation. It runs a `tokenizer.json` with `tokenizers`."""

import functools
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from caption_jax.common.errors import UserError
from caption_jax.text.special_tokens import SpecialTokens

# Flickr8k and Flickr30k are distributed with a space before each punctuation mark and clitic.
_INSERTED_SPACE = re.compile(r" (?=(?:[.,;:!?]+|n't|'(?:s|m|d|re|ve|ll))(?: |$))")
_MAX_SPELLINGS = 64


def compile_tokenizer(definition: Mapping[str, Any], max_length: int | None = None) -> Any:
    """Build a tokenizer with tokenizers 1.x, or with the 0.2x that transformers requires.

    Args:
        definition: The contents of a `tokenizer.json`. Its padding and truncation settings are ignored.
        max_length: The token count to truncate to, including special tokens. `None` disables truncation.

    Returns:
        The library's object with `encode`, `encode_batch` and `decode`.

    Raises:
        ValueError: The definition is invalid.
    """
    truncation = max_length and {"max_length": max_length, "strategy": "LongestFirst", "stride": 0}
    try:
        tokenizer: Any = tokenizers.Tokenizer.from_str(
            json.dumps({**definition, "padding": None, "truncation": truncation})
        )
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # Version 0.2x raises no more specific exception type.
        raise ValueError(error) from None


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which JSON and file names can contain but the library rejects, with `?`."""
    return text.encode(errors="replace").decode()


def normalize_caption(text: str) -> str:
    """Return `text` with single spaces, none before punctuation, and one at the start, as before any other word."""
    return " " + _INSERTED_SPACE.sub("", " ".join(replace_surrogates(text).split()))


class SubwordTokenizer:
    """A `Tokenizer` whose tokens are parts of words.

    The definition's added tokens are control tokens: a caption's text never maps to one, and none is generated.

    Args:
        definition: The contents of a `tokenizer.json`.
        response_start: For a language model, the text that precedes a caption. Its last token serves as BOS.
        end_token: For a language model, the added token that ends a caption. By default, two tokens are appended: one
            that starts, ends and pads a caption, and one for word dropout.

    Attributes:
        definition: As given.
        added_ids: The id of each added token, by its text.
        vocab_size: The number of token ids.
        special_tokens: The special token ids.

    Raises:
        UserError: The definition is invalid, or lacks `end_token`.
    """

    def __init__(self, definition: Mapping[str, Any], response_start: str = "", end_token: str = "") -> None:
        self.definition = definition
        try:
            self._tokenizer = compile_tokenizer({**definition, "added_tokens": [], "post_processor": None})
            self.added_ids = {token["content"]: token["id"] for token in definition.get("added_tokens") or ()}
            self.vocab_size = max([self._tokenizer.get_vocab_size(), *(index + 1 for index in self.added_ids.values())])
            end_id = self.added_ids[end_token] if end_token else self.vocab_size
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"The tokenizer.json is invalid or belongs to another model ({error}).") from None
        suppressed_ids = tuple(sorted(set(self.added_ids.values()) - {end_id}))
        if end_token:
            bos_id = self.encode_verbatim(response_start)[-1]
            self.special_tokens = SpecialTokens(bos_id, end_id, end_id, None, suppressed_ids)
        else:
            self.special_tokens = SpecialTokens(end_id, end_id, end_id, end_id + 1, (*suppressed_ids, end_id + 1))
            self.vocab_size += 2
        self._control_ids = {end_id, *self.special_tokens.suppressed_ids}

    def serialize_vocabulary(self) -> Any:
        """Return the value of `vocabulary` in `model.json`. It is `None` for a language model, which has its own."""
        return None if self.special_tokens.unk_id is None else self.definition

    def encode_verbatim(self, text: str) -> list[int]:
        """Tokenize `text` without `normalize_caption`."""
        return list(self._tokenizer.encode(text).ids)

    def encode_text(self, text: str) -> list[int]:
        """Implement `Tokenizer.encode_text`."""
        return self.encode_verbatim(normalize_caption(text)) if text.strip() else []

    def _decode_words(self, token_ids: Sequence[int]) -> list[str]:
        return self._tokenizer.decode([token for token in token_ids if token not in self._control_ids]).split()

    def decode_tokens(self, token_ids: Sequence[int]) -> str:
        """Implement `Tokenizer.decode_tokens`. The result is one line."""
        return " ".join(self._decode_words(token_ids))

    def get_word_spans(self, token_ids: Sequence[int]) -> list[tuple[str, slice]]:
        """Implement `Tokenizer.get_word_spans`. A word includes its punctuation."""
        words = self._decode_words(token_ids)
        indices = [index for index, token in enumerate(token_ids) if token not in self._control_ids]
        word_counts = {index: len(self._decode_words(token_ids[: index + 1])) for index in indices}
        starts = [next(index for index in indices if word_counts[index] > count) for count in range(len(words))]
        bounds = itertools.pairwise([*starts, max(indices, default=0) + 1])
        return [(word, slice(start, max(stop, start + 1))) for word, (start, stop) in zip(words, bounds, strict=True)]

    def list_spellings(self, text: str) -> list[tuple[int, ...]]:
        """Implement `Tokenizer.list_spellings`, with the 64 shortest segmentations of each capitalization."""

        @functools.cache
        def list_segmentations(pieces: str) -> list[tuple[int, ...]]:
            candidates = [
                (token, *rest)
                for end in range(1, len(pieces) + 1)
                if (token := self._tokenizer.token_to_id(pieces[:end])) is not None
                for rest in list_segmentations(pieces[end:])
            ]
            return sorted(candidates, key=len)[:_MAX_SPELLINGS] if pieces else [()]

        spellings = []
        for variant in dict.fromkeys([text, text.lower(), text.capitalize(), text.title(), text.upper()]):
            tokens = self.encode_text(variant)
            spellings += [tuple(tokens), *list_segmentations("".join(map(self._tokenizer.id_to_token, tokens)))]
        return list(dict.fromkeys(spellings))
