"""Decodes images in worker processes. This module is all that a worker imports."""

import itertools
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence

import loky
import numpy as np
from jaxtyping import UInt8

from caption_jax.data.images import BadImageError, load_pixels
from caption_jax.runtime.allocator import configure_allocator

IMAGES_PER_TASK = 16
_MAX_DEFAULT_WORKER_COUNT = 32

DecodedImages = tuple[UInt8[np.ndarray, "image size size 3"], list[str]]


def _initialize_worker(parent_id: int) -> None:
    configure_allocator()
    # Ctrl-C and schedulers signal the whole process group, and the parent needs its workers until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)

    def exit_with_parent() -> None:
        while os.getppid() == parent_id:
            time.sleep(0.2)
        os._exit(1)

    if os.name == "posix":
        threading.Thread(target=exit_with_parent, daemon=True).start()


def _decode_images(contents: Sequence[bytes], size: int) -> DecodedImages:
    pixels, errors = np.zeros((len(contents), size, size, 3), np.uint8), [""] * len(contents)
    for index, content in enumerate(contents):
        try:
            pixels[index] = load_pixels(content, size)
        except BadImageError as error:
            errors[index] = str(error)
    return pixels, errors


class ImageDecoderPool:
    """A pool of processes. Unlike those of `multiprocessing` and Grain, they do not import the user's main script.

    Args:
        size: The height and width of the decoded images.
        worker_count: The number of processes, or 0 for one per available core, up to 32.
    """

    def __init__(self, size: int, worker_count: int) -> None:
        self._size = size
        self.worker_count = worker_count or min(loky.cpu_count(), _MAX_DEFAULT_WORKER_COUNT)
        self._executor = loky.ProcessPoolExecutor(
            self.worker_count,
            initializer=_initialize_worker,
            initargs=(os.getpid(),),
            env={"OPENBLAS_NUM_THREADS": "1"},
        )

    def submit_images(self, contents: Sequence[bytes], row_count: int) -> Callable[[], DecodedImages]:
        """Start decoding.

        Args:
            contents: Encoded images.
            row_count: The number of images to pad to, with black ones.

        Returns:
            A function that waits for the pixels, and for each image's error or an empty string.
        """
        chunks = itertools.batched(contents, IMAGES_PER_TASK)
        futures = [self._executor.submit(_decode_images, chunk, self._size) for chunk in chunks]
        padding = np.zeros((row_count - len(contents), self._size, self._size, 3), np.uint8)

        def collect_images() -> DecodedImages:
            results = [future.result() for future in futures]
            errors = [error for _, chunk_errors in results for error in chunk_errors]
            return np.concatenate([*(pixels for pixels, _ in results), padding]), errors

        return collect_images

    def close(self) -> None:
        """Stop the workers."""
        self._executor.shutdown(kill_workers=True)
