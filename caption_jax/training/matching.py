"""The image-text matching task: its batches, objective, initial variables and validation."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from caption_jax.common import console
from caption_jax.common.errors import UserError
from caption_jax.config.builders import build_model, get_batch_layout, needs_boxes
from caption_jax.evaluation.retrieval import Embeddings, compute_retrieval_scores
from caption_jax.features.extraction import Extraction
from caption_jax.features.factory import create_text_source, get_source_identity
from caption_jax.features.feature_set import FeatureSet
from caption_jax.features.row_reader import RowReader
from caption_jax.inference.embedder import Embedder
from caption_jax.runtime.mesh import DATA_AXIS, DeviceMesh
from caption_jax.runtime.precision import resolve_precision
from caption_jax.text.vocabulary import WordTokenizer
from caption_jax.training.batch_sources import BatchSource, PairBatchSource
from caption_jax.training.initialization import InitializationSource, initialize_variables, sample_features
from caption_jax.training.objective_base import Objective
from caption_jax.training.ranking import Ranking

# The number of training vectors of each modality that the zero-shot hub penalty stores.
_HUB_EXAMPLE_COUNT = 4096


def build_ranking(config: ConfigDict) -> Objective:
    """Create the ranking objective, with negatives from all devices.

    Args:
        config: The config of a matching model.

    Returns:
        An objective that must be mapped over `DATA_AXIS`.
    """
    return Ranking(build_model(config).clone(axis_name=DATA_AXIS), resolve_precision(config.precision), **config.loss)


class MatchingTask:
    """The `Task` of a matching model. It extracts the text features and validates by retrieval.

    Args:
        config: The run's config.
        images: The training and validation records, with their features.
        mesh: The devices that train.
        initialization: The resumed run or parent model.

    Raises:
        UserError: If a batch would have no negatives, required boxes are missing, or the text encoder differs from that
            of the resumed run or parent.
    """

    selection_metric = "rsum"
    warm_epochs = 0

    def __init__(
        self, config: ConfigDict, images: Extraction, mesh: DeviceMesh, initialization: InitializationSource
    ) -> None:
        self._seed = config.seed
        self.frozen = config.frozen
        self.module = build_model(config)
        self._training, self.validation = images.select_split("train"), images.select_split("val")
        _check_matching_inputs(config, images, self._training)
        source = create_text_source(config)
        self._text_encoder = get_source_identity(source)
        if (
            previous_run := initialization.resumed or initialization.parent
        ) and previous_run.text_encoder != self._text_encoder:
            raise UserError(
                f"The text encoder ({config.text_encoder}) differs from that of the earlier run. "
                "Use that run's text_* settings and weights."
            )
        self._texts, self._validation_texts = (
            source.extract_features(
                [caption for record in split.records for caption in record.captions], hosts=mesh.hosts
            )
            for split in (self._training, self.validation)
        )
        console.log_info(f"{len(self._training.records)} training images, {len(self._texts)} captions.")
        caption_counts = [len(record.captions) for record in self._training.records]
        # The two tables share the memory budget.
        memory_fraction = config.feature_memory_fraction / 2
        image_reader = RowReader(self._training.features, mesh, memory_fraction)
        text_reader = RowReader(self._texts, mesh, memory_fraction)
        self.batch_source: BatchSource[Any] = PairBatchSource(
            image_reader, text_reader, caption_counts, **get_batch_layout(config, mesh)
        )
        self.warm_batch_source: BatchSource[Any] = self.batch_source
        self.steps_per_epoch = self.batch_source.steps_per_epoch
        self.objective = self.warm_objective = build_ranking(config).replace(rematerialize=config.rematerialize)
        self.validates_initial_weights = initialization.parent is not None or self.module.zero_shot
        self._embedder = Embedder(self.module, resolve_precision(config.precision), DeviceMesh())

    def get_description_fields(self) -> dict[str, Any]:
        """Return the text encoder's identity and an empty vocabulary, as fields of `ModelDescription`."""
        return {"vocabulary": WordTokenizer(), "text_encoder": self._text_encoder}

    def initialize_variables(self, tail: Mapping[str, Any], initialization: InitializationSource) -> dict[str, Any]:
        """Implement `Task.initialize_variables`."""
        inputs = [sample_features(features, self._seed) for features in (self._training.features, self._texts)]
        variables = initialization.inherit_variables(initialize_variables(self.module, inputs, {}, self._seed))
        if self.module.zero_shot and self.module.hub_penalty:
            generator = np.random.default_rng(self._seed)
            feature_sets = {"images": self._training.features, "texts": self._texts}
            variables["examples"] = {
                modality: features.gather_vectors("pooled", generator.permutation(len(features))[:_HUB_EXAMPLE_COUNT])
                for modality, features in feature_sets.items()
            }
        return variables

    def validate_model(self, variables: Any, features: FeatureSet | None = None) -> Callable[[], dict[str, Any]]:
        """Implement `Task.validate_model` with retrieval recall. `features` replaces the stored validation features."""
        features = features or self.validation.features
        device_variables = self._embedder.place_variables(variables)
        views = self._embedder.embed_images(device_variables, features)
        embeddings = Embeddings(views, self._embedder.embed_texts(device_variables, self._validation_texts))
        caption_counts = [len(record.captions) for record in self.validation.records]
        scores = compute_retrieval_scores([embeddings], caption_counts)
        return lambda: {"scores": scores}

    def compute_final_scores(self, best: Mapping[str, Any]) -> dict[str, Any]:
        """Implement `Task.compute_final_scores`."""
        return best["scores"]


def _check_matching_inputs(config: ConfigDict, images: Extraction, training: Extraction) -> None:
    image_count = len(set(training.features.keys))
    if config.batch_size < 2 or image_count < 2:
        raise UserError(
            f"Matching needs negatives, so batch_size ({config.batch_size}) and the number of distinct training "
            f"images ({image_count}) must both be at least 2."
        )
    if needs_boxes(config) and not images.features.has_array("boxes"):
        raise UserError("These region features have no boxes. Add their files, or pass --set model.position=false")
