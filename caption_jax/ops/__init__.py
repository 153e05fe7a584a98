"""Numeric kernels. Each has a reference in plain JAX, and `dispatch` selects a faster one for some backends."""

from caption_jax.ops import reference
from caption_jax.ops.dispatch import dispatch_op, get_backend, use_backend
from caption_jax.ops.linear import compute_weighted_sum, multiply_matrices, project_inputs
from caption_jax.ops.packing import Packing
from caption_jax.ops.precision import cast_features, cast_kernels, contract_arrays
from caption_jax.ops.reference import MASKED_SCORE, normalize_l2, split_heads
from caption_jax.ops.residuals import RematPolicy, save_relu_residual, save_residual

compute_additive_scores = dispatch_op(reference.compute_additive_scores)
compute_attention = dispatch_op(reference.compute_attention)
compute_channel_scores = dispatch_op(reference.compute_channel_scores)
compute_log_softmax = dispatch_op(reference.compute_log_softmax)
convolve_2d = dispatch_op(reference.convolve_2d)
multiply_transposed = dispatch_op(reference.multiply_transposed)
pool_maxima = dispatch_op(reference.pool_maxima)
scan_steps = dispatch_op(reference.scan_steps)
select_top_k = dispatch_op(reference.select_top_k)

__all__ = [
    "MASKED_SCORE",
    "Packing",
    "RematPolicy",
    "cast_features",
    "cast_kernels",
    "compute_additive_scores",
    "compute_attention",
    "compute_channel_scores",
    "compute_log_softmax",
    "compute_weighted_sum",
    "contract_arrays",
    "convolve_2d",
    "get_backend",
    "multiply_matrices",
    "multiply_transposed",
    "normalize_l2",
    "pool_maxima",
    "project_inputs",
    "save_relu_residual",
    "save_residual",
    "scan_steps",
    "select_top_k",
    "split_heads",
    "use_backend",
]
