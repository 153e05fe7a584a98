"""Assigns captions to batches as a function of the seed and the step alone."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

# Each length bucket requires a compilation, so one is added only per this many steps of an epoch.
STEPS_PER_BUCKET = 40


def choose_bucket_lengths(row_lengths: Int[np.ndarray, " row"], max_bucket_count: int) -> list[int]:
    """Choose the padded lengths that minimize the total padding, by dynamic programming.

    Args:
        row_lengths: The length of the longest caption of each row, `[row]`.
        max_bucket_count: The maximum number of buckets.

    Returns:
        The bucket lengths in increasing order. The last is the maximum of `row_lengths`.
    """
    lengths, row_counts = np.unique(row_lengths, return_counts=True)
    cumulative_counts = np.concatenate([[0], np.cumsum(row_counts)])

    @functools.cache
    def find_optimal_buckets(end: int, bucket_count: int) -> tuple[int, tuple[int, ...]]:
        """Return the minimum cost of the rows with a length in `lengths[:end]`, and its bucket lengths."""
        length = int(lengths[end - 1])
        options: list[tuple[int, tuple[int, ...]]] = [(length * cumulative_counts[end], (length,))]
        for start in range(1, end) if bucket_count > 1 else ():
            cost, bucket_lengths = find_optimal_buckets(start, bucket_count - 1)
            options.append(
                (cost + length * (cumulative_counts[end] - cumulative_counts[start]), (*bucket_lengths, length))
            )
        return min(options)

    return list(find_optimal_buckets(len(lengths), max_bucket_count)[1])


def estimate_token_capacity(row_token_counts: Int[np.ndarray, " row"], row_count: int) -> int:
    """Return the mean token count of `row_count` rows plus four standard deviations, rounded up to a multiple of 8."""
    deviation = math.sqrt(row_count) * row_token_counts.std()
    return 8 * math.ceil((row_count * row_token_counts.mean() + 4 * deviation) / 8)


class LengthBucketSampler:
    """Samples every caption once per epoch, in rows that each contain one image and some of its captions.

    Rows of similar length are batched together and padded to one of a few fixed lengths, which limits both the padding
    and the number of compilations. Captions are indexed consecutively across all images, and the index -1 is padding.

    Args:
        lengths: The token count of each caption, indexed `[image][caption]`.
        batch_size: The number of rows in a global batch.
        captions_per_row: The maximum number of captions in a row. An image with more captions has several rows.
        bucket_count: The maximum number of padded lengths.
        device_count: The number of devices on all hosts. Batches are padded to a multiple of it.
        seed: The random seed.

    Attributes:
        lengths: The token count of each caption, `[caption + 1]`. The last entry is 0, the length of index -1.
        steps_per_epoch: The number of batches in an epoch.
    """

    def __init__(
        self,
        lengths: Sequence[Sequence[int]],
        *,
        batch_size: int,
        captions_per_row: int,
        bucket_count: int,
        device_count: int,
        seed: int,
    ) -> None:
        self._seed = seed
        self._device_count = device_count
        self._caption_counts = np.array([len(caption_lengths) for caption_lengths in lengths])
        self.lengths = np.array([*itertools.chain.from_iterable(lengths), 0], np.int32)
        self._captions_per_row = min(captions_per_row, int(self._caption_counts.max()))
        self._rows_per_image = -(-self._caption_counts // self._captions_per_row)
        self._row_images = np.repeat(np.arange(len(lengths)), self._rows_per_image)
        self._batch_size = min(batch_size, len(self._row_images))
        self._rows_per_device = -(-self._batch_size // device_count)
        self.steps_per_epoch = -(-len(self._row_images) // self._batch_size)

        self._get_epoch_plan = functools.lru_cache(maxsize=2)(self._plan_epoch)

        # The buckets and capacities of all epochs are fitted to one random assignment of captions to rows.
        sampled_lengths = self.lengths[self._assign_caption_rows(np.random.default_rng(seed))]
        bucket_count = min(bucket_count, 1 + self.steps_per_epoch // STEPS_PER_BUCKET)
        self._bucket_lengths = choose_bucket_lengths(sampled_lengths.max(1), bucket_count)
        buckets = self._find_bucket(sampled_lengths.max(1))
        row_token_counts = sampled_lengths.sum(1)
        self._capacities = {
            length: estimate_token_capacity(row_token_counts[buckets == bucket], self._rows_per_device)
            for bucket, length in enumerate(self._bucket_lengths)
        }

    def get_capacity(self, captions: Int[np.ndarray, "image caption"], length: int) -> int | None:
        """Get the `Batch.capacity` of a global batch.

        Args:
            captions: Caption indices from `sample_rows`, `[image, caption]`.
            length: The padded length from `sample_rows`.

        Returns:
            The bucket's upper bound on non-padding tokens per device. It is `None`, which disables packing, for the
            rare batch that exceeds the bound, and if the bound is not below the unpacked token count.
        """
        capacity = self._capacities[length]
        max_token_count = self.lengths[captions].reshape(self._device_count, -1).sum(1).max()
        return capacity if max_token_count <= capacity < captions.size * length // self._device_count else None

    def _find_bucket(self, length: Any) -> Any:
        return np.searchsorted(self._bucket_lengths, length)

    def _assign_caption_rows(self, generator: np.random.Generator) -> np.ndarray:
        """Shuffle each image's captions into its rows, and return the caption indices, `[row, caption]`."""
        image_indices = np.repeat(np.arange(len(self._caption_counts)), self._caption_counts)
        index_in_image = (
            np.arange(len(image_indices)) - (np.cumsum(self._caption_counts) - self._caption_counts)[image_indices]
        )
        first_rows = np.cumsum(self._rows_per_image) - self._rows_per_image
        caption_indices = np.full(len(self._row_images) * self._captions_per_row, -1)
        caption_indices[first_rows[image_indices] * self._captions_per_row + index_in_image] = np.lexsort(
            (generator.random(len(image_indices)), image_indices)
        )
        return caption_indices.reshape(-1, self._captions_per_row)

    def _plan_epoch(self, epoch: int) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the caption indices of each row and the row indices of each batch."""
        generator = np.random.default_rng([self._seed, epoch])
        caption_indices = self._assign_caption_rows(generator)
        order = np.lexsort(
            (generator.random(len(caption_indices)), self._find_bucket(self.lengths[caption_indices].max(1)))
        )
        batches = np.split(order, range(self._batch_size, len(order), self._batch_size))
        return caption_indices, [batches[index] for index in generator.permutation(len(batches))]

    def sample_rows(self, step: int) -> tuple[Int[np.ndarray, " image"], Int[np.ndarray, "image caption"], int]:
        """Sample a global batch.

        Args:
            step: The global step number.

        Returns:
            The image indices, `[image]`; the caption indices, `[image, caption]`; and the padded length. Padding rows
            repeat the last image and have the caption index -1.
        """
        caption_indices, batches = self._get_epoch_plan(step // self.steps_per_epoch)
        rows = batches[step % self.steps_per_epoch]
        padding_row_count = self._rows_per_device * self._device_count - len(rows)
        images, captions = self._row_images[rows], caption_indices[rows]
        if padding_row_count:
            images = np.pad(images, (0, padding_row_count), "edge")
            captions = np.pad(captions, ((0, padding_row_count), (0, 0)), constant_values=-1)
        length = self._bucket_lengths[self._find_bucket(self.lengths[captions].max())]
        return images, captions, length
