"""Prefetching on background threads, so that I/O overlaps computation."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

READER_THREAD_COUNT = min(os.cpu_count() or 1, 16)


def prefetch_map[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], thread_count: int, buffer_size: int
) -> Iterator[Result]:
    """Apply a function to each item on background threads.

    Args:
        function: A thread-safe function of one item.
        items: The inputs.
        thread_count: The maximum number of threads.
        buffer_size: The maximum number of results that are computed ahead of the consumer.

    Yields:
        The results, in the order of `items`.
    """
    if len(items) <= 1:
        yield from map(function, items)
        return
    # Importing Grain takes most of a second, which a single image does not need.
    import grain

    options = grain.ReadOptions(num_threads=min(thread_count, buffer_size), prefetch_buffer_size=buffer_size)
    dataset = grain.MapDataset.range(len(items)).map(lambda index: function(items[index]))
    results = iter(dataset.to_iter_dataset(options))
    try:
        yield from results
    finally:
        results.close()


def map_in_chunks[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Apply a fast function with small results on background threads. Chunks amortize the cost of each task.

    Args:
        function: A thread-safe function of one item.
        items: The inputs.

    Yields:
        The results, in the order of `items`.
    """
    chunks = list(itertools.batched(items, min(256, max(1, len(items) // (4 * READER_THREAD_COUNT)))))
    pool = ThreadPoolExecutor(READER_THREAD_COUNT)
    try:
        yield from itertools.chain.from_iterable(pool.map(lambda chunk: list(map(function, chunk)), chunks))
    finally:
        pool.shutdown(cancel_futures=True)


def run_in_background[Result](function: Callable[[], Result]) -> Future[Result]:
    """Call `function` on a new thread, and return the future of its result."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function)
    pool.shutdown(wait=False)
    return future
