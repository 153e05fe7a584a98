"""Compares the Transformer's attention with JAX's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import CAPTIONERS, assert_close, create_random_batch, create_random_variables

from caption_jax.models import KVCache
from caption_jax.models.kv_cache import attend_causally
from caption_jax.training.objectives import CrossEntropy


def test_cached_and_parallel_attention_equal_causal_dot_product_attention():
    arrays = np.random.default_rng(0).standard_normal((3, 5, 2, 3, 8), np.float32)
    by_sequence = (array.reshape(5, 6, 2, 4).swapaxes(0, 1) for array in arrays)
    expected = jax.nn.dot_product_attention(*by_sequence, is_causal=True).swapaxes(0, 1).reshape(5, 2, 3, 8)
    assert_close(attend_causally(*arrays, head_count=2), expected)
    cache = KVCache.create((2, 3), max_length=7, width=8, head_count=2, dtype=jnp.float32)
    for step in range(5):
        attended, cache = jax.jit(KVCache.attend)(cache, *arrays[:, step])
        assert_close(attended, expected[step])


@pytest.mark.slow
def test_rematerialization_changes_no_gradient():
    module = CAPTIONERS["transformer"]

    def compute_gradients(rematerialize):
        objective, variables = CrossEntropy(module, rematerialize=rematerialize), create_random_variables(module)
        arguments = create_random_batch(), jax.random.key(0), objective.initial_state()
        compute_loss = lambda params: objective(variables | {"params": params}, *arguments)[0].total  # noqa: E731
        return jax.jit(jax.grad(compute_loss))(variables["params"])

    assert_close(compute_gradients(True), compute_gradients(False), 1e-3)
