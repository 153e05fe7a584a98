"""The F1 score of held-out objects, which measures whether captions mention them in the correct images."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from caption_jax.data.held_out import HeldOutObject, find_mentions
from caption_jax.data.records import Record

_RESAMPLE_COUNT = 2000


def compute_f1(totals: Float[np.ndarray, "*batch 3 object"]) -> np.ma.MaskedArray:
    """Compute F1 from the counts TP, TP + FN and TP + FP. Objects without a positive image are masked."""
    true_positives, positives, predicted_positives = np.moveaxis(totals, -2, 0)
    return np.ma.masked_array(200 * true_positives / np.maximum(positives + predicted_positives, 1), positives == 0)


def _compute_confidence_interval(resampled: np.ma.MaskedArray) -> list[float]:
    return np.percentile(resampled.compressed(), [2.5, 97.5]).tolist()


def compute_object_outcomes(
    objects: Sequence[HeldOutObject], captions: Sequence[str], records: Sequence[Record]
) -> Bool[np.ndarray, "image 3 object"]:
    """Return whether each image is a true positive, a positive and a predicted positive for each object."""
    reference_mentions = find_mentions(objects, (record.captions for record in records))
    labels = [
        [record.object_labels.get(item.name, default) for item, default in zip(objects, row, strict=True)]
        for record, row in zip(records, reference_mentions, strict=True)
    ]
    is_positive = np.array(labels, bool)
    is_scored = np.array([[label is not None for label in row] for row in labels])
    is_predicted = np.array(find_mentions(objects, ([caption] for caption in captions))) & is_scored
    return np.stack([is_predicted & is_positive, is_positive, is_predicted], axis=1)


def compute_novel_object_scores(
    objects: Sequence[HeldOutObject], captions: Sequence[str], records: Sequence[Record]
) -> dict[str, Any]:
    """Compute the F1 score of each held-out object, and their unweighted mean.

        F1 = 100 * 2 TP / (2 TP + FP + FN)

    An image is positive for an object if a reference mentions it, unless `Record.object_labels` overrides that. It is
    predicted positive if the generated caption mentions the object. Objects without a positive image are omitted.

    Args:
        objects: The held-out objects.
        captions: One generated caption per record.
        records: The images with their references.

    Returns:
        `F1`, the mean; `F1_interval`, its 95% confidence interval from a bootstrap over images; and `objects`, with
        the `F1`, `interval` and number of positive `images` of each object. The result is `{}` if `objects` is empty,
        and `{"F1": None}` if no object has a positive image.
    """
    if not objects:
        return {}
    # Images with equal outcomes are interchangeable, so resample the counts of the few distinct outcomes.
    image_outcomes = compute_object_outcomes(objects, captions, records)
    outcomes, counts = np.unique(image_outcomes, axis=0, return_counts=True)
    resampled_counts = np.random.default_rng(0).multinomial(len(records), counts / len(records), _RESAMPLE_COUNT)
    scores, resampled = (
        compute_f1(np.tensordot(weights, outcomes.astype(float), 1)) for weights in (counts, resampled_counts)
    )
    if scores.mask.all():
        return {"F1": None}
    object_scores = {
        item.name: {
            "F1": float(scores[index]),
            "interval": _compute_confidence_interval(resampled[:, index]),
            "images": int(image_count),
        }
        for index, (item, image_count) in enumerate(zip(objects, image_outcomes[:, 1].sum(0), strict=True))
        if image_count
    }
    return {
        "F1": float(scores.mean()),
        "F1_interval": _compute_confidence_interval(resampled.mean(1)),
        "objects": object_scores,
    }
