"""One host's endless, resumable stream of shuffled and decoded training images, as a Grain pipeline."""

import itertools
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import grain
import numpy as np
from jaxtyping import UInt8

from caption_jax.common.files import hash_bytes
from caption_jax.data import splits
from caption_jax.data.records import Record
from caption_jax.data.shards.assignment import find_part_index
from caption_jax.data.shards.decoding import IMAGES_PER_TASK, ImageDecoderPool
from caption_jax.data.shards.shard import Sample, Shard
from caption_jax.data.shards.survey import Survey

# Up to three windows are in memory, so large photos get a smaller one.
MAX_WINDOW_BYTES = 2**29
_TASKS_PER_WORKER = 4


@dataclass(frozen=True)
class StreamSettings:
    """What determines the order of one host's samples.

    Attributes:
        survey: The data set.
        host_index: The host.
        batch_size: The number of samples in a batch of this host.
        window_size: The number of consecutive samples that are shuffled together.
        seed: The random seed.
        is_excluded: Whether a training record is ignored.
    """

    survey: Survey
    host_index: int
    batch_size: int
    window_size: int
    seed: int
    is_excluded: Callable[[Record], bool]

    def count_pass_batches(self, filled_count: int) -> int:
        """Return the length of a pass. Hosts with less data pad theirs, so that no sample is repeated early."""
        counts = self.survey.training_counts
        if "train" not in self.survey.truncated_splits or not (filled_count and counts[self.host_index]):
            return max(filled_count, self.survey.count_batches(self.batch_size))
        # An estimated length could make all hosts pad at once, so only the ratio of the estimates is used.
        return round(filled_count * max(counts) / counts[self.host_index])


@dataclass
class _SampleBatch:
    samples: list[Sample]
    seed: int
    failures: list[str] = field(default_factory=list)


class ImageBatch(NamedTuple):
    """A batch of the stream.

    Attributes:
        pixels: The images, followed by padding.
        records: The record of each image, or `None` if it cannot be decoded.
        failures: The name and the error of each sample that was skipped since the previous batch.
        seed: A random seed that is unique to the batch.
    """

    pixels: UInt8[np.ndarray, "image size size 3"]
    records: list[Record | None]
    failures: list[str]
    seed: int


def _create_pass_state(pass_index: int) -> dict[str, int]:
    """Return the reader's state at the start of a pass over its shards."""
    return {"pass": pass_index, "part": 0, "position": 0, "batch_count": 0}


class _WindowIterator(grain.DatasetIterator):
    """Yields the batches of each shuffled window. Its state is the position of the next window's first sample."""

    def __init__(self, settings: StreamSettings, first_pass: int) -> None:
        super().__init__()
        self._settings, survey = settings, settings.survey
        parts = survey.assignment[settings.host_index]
        self._parts = [part for part in parts if survey.can_contain(part.shard_index, "train")]
        self._reserved_digests = survey.list_reserved_digests()
        self.set_state(_create_pass_state(first_pass))

    def get_state(self) -> dict[str, int]:
        return dict(self._state)

    def set_state(self, state: dict[str, int]) -> None:
        self._state, self._samples = dict(state), self._read_pass(state)
        self._unused_item: list[Any] = []

    def _read_pass(self, state: dict[str, int]) -> Generator[tuple[Shard, Sample, int, int]]:
        """Yield the training samples and the bad ones, each with the part and the position at which it starts."""
        settings, position = self._settings, state["position"]
        order = np.random.default_rng([settings.seed, settings.host_index, state["pass"]]).permutation(len(self._parts))
        for order_index in range(state["part"], len(order)):
            part = self._parts[order[order_index]]
            shard = settings.survey.shards[part.shard_index]
            for sample in shard.iterate_samples(position):
                is_own = find_part_index(sample.record, part.part_count) == part.part_index
                if is_own and (sample.error or self._is_training_sample(sample)):
                    yield shard, sample, order_index, position
                position = sample.next_position
            position = 0

    def _is_training_sample(self, sample: Sample) -> bool:
        return (
            splits.get_derived_split(sample.record, self._settings.survey.has_val_split) == "train"
            and not self._settings.is_excluded(sample.record)
            and hash_bytes(sample.content) not in self._reserved_digests
        )

    def __next__(self) -> list[_SampleBatch]:
        settings, state = self._settings, self._state
        samples: list[Sample] = []
        failures: list[str] = []
        byte_count, next_state = 0, None
        for item in itertools.chain(self._unused_item, self._samples):
            shard, sample, order_index, position = item
            is_full = len(samples) >= settings.window_size or byte_count >= MAX_WINDOW_BYTES
            # A window ends only before a usable sample, so that the last one of a pass is not empty.
            if (is_full and not sample.error and len(samples) % settings.batch_size == 0) or (
                len(failures) > 100 * settings.window_size
            ):
                next_state, self._unused_item = state | {"part": order_index, "position": position}, [item]
                break
            if sample.error:
                failures.append(f"{shard.format_label(sample)} ({sample.error})")
            else:
                samples.append(sample)
                byte_count += len(sample.content)

        generator = np.random.default_rng([settings.seed, settings.host_index, state["pass"], state["batch_count"], 1])
        groups = list(itertools.batched(generator.permutation(len(samples)), settings.batch_size))
        batch_count = state["batch_count"] + len(groups)
        if next_state:
            groups = groups or [()]
            self._state = next_state | {"batch_count": state["batch_count"] + len(groups)}
        else:
            groups += [()] * max(settings.count_pass_batches(batch_count) - batch_count, not groups)
            self.set_state(_create_pass_state(state["pass"] + 1))
        batches = [_SampleBatch([samples[i] for i in group], int(generator.integers(2**63))) for group in groups]
        # Spreading the failures over the window keeps their running share close to the window's.
        for index, failure in enumerate(failures):
            batches[index * len(batches) // len(failures)].failures.append(failure)
        return batches


class _WindowDataset(grain.IterDataset):
    def __init__(self, settings: StreamSettings, first_pass: int) -> None:
        super().__init__()
        self._arguments = settings, first_pass

    def __iter__(self) -> _WindowIterator:
        return _WindowIterator(*self._arguments)


class _SplitWindow(grain.experimental.FlatMapTransform):
    def flat_map(self, element: list[_SampleBatch]) -> list[_SampleBatch]:
        return element


def build_image_stream(settings: StreamSettings, pool: ImageDecoderPool, row_count: int, first_pass: int = 0) -> Any:
    """Create the stream. Its state does not depend on the pool or on `row_count`.

    Args:
        settings: The order of the samples.
        pool: The processes that decode.
        row_count: The number of images to which each batch is padded.
        first_pass: The index of the first pass.

    Returns:
        A Grain `IterDataset` of `ImageBatch`.
    """

    def submit_batch(batch: _SampleBatch) -> Callable[[], ImageBatch]:
        collect_images = pool.submit_images([sample.content for sample in batch.samples], row_count)

        def collect_batch() -> ImageBatch:
            pixels, errors = collect_images()
            pairs = [(sample.record, error) for sample, error in zip(batch.samples, errors, strict=True)]
            failures = [f"{record.embedded_image} ({error})" for record, error in pairs if error]
            records = [None if error else record for record, error in pairs]
            return ImageBatch(pixels, records, batch.failures + failures, batch.seed)

        return collect_batch

    prefetch = grain.experimental.ThreadPrefetchIterDataset
    windows = prefetch(_WindowDataset(settings, first_pass), prefetch_buffer_size=1)
    submitted = grain.experimental.FlatMapIterDataset(windows, _SplitWindow()).map(submit_batch)
    pending_count = max(2, _TASKS_PER_WORKER * pool.worker_count * IMAGES_PER_TASK // settings.batch_size)
    return prefetch(submitted, prefetch_buffer_size=pending_count).map(lambda collect_batch: collect_batch())
