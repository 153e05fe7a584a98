"""Image-to-text and text-to-image recall. Scores are computed in tiles, so the full matrix is never in memory."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from caption_jax.common import console
from caption_jax.common.errors import UserError
from caption_jax.evaluation.additive_metrics import RECALL_CUTOFFS
from caption_jax.models.camera import compute_best_view_scores
from caption_jax.runtime.compilation import compile_function

TILE_SHAPE = (128, 1024)

_MIN_SCORE_RANGE = 1e-5


class Embeddings(NamedTuple):
    """One model's embeddings of a set of images and their captions.

    Attributes:
        views: The view embeddings of each image, `[image, view, width]`.
        texts: The caption embeddings, `[text, width]`.
    """

    views: Float[np.ndarray, "image view width"]
    texts: Float[np.ndarray, "text width"]


class Ranks(NamedTuple):
    """Zero-based retrieval ranks.

    A rank is the number of negatives that score at least as high as the best positive, so ties count against the model.

    Attributes:
        image_ranks: For each image query, the rank of its best caption, `[image]`.
        text_ranks: For each caption query, the rank of its image, `[text]`.
        score_range: The difference between the highest and the lowest score of any pair.
    """

    image_ranks: Int[np.ndarray, " image"]
    text_ranks: Int[np.ndarray, " text"]
    score_range: float


@cache
def _compile_tile_scorer() -> Any:
    def compute_mean_scores(views: Sequence[Array], texts: Sequence[Array]) -> Array:
        return jnp.stack(
            [compute_best_view_scores(*pair) for pair in zip(views, map(jnp.transpose, texts), strict=True)]
        ).mean(0)

    # The kernels for large matrices round differently at the edges of a tile, which would break ties.
    return compile_function(compute_mean_scores)


def _split_indices(indices: Int[np.ndarray, " index"], max_length: int) -> list[np.ndarray]:
    """Split `indices` into chunks of nearly equal length, of which the first is the longest."""
    return np.array_split(indices, math.ceil(len(indices) / max_length))


def compute_ranks(
    embeddings: Sequence[Embeddings], image_indices: Int[np.ndarray, " text"], tile_shape: tuple[int, int] = TILE_SHAPE
) -> Ranks:
    """Rank all captions for each image, and all images for each caption.

    Args:
        embeddings: The embeddings from each model of an ensemble. The models' scores are averaged.
        image_indices: The index of each caption's image, `[text]`.
        tile_shape: The maximum numbers of images and of captions that are scored at once.

    Returns:
        The ranks in both directions.
    """
    image_count = len(embeddings[0].views)
    row_tiles = _split_indices(np.arange(image_count), tile_shape[0])
    column_tiles = _split_indices(np.argsort(image_indices, kind="stable"), tile_shape[1])
    height, width = len(row_tiles[0]), len(column_tiles[0])
    # All tiles are padded to the same shape, so that equal vectors get bitwise equal scores in every tile.
    # The texts are transposed once, because a CPU multiplies by a row-major matrix faster.
    texts = [
        [jnp.asarray(model.texts[np.resize(columns, width)]).T for model in embeddings] for columns in column_tiles
    ]

    def score_tiles(has_positives: bool) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield the rows, columns and scores of either the tiles that contain positive pairs or all other tiles."""
        for rows in row_tiles:
            indices = slice(rows[0], rows[-1] + 1) if len(rows) == height else np.resize(rows, height)
            views = [jax.device_put(model.views[indices]) for model in embeddings]
            # Dispatch all tiles of a row first, so that the device computes scores while the host counts ranks.
            pending = [
                (columns, _compile_tile_scorer()(views, vectors))
                for columns, vectors in zip(column_tiles, texts, strict=True)
                if has_positives == (image_indices[columns[0]] <= rows[-1] and image_indices[columns[-1]] >= rows[0])
            ]
            for columns, scores in pending:
                yield rows, columns, np.asarray(scores)[: len(rows), : len(columns)]

    positive_scores = np.empty(len(image_indices), np.float32)
    positive_tiles = list(score_tiles(has_positives=True))
    for rows, columns, scores in positive_tiles:
        offsets = np.flatnonzero((image_indices[columns] >= rows[0]) & (image_indices[columns] <= rows[-1]))
        positive_scores[columns[offsets]] = scores[image_indices[columns[offsets]] - rows[0], offsets]
    best_positive_scores = np.full(image_count, -np.inf, np.float32)
    np.fmax.at(best_positive_scores, image_indices, positive_scores)

    image_ranks = np.zeros(image_count, int)
    text_ranks = np.zeros(len(image_indices), int)
    min_score, max_score = np.inf, -np.inf
    for rows, columns, scores in itertools.chain(positive_tiles, score_tiles(has_positives=False)):
        is_negative = rows[:, None] != image_indices[columns]
        # Unlike `>=`, the negated `<` is true for NaN, so a NaN score worsens the rank.
        image_ranks[rows] += (is_negative & ~(scores < best_positive_scores[rows, None])).sum(1)
        text_ranks[columns] += (is_negative & ~(scores < positive_scores[columns])).sum(0)
        min_score, max_score = min(min_score, scores.min()), max(max_score, scores.max())
    return Ranks(image_ranks, text_ranks, float(max_score - min_score))


def _compute_recalls(ranks: Ranks) -> dict[str, float]:
    directions = {"i2t": ranks.image_ranks, "t2i": ranks.text_ranks}.items()
    recalls = {f"{name}_R@{k}": 100 * float(np.mean(values < k)) for name, values in directions for k in RECALL_CUTOFFS}
    medians = {f"{name}_median_rank": float(np.floor(np.median(values)) + 1) for name, values in directions}
    return recalls | medians | {"rsum": sum(recalls.values())}


def compute_retrieval_scores(
    embeddings: Sequence[Embeddings], caption_counts: Sequence[int], folds: int = 1
) -> dict[str, Any]:
    """Compute recall and median rank in both directions, and log a warning if the embeddings have collapsed.

    Args:
        embeddings: The embeddings from each model of an ensemble, with each image's captions in consecutive rows.
        caption_counts: The number of captions of each image.
        folds: The number of equal groups of consecutive images. Each is ranked separately, and the metrics averaged.

    Returns:
        `images` and `captions`, the counts; `gallery`, the fold size, if `folds` exceeds 1; `R@1`, `R@5` and `R@10` in
        percent and the one-based `median_rank`, each prefixed with `i2t_` and `t2i_`; and `rsum`, the sum of recalls.

    Raises:
        UserError: `folds` is not a positive divisor of the number of images.
    """
    if folds < 1 or len(caption_counts) % folds:
        raise UserError(
            f"{len(caption_counts)} images cannot be divided into {folds} equal folds. "
            f"Set --folds to a positive divisor of {len(caption_counts)}."
        )
    fold_size = len(caption_counts) // folds
    text_offsets = np.cumsum([0, *caption_counts])
    fold_ranks = []
    for start in range(0, len(caption_counts), fold_size):
        images = slice(start, start + fold_size)
        texts = slice(text_offsets[start], text_offsets[start + fold_size])
        fold_embeddings = [Embeddings(model.views[images], model.texts[texts]) for model in embeddings]
        fold_ranks.append(compute_ranks(fold_embeddings, np.repeat(np.arange(fold_size), caption_counts[images])))
    if fold_size > 1 and not all(ranks.score_range > _MIN_SCORE_RANGE for ranks in fold_ranks):
        console.log_warning(
            "The embeddings have collapsed: all pairs have the same score. Lower optimizer.learning_rate."
        )
    recalls = [_compute_recalls(ranks) for ranks in fold_ranks]
    means = {name: float(np.mean([fold[name] for fold in recalls])) for name in recalls[0]}
    gallery = {"images": len(caption_counts), "captions": int(text_offsets[-1])} | (
        {"gallery": fold_size} if folds > 1 else {}
    )
    return gallery | means
