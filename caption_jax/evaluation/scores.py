"""Computes the standard caption metrics, multiplied by 100 as in the papers."""

from collections.abc import Sequence
from typing import Any

from caption_jax.common import console
from caption_jax.common.memory import disable_garbage_collection
from caption_jax.data.held_out import HeldOutObject
from caption_jax.data.records import Record
from caption_jax.evaluation import java_scores
from caption_jax.evaluation.ngram_scores import compute_bleu, compute_image_statistics
from caption_jax.evaluation.novel_objects import compute_novel_object_scores
from caption_jax.text.ptb import tokenize_caption

Scores = dict[str, Any]


def tokenize_corpus(
    candidates: Sequence[str], references: Sequence[Sequence[str]]
) -> tuple[list[list[str]], list[list[list[str]]]]:
    """Apply PTB tokenization to one candidate per image and to each image's references."""
    with disable_garbage_collection():
        return list(map(tokenize_caption, candidates)), [list(map(tokenize_caption, texts)) for texts in references]


def compute_caption_scores(
    candidates: Sequence[str], references: Sequence[Sequence[str]], meteor: bool = True, spice: bool = False
) -> Scores:
    """Compute corpus-level caption metrics, after PTB tokenization.

    Args:
        candidates: One untokenized caption per image.
        references: The untokenized reference captions of each image.
        meteor: Whether to compute METEOR, which needs Java.
        spice: Whether to compute SPICE, which needs Java and a download.

    Returns:
        `images`, the count; `BLEU-1` to `BLEU-4`, `METEOR`, `ROUGE-L` and `CIDEr`; and `SPICE` if requested. A metric
        that cannot be computed is `None`, and a warning gives the cause. `METEOR` is also `None` if not requested.
    """
    tokenized_candidates, tokenized_references = tokenize_corpus(candidates, references)
    statistics = compute_image_statistics(tokenized_candidates, tokenized_references)
    scores: Scores = {
        f"BLEU-{order}": value for order, value in enumerate(compute_bleu(statistics.bleu_counts.sum(0)), 1)
    }
    scores |= {"METEOR": None, "ROUGE-L": statistics.rouge.mean(), "CIDEr": None}
    if len(tokenized_candidates) > 1 and any(map(any, tokenized_references)):
        scores["CIDEr"] = statistics.cider.mean()
    else:
        console.log_warning("CIDEr is undefined, because its IDF weights need two or more images with references.")
    for name, is_requested, scorer in (
        ("METEOR", meteor, java_scores.compute_meteor),
        ("SPICE", spice, java_scores.compute_spice),
    ):
        if is_requested:
            try:
                scores[name] = scorer(tokenized_candidates, tokenized_references)
            except java_scores.ScoreUnavailableError as reason:
                scores[name] = None
                console.log_warning(f"{name} is unavailable: {reason}.")
    percentages = {name: None if value is None else 100 * float(value) for name, value in scores.items()}
    return {"images": len(tokenized_candidates), **percentages}


def compute_record_scores(
    captions: Sequence[str],
    records: Sequence[Record],
    held_out: Sequence[HeldOutObject],
    meteor: bool,
    spice: bool = False,
) -> Scores:
    """Compute the caption metrics of records, and the F1 score of any held-out objects.

    Args:
        captions: One untokenized caption per record.
        records: The images with their references.
        held_out: The held-out objects, which may be empty.
        meteor: Whether to compute METEOR.
        spice: Whether to compute SPICE.

    Returns:
        The merged results of `compute_caption_scores` and `compute_novel_object_scores`.
    """
    scores = compute_caption_scores(captions, [record.captions for record in records], meteor, spice)
    return scores | compute_novel_object_scores(held_out, captions, records)


def compute_image_scores(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> tuple[str, list[float]]:
    """Compute a score for each image: CIDEr, or ROUGE-L for a single image, where CIDEr is undefined.

    Args:
        candidates: One untokenized caption per image.
        references: The untokenized reference captions of each image.

    Returns:
        The name of the metric, and its value for each image.
    """
    statistics = compute_image_statistics(*tokenize_corpus(candidates, references))
    name, values = ("CIDEr", statistics.cider) if len(candidates) > 1 else ("ROUGE-L", statistics.rouge)
    return name, (100 * values).tolist()


def mark_derived_split(scores: Scores, records: Sequence[Record]) -> Scores:
    """Add `derived_split` to the scores of a test split that comes from a hash, and so is in no paper.

    Args:
        scores: The scores by metric name.
        records: The scored records.

    Returns:
        The scores, with that key only if it is true.
    """
    is_derived = any(record.is_split_derived and record.split == "test" for record in records)
    return scores | {"derived_split": True} if is_derived else scores
