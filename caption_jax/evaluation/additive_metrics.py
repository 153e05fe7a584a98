"""Corpus metrics as functions of sums over images, which makes a bootstrap one matrix multiplication."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from caption_jax.data.held_out import HeldOutObject
from caption_jax.data.records import Record
from caption_jax.evaluation.ngram_scores import compute_bleu, compute_image_statistics
from caption_jax.evaluation.novel_objects import compute_f1, compute_object_outcomes
from caption_jax.evaluation.scores import tokenize_corpus

RECALL_CUTOFFS = (1, 5, 10)


class AdditiveMetric(NamedTuple):
    """One system's statistics for one metric.

    Attributes:
        statistics: The values of each image, `[image, statistic]`.
        compute_score: Maps their sums over any multiset of images, `[..., statistic]`, to the score, `[...]`.
        maximum: The largest possible score.
    """

    statistics: Float[np.ndarray, "image statistic"]
    compute_score: Callable[[np.ndarray], np.ndarray]
    maximum: float = 100.0


def _divide_totals(totals: np.ndarray) -> np.ndarray:
    return 100 * totals[..., 0] / totals[..., 1]


def _create_ratio(numerators: np.ndarray, denominators: np.ndarray | int = 1) -> AdditiveMetric:
    return AdditiveMetric(np.stack(np.broadcast_arrays(numerators, denominators), -1).astype(float), _divide_totals)


def _compute_bleu_order(order: int, totals: np.ndarray) -> np.ndarray:
    return 100 * compute_bleu(totals)[..., order - 1]


def _compute_mean_f1(totals: np.ndarray) -> np.ndarray:
    return np.ma.filled(compute_f1(totals.reshape(*totals.shape[:-1], 3, -1)).mean(-1), np.nan)


def collect_caption_metrics(
    captions: Sequence[str], records: Sequence[Record], held_out: Sequence[HeldOutObject]
) -> dict[str, AdditiveMetric]:
    """Compute the statistics of BLEU, ROUGE-L, CIDEr and the F1 of held-out objects.

    Args:
        captions: One untokenized caption per record.
        records: The images with their references, which fix CIDEr's document frequencies.
        held_out: The held-out objects, which may be empty.

    Returns:
        The metrics by name. `F1` is included only if an object has a positive image.
    """
    statistics = compute_image_statistics(*tokenize_corpus(captions, [record.captions for record in records]))
    counts = statistics.bleu_counts
    metrics = {f"BLEU-{n}": AdditiveMetric(counts, functools.partial(_compute_bleu_order, n)) for n in range(1, 5)}
    metrics |= {
        "ROUGE-L": _create_ratio(statistics.rouge),
        "CIDEr": _create_ratio(statistics.cider)._replace(maximum=1000.0),
    }
    if held_out and (outcomes := compute_object_outcomes(held_out, captions, records))[:, 1].any():
        metrics["F1"] = AdditiveMetric(outcomes.reshape(len(records), -1).astype(float), _compute_mean_f1)
    return metrics


def collect_recall_metrics(
    image_ranks: Int[np.ndarray, " image"], text_ranks: Int[np.ndarray, " text"], caption_counts: Sequence[int]
) -> dict[str, AdditiveMetric]:
    """Compute the statistics of recall. An image is resampled with its captions, and the gallery stays fixed.

    Args:
        image_ranks: The zero-based rank of each image's best caption.
        text_ranks: The zero-based rank of each caption's image.
        caption_counts: The number of consecutive captions of each image.

    Returns:
        The six recalls and `rsum`, by name.
    """
    counts, image_indices = np.array(caption_counts), np.repeat(np.arange(len(caption_counts)), caption_counts)
    metrics = {f"i2t_R@{k}": _create_ratio(image_ranks < k) for k in RECALL_CUTOFFS}
    metrics |= {f"t2i_R@{k}": _create_ratio(np.bincount(image_indices, text_ranks < k), counts) for k in RECALL_CUTOFFS}
    statistics = np.concatenate([metric.statistics for metric in metrics.values()], 1)
    return metrics | {
        "rsum": AdditiveMetric(
            statistics, lambda totals: _divide_totals(totals.reshape(*totals.shape[:-1], -1, 2)).sum(-1), 600.0
        )
    }
