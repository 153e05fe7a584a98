"""Trains LSTM-P's object classifier to predict which objects an image's captions mention."""

from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import Array, Bool, Key
from ml_collections import ConfigDict

from caption_jax.common import console
from caption_jax.common.prefetch import prefetch_map
from caption_jax.features.feature_set import FeatureSet
from caption_jax.features.row_reader import RowReader
from caption_jax.models.object_learners import ObjectClassifier
from caption_jax.ops import cast_features, cast_kernels
from caption_jax.runtime.mesh import DeviceMesh
from caption_jax.runtime.precision import resolve_precision
from caption_jax.training.objective_base import Metrics, Objective, Total, create_static_field
from caption_jax.training.step import TrainState, train_step

_BATCH_SIZE = 32
_MIN_STEP_COUNT = 300
_LEARNING_RATE = 3e-3


class ObjectClassification(Objective):
    """Multi-label binary cross-entropy, summed over objects and averaged over images.

    For the logits z and the labels y of an image:

        loss = -sum_o (y_o * log sigmoid(z_o) + (1 - y_o) * log sigmoid(-z_o))

    Attributes:
        precision: The compute dtype.
    """

    precision: Any = create_static_field()

    def __call__(self, variables: Any, batch: Any, key: Key[Array, ""], state: Any) -> tuple[Total, Metrics]:
        """Implement `Objective.__call__` for a batch of features and labels `[image, object]`."""
        features, labels = batch
        logits: Any = ObjectClassifier(labels.shape[1]).apply(
            cast_kernels(variables, self.precision), cast_features(features, self.precision)
        )
        loss = Total(optax.sigmoid_binary_cross_entropy(logits, labels).sum(), len(labels))
        return loss, {"loss": loss}


def train_classifier(
    variables: Any,
    features: FeatureSet,
    labels: Bool[np.ndarray, "image object"],
    config: ConfigDict,
    mesh: DeviceMesh,
) -> dict[str, Any]:
    """Train an `ObjectClassifier` with AdamW and a one-cycle schedule. It sees labels only, and no sentences.

    Args:
        variables: The classifier's initial variables.
        features: The features of the training images.
        labels: Whether each image's captions mention each object, `[image, object]`.
        config: The run's config, for `seed`, `precision` and `objects.classifier_epochs`.
        mesh: The devices that train.

    Returns:
        The trained variables, in host memory.
    """
    batch_size = mesh.round_batch_size(_BATCH_SIZE)
    step_count = max(_MIN_STEP_COUNT, config.objects.classifier_epochs * len(labels) // batch_size)
    batch_indices = np.random.default_rng(config.seed).permutation(step_count * batch_size).reshape(
        step_count, batch_size
    ) % len(labels)
    optimizer = optax.adamw(optax.linear_onecycle_schedule(step_count, _LEARNING_RATE))
    objective = ObjectClassification(resolve_precision(config.precision))
    run_step = mesh.map_step(train_step)
    state = mesh.replicate_tree(TrainState.create(variables, optimizer, objective))
    read_features = RowReader(features, mesh, memory_fraction=0, is_stored=True)
    batches = prefetch_map(
        lambda indices: mesh.shard_batch((read_features(indices), mesh.hosts.select_shard(labels[indices]))),
        list(batch_indices),
        thread_count=2,
        buffer_size=4,
    )
    with console.show_progress("Training the object classifier", step_count) as advance:
        for batch in batches:
            state, metrics = run_step(state, objective, batch)
            advance(1, f"loss {metrics['loss'].mean():.3f}")
    return jax.device_get(state.variables)
