"""Selects the sub-word tokenizer of a run, and tokenizes its training captions."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from caption_jax.common import console
from caption_jax.common.files import read_json
from caption_jax.encoders.weights import find_weights
from caption_jax.text.byte_pairs import learn_byte_pairs
from caption_jax.text.subwords import SubwordTokenizer
from caption_jax.training.initialization import InitializationSource


def build_subword_tokenizer(
    config: ConfigDict, texts: Sequence[Sequence[str]], initialization: InitializationSource
) -> SubwordTokenizer | None:
    """Create the tokenizer that `vocabulary.tokenizer` names, unless the run inherits one.

    Args:
        config: The run's config.
        texts: The training captions of each image.
        initialization: The resumed run or parent model.

    Returns:
        The tokenizer, or `None` if the run has a word-level vocabulary.

    Raises:
        UserError: A pretrained tokenizer cannot be read.
    """
    if origin := initialization.resumed or initialization.parent:
        return origin.vocabulary if isinstance(origin.vocabulary, SubwordTokenizer) else None
    settings = config.vocabulary
    if settings.tokenizer == "auto":
        return None
    if settings.tokenizer == "bpe":
        captions = itertools.chain.from_iterable(texts)
        return SubwordTokenizer(learn_byte_pairs(captions, settings.min_count, settings.max_size))
    if not (path := Path(settings.tokenizer).expanduser()).is_file():
        path = find_weights(settings.tokenizer, "tokenizer.json", "vocabulary.tokenizer")
    return SubwordTokenizer(read_json(path))


def encode_subword_captions(
    tokenizer: SubwordTokenizer, texts: Sequence[Sequence[str]], max_length: int
) -> list[list[list[int]]]:
    """Tokenize the training captions.

    Args:
        tokenizer: The run's tokenizer.
        texts: The training captions of each image.
        max_length: The number of tokens to which a caption is truncated.

    Returns:
        Token ids without EOS, indexed by image and then by caption.
    """
    captions = [[tokenizer.encode_text(text) for text in image_texts] for image_texts in texts]
    lengths = [len(tokens) for row in captions for tokens in row]
    console.log_info(f"{len(texts)} training images, {len(lengths)} captions, {tokenizer.vocab_size} sub-word tokens.")
    if truncated_count := sum(length > max_length for length in lengths):
        console.log_warning(
            f"{truncated_count} training captions are truncated to vocabulary.max_words ({max_length}) tokens."
        )
    return [[tokens[:max_length] for tokens in row] for row in captions]
