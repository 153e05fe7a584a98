"""Confidence intervals and paired tests, over both the sample of images and the training seeds.

A bootstrap over images gives the variance that is due to the images. The pooled variance between seeds is added to
it, as in a two-way random-effects model. Few seeds estimate that part poorly, so the reference distribution is
Student's t, with Satterthwaite's degrees of freedom.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

from caption_jax.evaluation.additive_metrics import AdditiveMetric

_WEIGHTS_PER_CHUNK = 2**22
# Seeds that agree by chance would make the variance almost zero, so it is at least this fraction of the bootstrap's.
# With a fraction of 1, the test would reject too rarely.
_MIN_VARIANCE_FRACTION = 0.5

RunMetrics = Mapping[str, AdditiveMetric]


class _Scores(NamedTuple):
    """One metric of one system: the score of each run, and its scores on the resampled images."""

    values: Float[np.ndarray, " run"]
    resampled: Float[np.ndarray, "run resample"]


def _resample_metrics(metrics: Sequence[AdditiveMetric], resample_count: int, seed: int) -> list[np.ndarray]:
    """Score each metric on the same resamples of the images."""
    statistics, generator = np.concatenate([metric.statistics for metric in metrics], 1), np.random.default_rng(seed)
    image_count, totals = len(statistics), []
    for start in range(0, resample_count, chunk_size := max(1, _WEIGHTS_PER_CHUNK // image_count)):
        draws = generator.integers(image_count, size=(min(chunk_size, resample_count - start), image_count))
        totals.append(np.array([np.bincount(row, minlength=image_count) for row in draws], float) @ statistics)
    parts = np.split(np.concatenate(totals), np.cumsum([metric.statistics.shape[1] for metric in metrics])[:-1], 1)
    return [metric.compute_score(part) for metric, part in zip(metrics, parts, strict=True)]


def _estimate_contrast(groups: Sequence[_Scores], signs: Sequence[int], image_count: int) -> tuple[float, ...]:
    """Return a signed sum of the groups' means, the bounds of its 95% interval, and its two-sided p-value."""
    estimate = sum(sign * group.values.mean() for sign, group in zip(signs, groups, strict=True))
    # F1 is undefined on a resample without a positive image.
    resampled = sum(sign * group.resampled.mean(0) for sign, group in zip(signs, groups, strict=True))
    variance = image_variance = float(np.nanvar(resampled, ddof=1)) * image_count / (image_count - 1)
    seed_variance, seed_freedom = 0.0, sum(len(group.values) - 1 for group in groups)
    if seed_freedom:
        scale = sum(1 / len(group.values) for group in groups) / seed_freedom
        seed_variance = scale * sum(((group.values - group.values.mean()) ** 2).sum() for group in groups)
        # Both variances include the noise of each run on each image, which must count once.
        shared = scale * sum(np.nanvar(g.resampled - g.resampled.mean(0), 1, ddof=1).sum() for g in groups)
        variance = max(variance - shared, 0)
    uncertainty = variance**2 / (image_count - 1) + seed_variance**2 / max(seed_freedom, 1)
    variance = max(variance + seed_variance, _MIN_VARIANCE_FRACTION * image_variance)
    if not variance > 1e-18:
        return estimate, estimate, estimate, float(abs(estimate) < 1e-9)
    # The floor can make `variance` positive where `uncertainty` is 0, so the degrees of freedom need their upper bound.
    freedom = variance**2 / max(uncertainty, variance**2 / (image_count - 1 + seed_freedom))
    error = variance**0.5
    margin = special.stdtrit(freedom, 0.975) * error
    return estimate, estimate - margin, estimate + margin, 2 * special.stdtr(freedom, -abs(estimate) / error)


def compare_systems(systems: Mapping[str, Sequence[RunMetrics]], resample_count: int, seed: int = 0) -> dict[str, Any]:
    """Estimate each system's scores, and test each later system against the first.

    Args:
        systems: The metrics of each run of each system, by name. All are for the same two or more images.
        resample_count: The number of bootstrap resamples.
        seed: The seed of the resamples.

    Returns:
        `images`, `resamples`, `metrics`, `systems` and `comparisons`, as `caption_jax.compare` returns them.
    """
    runs = [run for system_runs in systems.values() for run in system_runs]
    metric_names = list(runs[0])
    image_count = len(runs[0][metric_names[0]].statistics)
    resampled = iter(_resample_metrics([run[name] for name in metric_names for run in runs], resample_count, seed))
    entries: dict[str, Any] = {name: {"name": name, "seeds": len(systems[name]), "intervals": {}} for name in systems}
    comparisons: dict[str, list[Any]] = {name: [] for name in systems}
    baseline_name, *other_names = systems
    for metric_name in metric_names:
        scores = {}
        for name, system_runs in systems.items():
            values = [run[metric_name].compute_score(run[metric_name].statistics.sum(0)) for run in system_runs]
            scores[name] = _Scores(np.array(values), np.array([next(resampled) for _ in system_runs]))
            mean, low, high, _ = map(float, _estimate_contrast([scores[name]], [1], image_count))
            entries[name][metric_name] = mean
            entries[name]["intervals"][metric_name] = [max(low, 0.0), min(high, runs[0][metric_name].maximum)]
        for name in other_names:
            result = map(float, _estimate_contrast([scores[name], scores[baseline_name]], [1, -1], image_count))
            labels = {"baseline": baseline_name, "system": name, "metric": metric_name}
            comparisons[name].append(
                labels | dict(zip(("difference", "ci_low", "ci_high", "p_value"), result, strict=True))
            )
    return {
        "images": image_count,
        "resamples": resample_count,
        "metrics": metric_names,
        "systems": list(entries.values()),
        "comparisons": [row for rows in comparisons.values() for row in rows],
    }
