"""Times the stream of decoded images against the `webdataset` package under PyTorch's `DataLoader`.

Usage: `python -m caption_jax.bench.input_pipeline SHARDS [WORKER_COUNT]`, for tar shards of `.jpg` and `.txt` files.
"""

import functools
import io
import itertools
import json
import statistics
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import numpy as np
from PIL import Image

from caption_jax.common.errors import UserError
from caption_jax.data.formats.columns import ReadOptions
from caption_jax.data.shards.decoding import ImageDecoderPool
from caption_jax.data.shards.listing import find_shards
from caption_jax.data.shards.shard import Shard
from caption_jax.data.shards.stream import StreamSettings, build_image_stream
from caption_jax.data.shards.survey import survey_shards
from caption_jax.runtime.allocator import configure_allocator
from caption_jax.runtime.hosts import SINGLE_HOST

_IMAGE_SIZE, _BATCH_SIZE, _SHUFFLE_BUFFER = 224, 64, 1000
_WARMUP_FRACTION = 0.1


def _stream_with_grain(shards: list[Shard], worker_count: int) -> Generator[int]:
    survey = survey_shards(shards, dict.fromkeys(("train", "val", "test"), 1), lambda _: False, 0.05, SINGLE_HOST)
    settings = StreamSettings(survey, 0, _BATCH_SIZE, _SHUFFLE_BUFFER, 0, lambda _: False)
    with (
        closing(ImageDecoderPool(_IMAGE_SIZE, worker_count)) as pool,
        closing(iter(build_image_stream(settings, pool, _BATCH_SIZE))) as batches,
    ):
        yield from (len(batch.records) for batch in batches)


def _decode_sample(sample: dict[str, Any]) -> tuple[np.ndarray, str]:
    image = Image.open(io.BytesIO(sample["jpg"])).convert("RGB")
    return np.asarray(image.resize((_IMAGE_SIZE, _IMAGE_SIZE), Image.Resampling.BICUBIC)), sample["txt"].decode()


def _stream_with_webdataset(shards: list[Shard], worker_count: int) -> Generator[int]:
    import torch
    import webdataset

    paths = [shard.path for shard in shards]
    dataset = webdataset.WebDataset(paths, shardshuffle=len(paths)).repeat().shuffle(_SHUFFLE_BUFFER)
    batches = dataset.map(_decode_sample).batched(_BATCH_SIZE)
    yield from (len(pixels) for pixels, _ in torch.utils.data.DataLoader(batches, None, num_workers=worker_count))


def _measure_throughput(batch_sizes: Iterator[int], batch_count: int) -> float:
    sum(itertools.islice(batch_sizes, max(1, int(_WARMUP_FRACTION * batch_count))))
    start = time.perf_counter()
    return sum(itertools.islice(batch_sizes, batch_count)) / (time.perf_counter() - start)


def benchmark_input_pipeline(
    data: str, worker_count: int = 1, batch_count: int = 100, trials: int = 3
) -> dict[str, float]:
    """Run both pipelines alternately. Each shuffles, decodes and resizes to 224 x 224 with Pillow, and batches.

    Args:
        data: WebDataset shards, of which the training shards are read.
        worker_count: The number of worker processes.
        batch_count: The number of timed batches in a trial.
        trials: The number of trials.

    Returns:
        The median images per second of `caption_jax` and of `webdataset`, and their `ratio`.

    Raises:
        UserError: `data` has no tar shards.
    """
    if not (shard_set := find_shards(data, ReadOptions())) or shard_set.format != "webdataset":
        raise UserError(f"{data} has no .tar shards.")
    # `train` does this. The baseline's forked workers inherit the setting.
    configure_allocator()
    training_shards = [shard for shard in shard_set.shards if shard.split in ("train", None)]
    pipelines = {
        "caption_jax": functools.partial(_stream_with_grain, shard_set.shards),
        "webdataset": functools.partial(_stream_with_webdataset, training_shards),
    }
    rates: dict[str, list[float]] = {name: [] for name in pipelines}
    for _, name in itertools.product(range(trials), pipelines):
        with closing(pipelines[name](worker_count)) as batch_sizes:
            rates[name].append(_measure_throughput(batch_sizes, batch_count))
    medians = {name: statistics.median(values) for name, values in rates.items()}
    return medians | {"ratio": medians["caption_jax"] / medians["webdataset"]}


if __name__ == "__main__":
    print(json.dumps(benchmark_input_pipeline(sys.argv[1], *map(int, sys.argv[2:]))))
