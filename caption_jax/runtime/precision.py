"""Backend detection, and the default precision of each device."""

import functools
import platform
from pathlib import Path

import jax
import jax.numpy as jnp

from caption_jax.common.errors import UserError

_CPU_INFO_PATH = Path("/proc/cpuinfo")


def is_cpu_backend() -> bool:
    """Return whether JAX's default backend is the CPU."""
    return jax.default_backend() == "cpu"


def _read_cpu_info(field: str) -> str:
    lines = _CPU_INFO_PATH.read_text().splitlines() if _CPU_INFO_PATH.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(field)), "")


def get_device_name() -> str:
    """Return the model name of the default backend's first local device."""
    if is_cpu_backend():
        return _read_cpu_info("model name") or platform.machine()
    return jax.local_devices()[0].device_kind


def _has_native_bfloat16() -> bool:
    if is_cpu_backend():
        return bool({"avx512_bf16", "amx_bf16"} & set(_read_cpu_info("flags").split()))
    # Only NVIDIA GPUs report a numeric compute capability, and they support bfloat16 from 8.0.
    capability = getattr(jax.local_devices()[0], "compute_capability", "")
    return not capability.replace(".", "").isdigit() or float(capability) >= 8


@functools.cache
def is_float32_x86_backend() -> bool:
    """Return whether the default backend is an x86 CPU with AVX2 and without bfloat16 instructions."""
    return is_cpu_backend() and "avx2" in _read_cpu_info("flags").split() and not _has_native_bfloat16()


def resolve_precision(precision: str) -> jnp.dtype:
    """Convert the `precision` setting to the dtype of matrix multiplications.

    Args:
        precision: `float32`, `bfloat16` or `auto`, which is bfloat16 if the device supports it natively.

    Returns:
        The dtype.

    Raises:
        UserError: `precision` has another value.
    """
    if precision == "auto":
        precision = "bfloat16" if _has_native_bfloat16() else "float32"
    if precision not in ("float32", "bfloat16"):
        raise UserError(f"precision must be auto, float32 or bfloat16, not {precision}.")
    return jnp.dtype(precision)
