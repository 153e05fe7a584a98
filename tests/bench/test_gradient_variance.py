"""The variance of hard attention's gradient, with and without the baseline."""

import pytest

from caption_jax import UserError
from caption_jax.bench.gradient_variance import measure_gradient_variance


@pytest.mark.slow
def test_baseline_reduces_the_variance(trained):
    result = measure_gradient_variance(trained[0], 16)
    assert result["without_baseline"] > 2 * result["with_baseline"] > 0


def test_model_without_hard_attention_is_rejected():
    with pytest.raises(UserError, match=r"model\.hard=true"):
        measure_gradient_variance("pretrained:aoanet")
