"""CIDEr-D over words, for captions in sub-word tokens. The host converts the tokens to words during the step."""

from collections.abc import Sequence

import jax
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from caption_jax.text.special_tokens import END_ID
from caption_jax.text.tokenizer import Tokenizer
from caption_jax.text.vocabulary import WordTokenizer, split_words
from caption_jax.training.reward import CiderReward

# A token can contain two words, as "cannot" does.
_WORDS_PER_TOKEN = 1.25


class _WordConverter:
    """Maps sub-word ids to word ids."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: WordTokenizer) -> None:
        self._tokenizer = tokenizer
        self._word_ids = {word: index for index, word in enumerate(vocabulary.words)}

    def _convert_caption(self, tokens: list[int]) -> list[int]:
        # Each unknown word has its own id, because the reward counts repeated n-grams.
        new_ids: dict[str, int] = {}
        word_ids = [
            self._word_ids.get(word) or new_ids.setdefault(word, len(self._word_ids) + len(new_ids))
            for word in split_words(self._tokenizer.decode_tokens(tokens))
        ]
        return word_ids + [END_ID] * (self._tokenizer.special_tokens.eos_id in tokens)

    def __call__(self, tokens: Int[Array, "*batch step"], lengths: Int[Array, "*batch"]) -> tuple[Array, Array]:
        shape = (*lengths.shape, int(_WORDS_PER_TOKEN * tokens.shape[-1]))

        def convert_on_host(tokens: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            tokens, lengths = np.asarray(tokens), np.asarray(lengths)
            words, word_counts = np.full(shape, END_ID, np.int32), np.zeros(lengths.shape, np.int32)
            for index in np.ndindex(lengths.shape):
                caption = self._convert_caption(tokens[index][: lengths[index]].tolist())[: shape[-1]]
                words[index][: len(caption)], word_counts[index] = caption, len(caption)
            return words, word_counts

        types = jax.ShapeDtypeStruct(shape, np.int32), jax.ShapeDtypeStruct(lengths.shape, np.int32)
        return jax.pure_callback(convert_on_host, types, tokens, lengths)


class SubwordReward(struct.PyTreeNode):
    """A `CiderReward` that ignores how words are split into tokens, and their case and punctuation.

    Attributes:
        word_reward: The reward on word ids.
        convert_tokens: Maps sub-word ids and their lengths to word ids and their lengths.
    """

    word_reward: CiderReward
    convert_tokens: _WordConverter = struct.field(pytree_node=False)

    @classmethod
    def from_captions(cls, captions: Sequence[Sequence[Sequence[int]]], tokenizer: Tokenizer) -> "SubwordReward":
        """Compute the IDF weights of a corpus, in which each image is one document.

        Args:
            captions: Token ids without EOS, indexed by image and then by caption.
            tokenizer: Converts them to text.

        Returns:
            The reward function.
        """
        words = [[split_words(tokenizer.decode_tokens(tokens)) for tokens in row] for row in captions]
        vocabulary = WordTokenizer(word for row in words for caption in row for word in caption)
        word_ids = [[vocabulary.encode_words(caption) for caption in row] for row in words]
        return cls(CiderReward.from_captions(word_ids), _WordConverter(tokenizer, vocabulary))

    def __call__(
        self,
        tokens: Int[Array, "image caption step"],
        lengths: Int[Array, "image caption"],
        references: Int[Array, "image reference other"],
        reference_lengths: Int[Array, "image reference"],
    ) -> Float[Array, "image caption"]:
        """Score captions as `CiderReward` does."""
        return self.word_reward(
            *self.convert_tokens(tokens, lengths), *self.convert_tokens(references, reference_lengths)
        )
