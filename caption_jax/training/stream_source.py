"""Training batches that are streamed from shards, with pixels instead of stored features."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import grain
import numpy as np
from jaxtyping import Int
from ml_collections import ConfigDict

from caption_jax.common import console
from caption_jax.data.batches import Batch
from caption_jax.data.sampler import STEPS_PER_BUCKET, choose_bucket_lengths, estimate_token_capacity
from caption_jax.data.shards.decoding import ImageDecoderPool
from caption_jax.data.shards.skipping import SkipCounter
from caption_jax.data.shards.stream import ImageBatch, StreamSettings, build_image_stream
from caption_jax.runtime.mesh import DeviceMesh
from caption_jax.text.special_tokens import SpecialTokens
from caption_jax.training.pixel_objective import has_direction_word


class StreamLayout(NamedTuple):
    """The largest shape of a batch.

    Attributes:
        image_size: The height and width of the pixels.
        region_count: The number of regions that the encoder computes.
        caption_count: The number of captions per image. An image with more contributes a random subset.
        length: The number of tokens per caption, including EOS.
        sampled_lengths: The token counts of the captions of some images, `[image, caption]`, with 0 for padding.
    """

    image_size: int
    region_count: int
    caption_count: int
    length: int
    sampled_lengths: Int[np.ndarray, "image caption"]


class StreamBatchSource:
    """A `BatchSource` of one host's stream. It starts its threads and processes on first use.

    Args:
        config: The run's config.
        settings: The order of this host's samples.
        layout: The shape of a batch.
        encode_text: Converts a caption to fewer than `layout.length` token ids, without EOS.
        special_tokens: The ids that end and pad a caption.
        mesh: The devices that train.
        steps_per_epoch: The nominal length of an epoch.
    """

    def __init__(
        self,
        config: ConfigDict,
        settings: StreamSettings,
        layout: StreamLayout,
        encode_text: Callable[[str], Sequence[int]],
        special_tokens: SpecialTokens,
        mesh: DeviceMesh,
        steps_per_epoch: int,
    ) -> None:
        self._config, self._settings, self._layout, self._mesh = config, settings, layout, mesh
        self._encode_text, self._special_tokens = encode_text, special_tokens
        self.steps_per_epoch = steps_per_epoch
        multiple = mesh.device_count // mesh.hosts.count * config.microbatches
        self._row_count = -(-settings.batch_size // multiple) * multiple
        self._shard_count = multiple
        self._capacity = estimate_token_capacity(layout.sampled_lengths.sum(1), self._row_count // multiple)
        batch_maxima = (
            np.random.default_rng(0).choice(layout.sampled_lengths.max(1), (1000, settings.batch_size)).max(1)
        )
        bucket_count = (
            min(config.length_buckets, 1 + steps_per_epoch // STEPS_PER_BUCKET) if config.stage != "scst" else 1
        )
        self._bucket_lengths = choose_bucket_lengths(np.append(batch_maxima, layout.length), bucket_count)
        self._counter = SkipCounter(config.stream.max_bad_fraction)
        self._resources = ExitStack()
        self._iterator: Any = None
        self._initial_state: Any = None
        self._first_pass = self._reported_skip_count = 0
        self._states_by_step: dict[int, Any] = {}

    def build_batch(self, images: ImageBatch) -> Batch:
        """Tokenize the captions of a batch. A padding row or a bad image has only captions of length 0."""
        _, region_count, caption_count, length, _ = self._layout
        tokens = np.full((self._row_count, caption_count, length), self._special_tokens.pad_id, np.int32)
        lengths, has_direction = np.zeros(tokens.shape[:2], np.int32), np.zeros(self._row_count, bool)
        generator = np.random.default_rng(images.seed)
        for row, record in enumerate(images.records):
            texts = record.captions if record else []
            has_direction[row] = has_direction_word(texts)
            if len(texts) > caption_count:
                texts = [texts[index] for index in generator.permutation(len(texts))[:caption_count]]
            for column, text in enumerate(texts):
                token_ids = (*self._encode_text(text), self._special_tokens.eos_id)
                tokens[row, column, : len(token_ids)], lengths[row, column] = token_ids, len(token_ids)
        mask = np.ones((self._row_count, region_count), bool)
        features = {"pixels": images.pixels, "has_direction_word": has_direction, "mask": mask}
        # All hosts must use the same shapes, and they do not know each other's captions.
        if self._mesh.hosts.count > 1:
            return Batch(features, tokens, lengths)
        tokens = tokens[..., : next(bucket for bucket in self._bucket_lengths if bucket >= lengths.max())]
        token_count = lengths.reshape(self._shard_count, -1).sum(1).max()
        can_pack = token_count <= self._capacity < tokens.size // self._shard_count
        return Batch(features, tokens, lengths, self._capacity if can_pack else None)

    def _start_iterator(self, mesh: DeviceMesh) -> Any:
        pool = ImageDecoderPool(self._layout.image_size, self._config.stream.workers)
        self._resources.callback(pool.close)
        batches = build_image_stream(self._settings, pool, self._row_count, self._first_pass).map(
            lambda images: (mesh.shard_batch(self.build_batch(images)), images._replace(pixels=None))
        )
        iterator = iter(grain.experimental.ThreadPrefetchIterDataset(batches, prefetch_buffer_size=2))
        self._resources.enter_context(closing(iterator))
        if self._initial_state:
            iterator.set_state(self._initial_state)
        return iterator

    def iterate_batches(self, steps: range, mesh: DeviceMesh) -> Iterator[Batch]:
        """Implement `BatchSource.iterate_batches`. Each call must continue where the previous one ended."""
        self._iterator = self._iterator or self._start_iterator(mesh)
        for step in steps:
            batch, images = next(self._iterator)
            self._counter.add_samples(sum(map(bool, images.records)), images.failures)
            counts = [self._counter.sample_count, self._counter.skipped_count]
            self._states_by_step[step + 1] = {"iterator": self._iterator.get_state(), "counts": counts}
            # The loop reads only a few batches ahead of the step that it can save.
            self._states_by_step.pop(step - 64, None)
            yield batch

    def get_state(self, step: int) -> dict[str, Any]:
        """Implement `BatchSource.get_state`."""
        states = self._mesh.hosts.gather_values(self._states_by_step[step])
        sample_count, skipped_count = np.sum([state["counts"] for state in states], 0).tolist()
        if skipped_count > self._reported_skip_count:
            console.log_warning(f"{skipped_count} of the {sample_count} training samples so far were skipped.")
        self._reported_skip_count = skipped_count
        return {"hosts": states, "samples": sample_count, "skipped_samples": skipped_count}

    def restore_state(self, state: Any, step: int) -> None:
        """Implement `BatchSource.restore_state`."""
        hosts = self._mesh.hosts
        if len(state["hosts"]) == hosts.count:
            self._initial_state, counts = (state["hosts"][hosts.index][key] for key in ("iterator", "counts"))
        else:
            console.log_warning(
                f"The checkpoint is from {len(state['hosts'])} hosts, not {hosts.count}, so a new pass over the data "
                "starts at this step."
            )
            self._first_pass = step
            totals = state["samples"], state["skipped_samples"]
            counts = [len(hosts.select_shard(range(total))) for total in totals]
        self._counter.sample_count, self._counter.skipped_count = counts
        self._reported_skip_count = state["skipped_samples"]

    def close(self) -> None:
        """Implement `BatchSource.close`."""
        self._resources.close()
