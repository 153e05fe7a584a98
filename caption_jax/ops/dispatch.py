"""The table that selects each op's implementation for a backend. It is read at trace time."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax

from caption_jax.ops import deferred, reference
from caption_jax.ops.cpu import attention as cpu_attention
from caption_jax.ops.cpu import convolution as cpu_convolution
from caption_jax.ops.cpu import matmul as cpu_matmul
from caption_jax.ops.cpu import reductions as cpu_reductions

IMPLEMENTATIONS: dict[tuple[str, str], Callable[..., Any]] = {
    ("compute_attention", "cpu"): functools.partial(reference.compute_attention, multiply=cpu_matmul.multiply_matrices),
    ("compute_channel_scores", "cpu"): cpu_attention.compute_channel_scores,
    ("convolve_2d", "cpu"): cpu_convolution.convolve_2d,
    ("multiply_matrices", "cpu"): cpu_matmul.multiply_matrices,
    ("multiply_transposed", "cpu"): cpu_matmul.multiply_transposed,
    ("pool_maxima", "cpu"): cpu_convolution.pool_maxima,
    ("scan_steps", "cpu"): deferred.scan_steps,
    ("select_top_k", "cpu"): cpu_reductions.select_top_k,
    ("scan_steps", "gpu"): deferred.scan_steps,
    ("scan_steps", "tpu"): deferred.scan_steps,
}

_backend_override = jax.make_user_context(default_value=None)


def use_backend(name: str) -> AbstractContextManager[Any]:
    """Trace with another backend's implementations, for example in `jax.export`.

    Args:
        name: `cpu`, `gpu` or `tpu`. A backend with no entries uses the reference implementations.

    Returns:
        A context manager. Its value is part of `jax.jit`'s cache key.
    """
    return _backend_override(name)


def get_backend() -> str:
    """Return the backend of `use_backend`, or else JAX's default backend."""
    return _backend_override.value or jax.default_backend()


def dispatch_op[**Parameters, Result](default: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Return a function that calls the current backend's implementation of the reference op `default`."""

    @functools.wraps(default)
    def call_op(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        return IMPLEMENTATIONS.get((default.__name__, get_backend()), default)(*arguments, **options)

    return call_op
