"""Compilation with each backend's options, in the background, and the persistent cache."""

import functools
import os
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

from caption_jax.common.files import get_cache_directory
from caption_jax.runtime.allocator import configure_allocator
from caption_jax.runtime.precision import is_float32_x86_backend

MAX_CACHE_BYTES = 2**30

_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {"cpu": {"xla_cpu_prefer_vector_width": 512}}
# In float32, Eigen multiplies large matrices up to 30% faster than XLA's default, YNNPACK, but few rows much slower.
_EIGEN_MATMUL_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}
_LOOKAHEAD_COUNT = 16


@functools.cache
def configure_process() -> None:
    """Enable the persistent compilation cache, unless the user has set one, and tune the C allocator.

    The commands call this. The models and decoders work without it.
    """
    # This must precede the backend's threads, which would each get a malloc arena.
    configure_allocator()
    # GPU hosts autotune together. Only host 0 writes its cache, so on resume the others would wait for it forever.
    is_gpu_cluster = jax.distributed.is_initialized() and jax.default_backend() == "gpu"
    if jax.config.values["jax_compilation_cache_dir"] is None and not is_gpu_cluster:
        remove_incomplete_entries(directory := get_cache_directory() / "compiled")
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        if jax.config.values["jax_compilation_cache_max_size"] < 0:
            jax.config.update("jax_compilation_cache_max_size", MAX_CACHE_BYTES)


def remove_incomplete_entries(directory: Path) -> None:
    """Delete truncated cache entries, which JAX would recompile in every process and never replace.

    JAX writes an access-time file after each entry, so a complete entry is not newer than that file.

    Args:
        directory: The persistent compilation cache.
    """
    for entry in directory.glob("*-cache"):
        with suppress(OSError):
            status, marker = entry.stat(), entry.with_name(f"{entry.name.removesuffix('cache')}atime")
            if not status.st_size or not marker.exists() or status.st_mtime_ns > marker.stat().st_mtime_ns:
                entry.unlink()


def compile_function(function: Callable[..., Any], has_large_matrices: bool = False, **options: Any) -> Any:
    """Apply `jax.jit`, with exact float32 matrix multiplication and the backend's compiler options.

    Args:
        function: The function to compile.
        has_large_matrices: Whether most of its time goes to multiplying matrices with more than about 100 rows.
        **options: Arguments of `jax.jit`.

    Returns:
        The jitted function. A flag in `XLA_FLAGS` takes precedence over the compiler option of the same name.
    """
    user_flags = os.environ.get("XLA_FLAGS", "")
    defaults = _COMPILER_OPTIONS.get(jax.default_backend(), {})
    if has_large_matrices and is_float32_x86_backend():
        defaults = defaults | _EIGEN_MATMUL_OPTIONS

    @functools.wraps(function)
    def trace_in_float32(*arguments: Any) -> Any:
        # The ops set their own precision. This covers a registered model's plain `jnp` calls.
        with jax.default_matmul_precision("float32"):
            return function(*arguments)

    compiler_options = {name: value for name, value in defaults.items() if f"--{name}" not in user_flags}
    return jax.jit(trace_in_float32, compiler_options=compiler_options, **options)


class BackgroundCompiler:
    """Compiles a jitted function for the shapes of upcoming batches, on several threads."""

    def __init__(self, function: Any) -> None:
        """Wrap `function`, whose last argument is a batch."""
        self._function = function
        self._executables: dict[Hashable, dict[Hashable, Future[Any]]] = {}

    def attach_executables[Batch](
        self, batches: Iterable[Batch], *leading_arguments: Any
    ) -> Generator[tuple[Callable[..., Any], Batch]]:
        """Pair each batch with its executable, and start compiling for later batches meanwhile.

        Args:
            batches: Pytrees of device arrays, in a few shapes.
            *leading_arguments: Examples of the function's other arguments. Only their shapes and shardings are used.

        Yields:
            The executable and the batch, in the order of `batches`.
        """
        leading_types = jax.tree.map(_get_array_type, leading_arguments)
        executables = self._executables.setdefault(jax.tree.structure(leading_types), {})
        queue: deque[tuple[Future[Any], Batch]] = deque()
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for batch in batches:
                leaves, structure = jax.tree.flatten(batch)
                if (key := (structure, *(leaf.shape for leaf in leaves))) not in executables:
                    executables[key] = pool.submit(self._function.lower(*leading_types, batch).compile)
                queue.append((executables[key], batch))
                if len(queue) > _LOOKAHEAD_COUNT:
                    yield queue[0][0].result(), queue.popleft()[1]
            yield from ((executable.result(), batch) for executable, batch in queue)


def _get_array_type(array: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding, weak_type=array.weak_type)
