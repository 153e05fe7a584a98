"""Measures how varied a system's captions are."""

from collections.abc import Iterable, Sequence

from caption_jax.text.ptb import tokenize_caption


def compute_diversity(captions: Sequence[str], training_captions: Iterable[str] | None) -> dict[str, float | None]:
    """Compute corpus-level diversity, after PTB tokenization.

    Args:
        captions: The generated captions.
        training_captions: The captions that the system was trained on, or `None` if they are unknown.

    Returns:
        `vocabulary_used`, the number of distinct words; `novel_captions`, the percentage that equal no training
        caption; and `distinct-1` and `distinct-2`, the distinct n-grams as a percentage of all n-grams.
    """
    sentences = [tuple(tokenize_caption(caption)) for caption in captions]
    scores: dict[str, float | None] = {
        "vocabulary_used": len({word for words in sentences for word in words}),
        "novel_captions": None,
    }
    if training_captions is not None:
        copied = set(sentences).intersection(tuple(tokenize_caption(caption)) for caption in training_captions)
        scores["novel_captions"] = 100 * sum(words not in copied for words in sentences) / len(sentences)
    for order in (1, 2):
        ngrams = [words[start : start + order] for words in sentences for start in range(len(words) - order + 1)]
        scores[f"distinct-{order}"] = 100 * len(set(ngrams)) / len(ngrams) if ngrams else None
    return scores
