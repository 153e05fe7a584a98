"""Matrix multiplication in the operand layouts that XLA:CPU runs at full rate."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array

from caption_jax.ops import reference
from caption_jax.ops.deferred import hoist_invariant
from caption_jax.ops.reference import accumulate_product


def _force_row_major(matrix: Array) -> Array:
    return with_layout_constraint(matrix, Layout(major_to_minor=tuple(range(matrix.ndim))))


def call_unfused(function: Callable[..., Array], *arrays: Array) -> Array:
    """Call `function` as a computation of its own. On a CPU, an optimization barrier does not prevent fusion."""
    with set_xla_metadata(inlineable="false"):
        return jax.jit(function)(*arrays)


def _copy_transposed(matrix: Array) -> Array:
    # An unfused transposition is a tiled copy. Fused with its neighbors, it takes up to ten times as long.
    return call_unfused(lambda array: _force_row_major(array.mT), matrix)


def _has_few_rows(rows: Array, kernel: Array) -> bool:
    """Return whether XLA:CPU would spend as long repacking `kernel` as multiplying by it."""
    return kernel.dtype != jnp.float32 and kernel.ndim == 2 and 1 < len(rows) <= 96 and kernel.size >= 2**20


def _multiply_few_rows(rows: Array, transposed_kernel: Array) -> Array:
    columns = _copy_transposed(rows.astype(transposed_kernel.dtype))
    return _force_row_major(_force_row_major(accumulate_product(transposed_kernel, columns)).T)


def _multiply_rows(left: Array, right: Array) -> Array:
    # A fusion with the following reduction would replace Eigen's kernel, which is faster for large float32 matrices.
    if right.dtype == jnp.float32 and right.ndim == 2 and len(left) >= 1024:
        return call_unfused(accumulate_product, left, right)
    return accumulate_product(left, right)


def _run_forward(left: Array, right: Array, transposed: Any) -> tuple[Array, tuple[Any, ...]]:
    result = _multiply_few_rows(left, transposed) if _has_few_rows(left, right) else _multiply_rows(left, right)
    return result, (left.astype(right.dtype), right, transposed)


def _run_backward(operands: tuple[Any, ...], cotangent: Array) -> tuple[Array, Array, None]:
    # Autodiff would multiply by the float32 cotangent, and transpose inside the multiplication.
    left, right, transposed = operands
    cotangent = cotangent.astype(left.dtype)
    if left.size > 4 * cotangent.size:
        right_gradient = _copy_transposed(accumulate_product(_copy_transposed(cotangent), left).astype(left.dtype))
    else:
        right_gradient = accumulate_product(_copy_transposed(left), cotangent).astype(left.dtype)
    if _has_few_rows(left, right):
        return _multiply_few_rows(cotangent, right), right_gradient, None
    return accumulate_product(cotangent, right.mT if transposed is None else transposed), right_gradient, None


_multiply_with_layouts = jax.custom_vjp(lambda left, right, _transposed: _multiply_rows(left, right))
_multiply_with_layouts.defvjp(_run_forward, _run_backward)


def multiply_matrices(left: Array, right: Array) -> Array:
    """Implement `reference.multiply_matrices`."""
    # Only differentiation uses the transposed copy. With a single row, or in float32, it has no benefit.
    needs_copy = left.shape[-2] > 1 and right.dtype != jnp.float32
    transposed = hoist_invariant(_copy_transposed, right) if needs_copy else None
    return _multiply_with_layouts(left.astype(jnp.float32), right, transposed)


def _differentiate_transposed(operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    rows, matrix = operands
    return accumulate_product(cotangent, matrix), accumulate_product(cotangent.T, rows).astype(matrix.dtype)


_multiply_as_left_operand = jax.custom_vjp(_multiply_few_rows)
_multiply_as_left_operand.defvjp(lambda *operands: (_multiply_few_rows(*operands), operands), _differentiate_transposed)


def multiply_transposed(rows: Array, matrix: Array) -> Array:
    """Implement `reference.multiply_transposed`. In bfloat16, only untransposed operands run at full rate."""
    if matrix.dtype == jnp.float32:
        return reference.multiply_transposed(rows, matrix)
    return _multiply_as_left_operand(rows.astype(jnp.float32), matrix)
