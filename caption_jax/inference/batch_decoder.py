"""Decodes batches of features on all devices, for validation, `evaluate` and `caption`."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from caption_jax.common import console
from caption_jax.common.errors import UserError
from caption_jax.common.prefetch import READER_THREAD_COUNT, prefetch_map
from caption_jax.decoding import Hypotheses
from caption_jax.decoding.options import DecodeOptions, decode
from caption_jax.features.feature_set import Arrays, FeatureSet
from caption_jax.models import BoundCaptioner, Captioner
from caption_jax.ops import cast_features, cast_kernels
from caption_jax.runtime.batch_runner import ShardedBatchRunner
from caption_jax.runtime.mesh import DATA_AXIS, DeviceMesh
from caption_jax.runtime.precision import is_cpu_backend
from caption_jax.text.tokenizer import Tokenizer


class BatchDecoder:
    """Decodes captions with one model or an ensemble.

    Args:
        modules: The captioners. Several form an ensemble.
        precisions: The compute dtype of each module.
        options: The decoding method and its settings.
        mesh: The devices over which images are sharded.
        with_extras: Whether the hypotheses include per-token extras, such as attention weights.
        tokenizer: As for `decode`.

    Attributes:
        runner: The batch runner, which has the compiled function and its batch sizes.
    """

    def __init__(
        self,
        modules: Sequence[Captioner],
        precisions: Sequence[Any],
        options: DecodeOptions,
        mesh: DeviceMesh,
        with_extras: bool = False,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        self._modules = modules
        self._precisions = precisions
        self._options = options
        self._mesh = mesh
        self._with_extras = with_extras
        self._tokenizer = tokenizer
        row_count = options.count_rows(options.encode_constraints(tokenizer))
        max_rows, max_images = (320, 128) if is_cpu_backend() else (1280, 1024)
        divisor = 4 if any(module.has_large_state for module in modules) else 1
        images_per_device = max(1, min(max_rows // row_count, max_images) // divisor)
        batch_sizes = [mesh.device_count * min(size, images_per_device) for size in (1, 8, images_per_device)]
        # A language model's batches have too few rows for the kernels that suit large matrices.
        has_large_matrices = not any(module.has_language_model for module in modules)
        self.runner = ShardedBatchRunner(self._decode_on_device, mesh, batch_sizes, has_large_matrices)

    def place_variables(self, variables: Sequence[Any]) -> Any:
        """Cast each model's kernels to its precision, and replicate its variables on the devices.

        Args:
            variables: The variables of each model.

        Returns:
            The `device_variables` argument of `__call__`.
        """
        return self._mesh.replicate_tree(
            [cast_kernels(*pair) for pair in zip(variables, self._precisions, strict=True)]
        )

    def _decode_on_device(self, variables: Any, features: Sequence[Any], batch_index: Any) -> Hypotheses:
        batch_key = jax.random.fold_in(jax.random.key(self._options.seed), batch_index)
        key = jax.random.fold_in(batch_key, lax.axis_index(DATA_AXIS))
        models = [BoundCaptioner(*pair) for pair in zip(self._modules, variables, strict=True)]
        features = [cast_features(*pair) for pair in zip(features, self._precisions, strict=True)]
        hypotheses = decode(models, features, self._options, key, self._tokenizer)
        return hypotheses if self._with_extras else hypotheses.replace(extras={})

    def __call__(self, device_variables: Any, features: Sequence[Arrays], batch_index: int = 0) -> Hypotheses:
        """Decode one batch.

        Args:
            device_variables: The result of `place_variables`.
            features: One batch for each model, with arrays shaped `[image, ...]`.
            batch_index: Folded into the random key, so that batches draw different samples.

        Returns:
            The hypotheses, with `tokens` shaped `[image, caption, step]`.
        """
        return self.runner.run_batch(device_variables, list(features), batch_index)

    def stream_hypotheses(self, variables: Sequence[Any], features: Sequence[FeatureSet]) -> Iterator[Hypotheses]:
        """Decode stored features in order.

        Args:
            variables: The variables of each model.
            features: Each model's features of the same images.

        Yields:
            The hypotheses of each image, with `tokens` shaped `[caption, step]`.
        """
        device_variables = self.place_variables(variables)
        image_count = len(features[0])
        batch_size = self.runner.get_batch_size(image_count)

        def read_batch(start: int) -> list[Arrays]:
            indices = np.minimum(np.arange(start, start + batch_size), image_count - 1)
            return self._mesh.shard_batch([feature_set.read_batch(indices) for feature_set in features])

        with console.show_progress("Decoding", image_count) as advance:
            batches = prefetch_map(read_batch, range(0, image_count, batch_size), READER_THREAD_COUNT, buffer_size=4)
            for batch_index, hypotheses in enumerate(self.runner.run_batches(device_variables, batches)):
                valid_count = min(batch_size, image_count - batch_index * batch_size)
                yield from split_hypotheses(hypotheses, valid_count)
                advance(valid_count)

    def decode_captions(
        self,
        variables: Sequence[Any],
        features: Sequence[FeatureSet],
        tokenizer: Tokenizer,
    ) -> list[str]:
        """Decode the best caption of every stored image. All hosts of `features` must call this method.

        Args:
            variables: The variables of each model.
            features: Each model's features of the same images.
            tokenizer: Converts token ids to text.

        Returns:
            The captions of all images in order, on every host.
        """
        if any((feature_set.owners != features[0].owners).any() for feature_set in features):
            raise UserError("On several hosts, the models of an ensemble must all read images, or all read features.")
        local_features = [feature_set.select_shard() for feature_set in features]
        captions = [
            tokenizer.decode_tokens(hypotheses.tokens[0].tolist())
            for hypotheses in self.stream_hypotheses(variables, local_features)
        ]
        return features[0].gather_results(captions)


def split_hypotheses(hypotheses: Hypotheses, image_count: int) -> list[Hypotheses]:
    """Split batched hypotheses by image, and drop the padding rows.

    Args:
        hypotheses: Arrays shaped `[image, ...]`.
        image_count: The number of leading rows that are not padding.

    Returns:
        The hypotheses of each image, without the image axis.
    """
    leaves, structure = jax.tree.flatten(hypotheses)
    return [jax.tree.unflatten(structure, [leaf[row] for leaf in leaves]) for row in range(image_count)]
