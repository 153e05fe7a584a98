"""The word-level tokenizer. Training and scoring use the same tokenization."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

import regex

from caption_jax.text.ptb import BRACKETS, UNSPACED, tokenize_caption
from caption_jax.text.special_tokens import END_ID, UNKNOWN_ID, WORD_SPECIAL_TOKENS

# The defaults of vocabulary.min_count and vocabulary.max_size.
MIN_COUNT = 4
MAX_SIZE = 30_000

_SPECIAL_WORDS = ("<end of caption>", "<unknown word>")
_BRACKET_TOKENS = frozenset(BRACKETS.values())
_INSERTED_SPACE = regex.compile(rf" (?=(?:n't|'(?:s|m|d|re|ve|ll))\b)|(?<={UNSPACED}\p{{M}}*) (?={UNSPACED})")
# In a small dataset few words reach min_count, so it is lowered until at most this fraction of the tokens is unknown.
_MAX_UNKNOWN_RATE = 0.05


def split_words(caption: str) -> list[str]:
    """Split a caption into the words that a model is trained on.

    Args:
        caption: The raw text.

    Returns:
        The tokens of `tokenize_caption`, without brackets.
    """
    tokens = tokenize_caption(caption)
    return tokens if _BRACKET_TOKENS.isdisjoint(tokens) else [token for token in tokens if token not in _BRACKET_TOKENS]


class WordTokenizer:
    """A `Tokenizer` with one token for each word.

    Args:
        words: The vocabulary. The two special words are placed first, and duplicates are removed.

    Attributes:
        words: The word of each token id.
        special_tokens: The special token ids.
    """

    special_tokens = WORD_SPECIAL_TOKENS

    def __init__(self, words: Iterable[str] = ()) -> None:
        self.words = list(dict.fromkeys([*_SPECIAL_WORDS, *words]))
        self._ids = {word: index for index, word in enumerate(self.words)}

    @property
    def vocab_size(self) -> int:
        """The number of words, including the two special ones."""
        return len(self.words)

    def extend_vocabulary(self, captions: Iterable[Sequence[str]], min_count: int, max_size: int) -> "WordTokenizer":
        """Create a tokenizer that also has the frequent words of a corpus. Existing words keep their ids.

        Args:
            captions: The words of each training caption.
            min_count: The minimum number of occurrences of a new word. It is lowered while it would leave more
                than 5% of the tokens unknown.
            max_size: The vocabulary size beyond which no word is added.

        Returns:
            The new tokenizer, with the new words in descending order of frequency.
        """
        counts = Counter(itertools.chain.from_iterable(captions))
        new_words = sorted((word for word in counts if word not in self._ids), key=lambda word: (-counts[word], word))
        max_unknown_count = _MAX_UNKNOWN_RATE * counts.total()
        while min_count > 1 and sum(counts[word] for word in new_words if counts[word] < min_count) > max_unknown_count:
            min_count -= 1
        frequent_words = [word for word in new_words if counts[word] >= min_count]
        return WordTokenizer(self.words + frequent_words[: max(max_size - self.vocab_size, 0)])

    def encode_words(self, words: Sequence[str]) -> list[int]:
        """Convert words to token ids.

        Args:
            words: The result of `split_words`.

        Returns:
            The id of each word, or `UNKNOWN_ID` for a word outside the vocabulary.
        """
        return [self._ids.get(word, UNKNOWN_ID) for word in words]

    def encode_text(self, text: str) -> list[int]:
        """Implement `Tokenizer.encode_text`."""
        return self.encode_words(split_words(text))

    def list_spellings(self, text: str) -> list[tuple[int, ...]]:
        """Implement `Tokenizer.list_spellings`. A phrase has only one."""
        return [tuple(self.encode_text(text))]

    def serialize_vocabulary(self) -> list[str]:
        """Return the value of `vocabulary` in `model.json`."""
        return self.words

    def decode_tokens(self, token_ids: Sequence[int]) -> str:
        """Implement `Tokenizer.decode_tokens`."""
        return join_words([word for word, _ in self.get_word_spans(token_ids)])

    def get_word_spans(self, token_ids: Sequence[int]) -> list[tuple[str, slice]]:
        """Implement `Tokenizer.get_word_spans`. Each word is one token."""
        return [
            (self.words[token], slice(index, index + 1)) for index, token in enumerate(token_ids) if token != END_ID
        ]

    def compute_unknown_rate(self, captions: Iterable[Sequence[str]]) -> float:
        """Compute the out-of-vocabulary rate of a corpus.

        Args:
            captions: The words of each caption.

        Returns:
            The fraction of tokens that are outside the vocabulary, or 0 if there are no tokens.
        """
        is_known = list(map(self._ids.__contains__, itertools.chain.from_iterable(captions)))
        return 1 - sum(is_known) / len(is_known) if is_known else 0.0


def join_words(words: Sequence[str]) -> str:
    """Detokenize a caption.

    Args:
        words: The caption's words.

    Returns:
        Text that `split_words` maps back to `words`. There is no space before a clitic such as `'s`, or between the
        characters of a script that is written without spaces.
    """
    return _INSERTED_SPACE.sub("", " ".join(words))
