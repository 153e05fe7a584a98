"""The interface between text and token ids."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from caption_jax.text.special_tokens import SpecialTokens


@runtime_checkable
class Tokenizer(Protocol):
    """Converts captions to token ids and back."""

    @property
    def vocab_size(self) -> int:
        """The number of token ids."""

    @property
    def special_tokens(self) -> SpecialTokens:
        """The ids that start, end and pad a caption."""

    def encode_text(self, text: str) -> list[int]:
        """Tokenize a caption.

        Args:
            text: The raw caption.

        Returns:
            Its token ids, without BOS and EOS.
        """

    def decode_tokens(self, token_ids: Sequence[int]) -> str:
        """Convert token ids to a caption.

        Args:
            token_ids: The ids. EOS and padding are ignored.

        Returns:
            The caption.
        """

    def list_spellings(self, text: str) -> list[tuple[int, ...]]:
        """List the token sequences that a decoder must block to ban a word or phrase.

        Args:
            text: The word or phrase.

        Returns:
            The sequences, starting with the result of `encode_text`.
        """

    def get_word_spans(self, token_ids: Sequence[int]) -> list[tuple[str, slice]]:
        """Group tokens into words, so that a report can average attention over each word.

        Args:
            token_ids: The ids. EOS and padding are ignored.

        Returns:
            Each word, and the slice of `token_ids` that spells it.
        """
