"""The calibration of the paired test, on simulated systems."""

import numpy as np
import pytest
from scipy import stats

from caption_jax.evaluation.additive_metrics import AdditiveMetric, collect_recall_metrics
from caption_jax.evaluation.significance import compare_systems


def create_run(values):
    return {
        "score": AdditiveMetric(np.stack([values, np.ones_like(values)], 1), lambda sums: sums[..., 0] / sums[..., 1])
    }


def simulate_comparison(generator, seed_count, seed_deviation, effect=0.0, image_count=60):
    """Skewed image scores, with effects of the image, of the system on that image, and of the seed."""
    difficulty, systems = generator.gamma(2, 30, image_count), {}
    for name, shift in (("baseline", 0), ("system", effect)):
        means = shift + difficulty * generator.gamma(25, 1 / 25, image_count)
        noise = generator.gamma(6, 1 / 6, (seed_count, image_count))
        systems[name] = list(map(create_run, means * noise + generator.normal(0, seed_deviation, (seed_count, 1))))
    return compare_systems(systems, 100, generator.integers(2**31))["comparisons"][0]


@pytest.mark.parametrize(("seed_count", "seed_deviation"), [(1, 0), (3, 0), (3, 4), (3, 30), (2, 0), (2, 8), (2, 30)])
def test_false_positive_rate_is_nominal(seed_count, seed_deviation):
    generator = np.random.default_rng(0)
    rows = [simulate_comparison(generator, seed_count, seed_deviation) for _ in range(1000)]
    assert 0.03 <= np.mean([row["p_value"] < 0.05 for row in rows]) <= 0.07
    assert all((row["p_value"] < 0.05) == (row["ci_low"] * row["ci_high"] > 0) for row in rows)


def test_single_runs_agree_with_the_paired_t_test():
    first, second = np.random.default_rng(0).gamma(2, 30, (2, 200))
    [row] = compare_systems({"a": [create_run(first)], "b": [create_run(second + 8)]}, 20_000)["comparisons"]
    expected = stats.ttest_rel(second + 8, first)
    assert row["p_value"] == pytest.approx(expected.pvalue, abs=0.01)
    assert [row["ci_low"], row["ci_high"]] == pytest.approx(list(expected.confidence_interval()), abs=0.15)


def test_seeds_with_equal_scores_keep_the_variance_of_the_images():
    generator = np.random.default_rng(0)
    noise = generator.normal(0, 20, (2, 2, 200))
    # Every run of a system has the same mean, and the systems differ by 0.1.
    first, second = 50 + noise - noise.mean(-1, keepdims=True) + np.array([0, 0.1])[:, None, None]
    systems = {"a": list(map(create_run, first)), "b": list(map(create_run, second))}
    [row] = compare_systems(systems, 2000)["comparisons"]
    low, high = stats.ttest_rel(second.mean(0), first.mean(0)).confidence_interval()
    assert row["p_value"] > 0.9
    assert 0.65 < (row["ci_high"] - row["ci_low"]) / (high - low) < 1.7


def test_recall_weights_images_by_their_captions():
    metrics = collect_recall_metrics(np.array([0, 7]), np.array([0, 0, 3, 20]), [3, 1])
    [system] = compare_systems({"a": [metrics]}, 100)["systems"]
    assert [system[name] for name in metrics] == [50, 50, 100, 50, 75, 75, 400]
    assert (system["intervals"]["i2t_R@1"], system["intervals"]["rsum"]) == ([0, 100], [0, 600])
