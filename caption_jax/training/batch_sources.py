"""Training batches of stored features. Each is a function of the seed and the step."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from caption_jax.common.prefetch import READER_THREAD_COUNT, prefetch_map
from caption_jax.data.batches import Batch, PairBatch
from caption_jax.data.sampler import LengthBucketSampler
from caption_jax.features.row_reader import RowReader
from caption_jax.runtime.hosts import SINGLE_HOST, HostGroup
from caption_jax.runtime.mesh import DeviceMesh
from caption_jax.runtime.packed_batches import PackedBatch
from caption_jax.text.special_tokens import WORD_SPECIAL_TOKENS, SpecialTokens


class BatchSource[B](Protocol):
    """Supplies the training loop with batches.

    Attributes:
        steps_per_epoch: The number of batches in an epoch.
    """

    steps_per_epoch: int

    def iterate_batches(self, steps: range, mesh: DeviceMesh) -> Iterator[B | PackedBatch]:
        """Load batches in order.

        Args:
            steps: Consecutive global step numbers.
            mesh: The devices that train.

        Yields:
            The batch of each step, sharded over `mesh`.
        """

    def get_state(self, step: int) -> dict[str, Any] | None:
        """Return the JSON values that a checkpoint needs after `step` batches, if any. All hosts must call this."""

    def restore_state(self, state: Any, step: int) -> None:
        """Continue from the result of `get_state(step)`. Call this before `iterate_batches`."""

    def close(self) -> None:
        """Stop any threads and processes."""


class _SampledBatchSource[B]:
    """Builds the batches of a `LengthBucketSampler`, on other threads if their features are streamed."""

    def __init__(
        self, lengths: Sequence[Sequence[int]], readers: Sequence[Any], hosts: HostGroup, **layout: int
    ) -> None:
        self._hosts = hosts
        self._sampler = LengthBucketSampler(lengths, **layout)
        self._is_resident = all(isinstance(reader, RowReader) and reader.is_resident for reader in readers)
        self.steps_per_epoch = self._sampler.steps_per_epoch

    def build_batch(self, step: int) -> B:
        """Return this host's rows of the batch of `step`."""
        raise NotImplementedError

    def iterate_batches(self, steps: range, mesh: DeviceMesh) -> Iterator[B | PackedBatch]:
        """Implement `BatchSource.iterate_batches`."""

        def load_batch(step: int) -> B:
            return mesh.shard_batch(self.build_batch(step))

        if self._is_resident:
            return mesh.shard_index_batches(map(self.build_batch, steps))
        # The first batch is loaded alone, because it uploads any table that the others refer to.
        thread_count = max(2, READER_THREAD_COUNT // 2)
        later_batches = prefetch_map(load_batch, steps[1:], thread_count, thread_count)
        return itertools.chain(map(load_batch, steps[:1]), later_batches)

    def get_state(self, step: int) -> None:
        """Implement `BatchSource.get_state`. The step alone determines a batch."""

    def restore_state(self, state: Any, step: int) -> None:
        """Implement `BatchSource.restore_state`."""

    def close(self) -> None:
        """Implement `BatchSource.close`. Each iteration stops its own threads."""


class CaptionBatchSource(_SampledBatchSource[Batch]):
    """Images with their tokenized captions.

    Args:
        captions: Token ids without EOS, indexed by image and then by caption.
        read_features: Returns the features, or the pixels, of this host's part of an array of image indices.
        special_tokens: The ids that end and pad a caption.
        hosts: The hosts that divide each batch.
        **layout: The keyword arguments of `LengthBucketSampler`.
    """

    def __init__(
        self,
        captions: Sequence[Sequence[Sequence[int]]],
        read_features: Callable[[np.ndarray], Any],
        special_tokens: SpecialTokens = WORD_SPECIAL_TOKENS,
        hosts: HostGroup = SINGLE_HOST,
        **layout: int,
    ) -> None:
        super().__init__([[len(tokens) + 1 for tokens in row] for row in captions], [read_features], hosts, **layout)
        self._read_features = read_features
        lengths = self._sampler.lengths
        self._tokens = np.full((len(lengths), lengths.max()), special_tokens.pad_id, np.int32)
        self._tokens[np.arange(lengths.max()) < lengths[:, None]] = [
            token for row in captions for tokens in row for token in (*tokens, special_tokens.eos_id)
        ]

    def build_batch(self, step: int) -> Batch:
        """Return this host's rows of the batch of `step`."""
        images, all_captions, length = self._sampler.sample_rows(step)
        captions, capacity = self._hosts.select_shard(all_captions), self._sampler.get_capacity(all_captions, length)
        tokens, lengths = self._tokens[captions, :length], self._sampler.lengths[captions]
        return Batch(self._read_features(images), tokens, lengths, capacity)


class PairBatchSource(_SampledBatchSource[PairBatch]):
    """Images with the text encoder's states of their captions.

    Args:
        images: The image features.
        texts: The text features, with each image's captions in consecutive rows.
        caption_counts: The number of captions of each image.
        **layout: The keyword arguments of `LengthBucketSampler`.
    """

    def __init__(self, images: RowReader, texts: RowReader, caption_counts: Sequence[int], **layout: int) -> None:
        lengths = np.split(texts.features.region_counts, np.cumsum(caption_counts)[:-1])
        super().__init__([row.tolist() for row in lengths], [images, texts], images.features.hosts, **layout)
        self._read_images, self._read_texts = images, texts
        self._image_ids = np.unique(images.features.keys, return_inverse=True)[1].astype(np.int32)

    def build_batch(self, step: int) -> PairBatch:
        """Return this host's rows of the batch of `step`."""
        images, captions, length = self._sampler.sample_rows(step)
        image_ids = self._hosts.select_shard(self._image_ids[images])
        features = self._read_images(np.where((captions >= 0).any(1), images, -1))
        return PairBatch(
            features, self._read_texts(captions, length), image_ids, self._sampler.get_capacity(captions, length)
        )
