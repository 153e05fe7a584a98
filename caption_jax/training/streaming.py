"""The captioning task on streamed shards, which writes no feature store."""

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict
from safetensors import numpy as safetensors

from caption_jax.common import console
from caption_jax.common.errors import UserError, format_names
from caption_jax.data.embedded import EmbeddedImage
from caption_jax.data.images import BadImageError
from caption_jax.data.shards.dataset import merge_records
from caption_jax.data.shards.stream import StreamSettings
from caption_jax.features.extraction import FeatureSource, ImageFeatureSource
from caption_jax.features.factory import apply_tuned_layers
from caption_jax.features.feature_set import Arrays, FeatureSet, MemoryStore, stack_features
from caption_jax.runtime.mesh import DeviceMesh
from caption_jax.text.subwords import SubwordTokenizer
from caption_jax.text.vocabulary import split_words
from caption_jax.training.captioning import CaptioningTask, Captions
from caption_jax.training.initialization import SAMPLE_IMAGE_COUNT, InitializationSource
from caption_jax.training.pixel_objective import get_loading_size
from caption_jax.training.stream_preparation import StreamedData
from caption_jax.training.stream_source import StreamBatchSource, StreamLayout


class StreamingTask(CaptioningTask):
    """A `CaptioningTask` whose batches contain pixels. `PixelTask` adds the encoder to its objectives.

    Args:
        config: The run's config.
        data: The surveyed shards.
        mesh: The devices that train.
        initialization: The resumed run or parent model.
        source: The pretrained encoder.
    """

    def __init__(
        self,
        config: ConfigDict,
        data: StreamedData,
        mesh: DeviceMesh,
        initialization: InitializationSource,
        source: ImageFeatureSource,
    ) -> None:
        self._data, self._source, self._initialization = data, source, initialization
        self._feature_shapes = source.encoder.get_feature_shapes()
        self.feature_width = self._feature_shapes["regions"].shape[-1]
        self._validation_features: tuple[list[int], FeatureSet] | None = None
        records = data.survey.records
        super().__init__(config, records["train"], merge_records(records["val"]), mesh, initialization)

    @cached_property
    def _own_shards(self) -> set[Any]:
        return set(self._data.survey.list_owned_shards(self._mesh.hosts.index))

    def _create_batch_source(self, captions: Captions) -> StreamBatchSource:
        config, data = self._config, self._data
        max_length, caption_count = config.vocabulary.max_words, max(map(len, captions))
        if "train" not in data.survey.truncated_splits:
            max_length = max(map(len, itertools.chain.from_iterable(captions)))
        # The self-critical reward needs all references of an image.
        caption_count = caption_count if config.stage == "scst" else min(caption_count, config.captions_per_image)
        image_size = get_loading_size(config, self._source.encoder)
        lengths = np.zeros((len(captions), caption_count), int)
        for row, image_captions in zip(lengths, captions, strict=True):
            row[: len(image_captions)] = [len(tokens) + 1 for tokens in image_captions[:caption_count]]
        region_count = self._feature_shapes["regions"].shape[1]
        layout = StreamLayout(image_size, region_count, caption_count, max_length + 1, lengths)
        order = self._mesh.hosts.index, data.batch_size, config.stream.shuffle_buffer, config.seed
        settings = StreamSettings(data.survey, *order, data.is_excluded)
        special_tokens = self.vocabulary.special_tokens
        return StreamBatchSource(
            config, settings, layout, self._encode_text, special_tokens, self._mesh, data.steps_per_epoch
        )

    def _encode_text(self, text: str) -> Sequence[int]:
        if isinstance(self.vocabulary, SubwordTokenizer):
            return self.vocabulary.encode_text(text)[: self._config.vocabulary.max_words]
        return self._encode_caption(split_words(text))

    def _compute_features(self, source: FeatureSource, images: dict[int, EmbeddedImage]) -> dict[int, Any]:
        """Return the arrays that the model reads, or the error, of each image."""
        results = {}
        with console.show_progress("Encoding images", len(images)) as advance:
            for index, result in zip(images, source.compute_features(list(images.values())), strict=True):
                if not isinstance(result, BadImageError):
                    result = {name: result[name] for name in self.module.feature_names if name in result}
                results[index] = result
                advance()
        return results

    def _sample_features(self) -> Arrays:
        """Encode images on one host and send the result, so that all hosts initialize identical variables."""
        if self._initialization.has_latest_checkpoint:
            arrays = jax.tree.map(lambda array: np.zeros(array.shape, np.float16), self._feature_shapes)
            return arrays | {"mask": np.ones(arrays["regions"].shape[:2], bool)}
        hosts, content = self._mesh.hosts, b""
        images = [record.embedded_image for record in self._training_records]
        own_images = [image for image in images if image and image.shard in self._own_shards]
        source_index = int(np.argmax(hosts.gather_values(len(own_images))))
        if hosts.index == source_index:
            indices = np.random.default_rng(self._config.seed).permutation(len(own_images))[:SAMPLE_IMAGE_COUNT]
            source = apply_tuned_layers(self._source, self._initialization.variables)
            results = self._compute_features(source, {index: own_images[index] for index in sorted(indices.tolist())})
            if items := [result for result in results.values() if not isinstance(result, BadImageError)]:
                content = safetensors.save(stack_features(items, len(items[0]["regions"])))
        if not (content := hosts.broadcast_bytes(content, source_index)):
            raise UserError("No training image can be decoded. Run `caption-jax inspect` for the cause.")
        return safetensors.load(content)

    def _load_validation_features(self, variables: Any) -> tuple[list[int], FeatureSet]:
        """Return the indices and the features of this host's readable validation images."""
        if self._validation_features and self._config.stage != "finetune":
            return self._validation_features
        images = enumerate(record.embedded_image for record in self._validation_records)
        own_images = {index: image for index, image in images if image and image.shard in self._own_shards}
        results = self._compute_features(apply_tuned_layers(self._source, variables), own_images)
        errors = {index: result for index, result in results.items() if isinstance(result, BadImageError)}
        if errors and not self._validation_features:
            reasons = (f"{own_images[index]} ({error})" for index, error in errors.items())
            console.log_warning(f"Skipping these validation images: {format_names(reasons, 50)}")
        store = MemoryStore({str(index): arrays for index, arrays in results.items() if index not in errors})
        features = FeatureSet(store, list(store.items), self.module.feature_names)
        self._validation_features = list(map(int, store.items)), features
        return self._validation_features

    def validate_model(self, variables: Any) -> Callable[[], dict[str, Any]]:
        """Implement `Task.validate_model`. The caption of an image that cannot be decoded is `None`."""
        indices, features = self._load_validation_features(variables)
        own_captions = self._decoder.decode_captions([variables | self._base_variables], [features], self.vocabulary)
        pairs: list[Any] = self._mesh.hosts.concatenate_shards(list(map(list, zip(indices, own_captions, strict=True))))
        if not pairs:
            raise UserError("No validation image can be decoded. Run `caption-jax inspect` for the cause.")
        captions_by_index = dict(pairs)
        captions = [captions_by_index.get(index) for index in range(len(self._validation_records))]
        return lambda: {"scores": self.score_captions(captions, meteor=False), "captions": captions}
