"""Each backend's ops match the reference implementations, which match NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close

from caption_jax import ops
from caption_jax.models import Noise
from caption_jax.models.convolution import Convolution
from caption_jax.ops import Packing, dispatch, reference

BACKENDS = ["cpu", "reference"]


def sample_normal_arrays(*shapes):
    generator = np.random.default_rng(0)
    return [jnp.asarray(generator.standard_normal(shape, np.float32)) for shape in shapes]


def compute_value_and_gradients(function, arguments):
    return jax.jit(jax.value_and_grad(lambda arguments: jnp.sin(function(*arguments)).sum()))(arguments)


def scan_attention(scan_steps, kernel, keys, direction, state, words):
    def run_step(constants, state, word):
        kernel, keys, direction = constants
        # The kernel's gradient is deferred at two call sites, and also has an ordinary term.
        state = jnp.tanh(ops.project_inputs(state, kernel) + ops.project_inputs(word, kernel) + kernel[0])
        weights = jax.nn.softmax(ops.compute_additive_scores(ops.save_residual(state), keys, direction))
        return ops.compute_weighted_sum(weights, keys), ops.save_relu_residual(state, jnp.float32)

    policies = ("nothing", "unsaved", "everything")
    return jnp.stack([scan_steps(run_step, (kernel, keys, direction), state, words, policy) for policy in policies])


# For each op, pairs of a function `(op, *arrays) -> array` and the shapes of its arrays.
CASES = {
    "compute_additive_scores": [(lambda op, *a: op(*a), [(2, 3, 5), (2, 4, 5), (5,)])],
    "compute_attention": [
        (lambda op, *a: op(*a, 2), [(2, 3, 8), (2, 5, 8), (2, 5, 8)]),
        (lambda op, *a: op(*a, 2, jnp.arange(5) < jnp.array([[2], [5]])), [(2, 3, 8), (2, 5, 8), (2, 5, 8)]),
    ],
    "compute_channel_scores": [(lambda op, *a: op(*a), [(3, 5), (3, 4), (5,), (5,)])],
    "compute_log_softmax": [(lambda op, logits: op(logits), [(2, 3, 37)])],
    "convolve_2d": [
        (lambda op, *a: op(*a, 2), [(2, 5, 5, 3), (1, 1, 3, 4)]),
        (lambda op, *a: op(*a, 1), [(2, 5, 5, 3), (3, 3, 3, 4)]),
        (lambda op, *a: op(*a, 2), [(2, 5, 5, 16), (3, 3, 16, 4)]),
        (lambda op, maps, kernel: op(maps, kernel / 12, 1), [(2, 14, 17, 16), (3, 3, 16, 4)]),
    ],
    "multiply_matrices": [
        (lambda op, *a: op(*a), shapes) for shapes in ([(5, 3), (3, 4)], [(5, 20), (20, 2)], [(2, 5, 3), (2, 3, 4)])
    ],
    "multiply_transposed": [(lambda op, *a: op(*a), [(5, 3), (4, 3)])],
    "pool_maxima": [(lambda op, maps: op(jnp.abs(maps), 3, 2), [(2, 5, 6, 3)])],
    "scan_steps": [(scan_attention, [(4, 4), (2, 6, 4), (4,), (2, 3, 4), (5, 2, 3, 4)])],
    "select_top_k": [(lambda op, values: jnp.stack(op(values, 3)), [shape]) for shape in [(2, 3, 20), (2, 500)]],
}


@pytest.mark.parametrize(("name", "backend"), dispatch.IMPLEMENTATIONS)
def test_implementation_matches_reference_values_and_gradients(name, backend):
    def evaluate_op(call, op, arrays):
        result, compute_vjp = jax.vjp(lambda *arrays: call(op, *arrays), *arrays)
        return call(op, *arrays), result, compute_vjp(jnp.cos(jnp.arange(result.size)).reshape(result.shape))

    evaluate = jax.jit(evaluate_op, static_argnums=(0, 1))
    for call, shapes in CASES[name]:
        with ops.use_backend(backend):
            actual = evaluate(call, getattr(ops, name), sample_normal_arrays(*shapes))
        with ops.use_backend("reference"):
            assert_close(actual, evaluate(call, getattr(reference, name), sample_normal_arrays(*shapes)))


def test_reference_scores_match_numpy():
    queries, keys, direction, means = map(np.asarray, sample_normal_arrays((2, 3, 5), (2, 4, 5), (5,), (3, 4)))
    expected = np.einsum("icrw,w->icr", np.tanh(queries[:, :, None] + keys[:, None]), direction)
    assert_close(reference.compute_additive_scores(queries, keys, direction), expected)
    expected = np.tanh(queries[0][:, None] + np.multiply.outer(means, keys[0, 0])) @ direction
    assert_close(reference.compute_channel_scores(queries[0], means, keys[0, 0], direction), expected)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_attention_matches_jax_on_the_default_backend(dtype):
    queries, keys, values = sample_normal_arrays((2, 70, 32), (2, 70, 32), (2, 70, 32))
    with jax.default_matmul_precision("float32"):
        expected = jax.nn.dot_product_attention(*(array.reshape(2, 70, 2, 16) for array in (queries, keys, values)))
    actual = ops.compute_attention(queries, keys.astype(dtype), values.astype(dtype), 2)
    assert_close(actual, expected.reshape(actual.shape), 1e-4 if dtype == jnp.float32 else 0.03)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("multiply", [ops.multiply_matrices, lambda a, b: ops.multiply_transposed(a, b.T)])
def test_bfloat16_multiplication_approximates_float32(backend, multiply):
    arguments = sample_normal_arrays((5, 20), (20, 2))
    with ops.use_backend(backend):
        actual = compute_value_and_gradients(lambda a, b: multiply(a, b.astype(jnp.bfloat16)) / 4, arguments)
    assert_close(actual, compute_value_and_gradients(lambda a, b: a @ b / 4, arguments), 0.03)


def test_backend_override_is_part_of_the_jit_cache_key():
    pool_maxima = jax.jit(ops.pool_maxima, static_argnums=(1, 2))
    for backend in ("cpu", "tpu", "cpu"):
        with ops.use_backend(backend):
            assert ("reduce_window" in pool_maxima.lower(np.ones((1, 4, 4, 1)), 3, 2).as_text()) == (backend == "tpu")


@pytest.mark.parametrize(("policy", "matmul_count"), [("nothing", 2), ("unsaved", 2), ("everything", 3)])
def test_matmul_before_saved_relu_is_recomputed_only_with_full_remat(policy, matmul_count):
    def run_step(kernel, state, word):
        state = ops.save_relu_residual((state + word) @ kernel, jnp.float32)
        return state, state

    kernel, state, words = sample_normal_arrays((4, 4), (3, 4), (5, 3, 4))
    compute_gradient = jax.grad(lambda words: (ops.scan_steps(run_step, kernel, state, words, policy) ** 2).sum())
    with ops.use_backend("cpu"):
        assert jax.jit(compute_gradient).lower(words).as_text().count("dot_general") == matmul_count


def test_dropout_has_expected_rate_and_preserves_mean():
    dropped = Noise(jax.random.key(0), training=True).dropout(jnp.ones((301, 333)), 0.3, "name")
    assert (dropped == 0).mean() == pytest.approx(0.3, abs=0.005)
    assert dropped.mean() == pytest.approx(1, abs=0.01)
    assert (Noise(jax.random.key(0)).dropout(jnp.ones(100), 0.3, "name") == 1).all()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("vocab_size", "k"), [(7, 1), (33, 1), (101, 3), (250, 5)])
@given(seed=st.integers(0, 1000), masked_fraction=st.sampled_from([0.0, 0.5, 0.99]))
def test_top_k_and_log_softmax_match_numpy(backend, vocab_size, k, seed, masked_fraction):
    generator = np.random.default_rng(seed)
    values = generator.integers(-40, 40, (2, 3, vocab_size)).astype(np.float32)
    values[..., 1:][generator.random((2, 3, vocab_size - 1)) < masked_fraction] = -np.inf
    with ops.use_backend(backend):
        top_values, indices = jax.jit(ops.select_top_k, static_argnums=1)(values, k)
        log_probs = jax.jit(ops.compute_log_softmax)(values)
    np.testing.assert_array_equal(top_values, -np.sort(-values)[..., :k])
    np.testing.assert_array_equal(
        np.take_along_axis(values, np.asarray(indices), -1)[top_values > -np.inf], top_values[top_values > -np.inf]
    )
    assert_close(log_probs, values - np.logaddexp.reduce(values, -1, keepdims=True))


@pytest.mark.parametrize("row_count", [3, 100], ids=["few_rows", "many_rows"])
def test_large_bfloat16_matmul_matches_float32_values_and_gradients(row_count):
    # Integers of this magnitude are exactly representable in bfloat16.
    left, right, cotangent = (
        jnp.round(array / 2) for array in sample_normal_arrays((row_count, 1024), (1024, 1100), (row_count, 1100))
    )
    with ops.use_backend("cpu"):
        result, compute_vjp = jax.vjp(
            jax.jit(lambda a, b: ops.multiply_matrices(a, b.astype(jnp.bfloat16))), left, right
        )
    assert_close((result, *compute_vjp(cotangent)), (left @ right, cotangent @ right.T, left.T @ cotangent))


@pytest.mark.parametrize(("grid_size", "stride"), [(5, 1), (5, 2), (6, 2)])
def test_patch_convolution_matches_direct_convolution(grid_size, stride):
    maps, kernel = (jnp.round(array) for array in sample_normal_arrays((2, grid_size, grid_size, 16), (3, 3, 16, 4)))

    def compute_weighted_total(maps, kernel, dtype):
        parameters = {"kernel": kernel.astype(dtype), "scale": jnp.ones(4), "bias": jnp.zeros(4)}
        outputs = Convolution(4, 3, stride).apply({"params": parameters}, maps)
        return (outputs * (jnp.arange(outputs.size).reshape(outputs.shape) % 3)).sum()

    compute_gradients = jax.jit(jax.value_and_grad(compute_weighted_total, (0, 1)), static_argnums=2)
    with ops.use_backend("cpu"):
        assert_close(compute_gradients(maps, kernel, jnp.bfloat16), compute_gradients(maps, kernel, jnp.float32))


@pytest.mark.parametrize("size", [1, 3])
def test_folded_convolution_scale_matches_unfolded_scale(size):
    maps, kernel, scale, bias, cotangent = sample_normal_arrays(
        (2, 4, 4, 3), (size, size, 3, 5), (5,), (5,), (2, 4, 4, 5)
    )

    def compute_outputs_and_gradients(folded):
        variables = {"params": {"kernel": kernel, "scale": scale, "bias": bias}}
        outputs, compute_vjp = jax.vjp(Convolution(5, size, folded=folded).apply, variables, maps)
        return outputs, compute_vjp(cotangent)

    assert_close(compute_outputs_and_gradients(True), compute_outputs_and_gradients(False))


def test_dropout_masks_are_uncorrelated():
    noises = [Noise(jax.random.key(seed), training=True).fold_index(step) for seed in (0, 1) for step in (0, 1)]
    masks = np.stack([noise.dropout(jnp.ones(40_000), 0.5, name) for noise in noises for name in ("a", "b")])
    correlations = np.corrcoef(np.concatenate([np.roll(masks, shift, 1) for shift in (0, 1, 2, 256)]))
    assert np.abs(correlations - np.eye(32)).max() < 4.5 / 40_000**0.5


@settings(max_examples=6)
@given(st.lists(st.integers(0, 4), min_size=3, max_size=3).filter(any))
def test_packed_projection_matches_masked_projection(lengths):
    mask, arguments = jnp.arange(4) < jnp.array(lengths)[:, None], sample_normal_arrays((3, 4, 2), (2, 5))
    packing = Packing.from_mask(mask, 12 if sum(lengths) > 8 else 8)
    assert packing.mask.sum() == sum(lengths)

    def project_packed(items, kernel):
        return packing.unpack_items(packing.pack_items(items) @ kernel + 1)

    def project_masked(items, kernel):
        return mask[..., None] * (items @ kernel + 1)

    expected = compute_value_and_gradients(project_masked, arguments)
    assert_close(compute_value_and_gradients(project_packed, arguments), expected)
