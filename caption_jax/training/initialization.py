"""The source of a run's initial variables: its checkpoint, a parent model, or random initialization."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import linen as nn
from flax import traverse_util
from ml_collections import ConfigDict

from caption_jax.common.errors import UserError, format_names
from caption_jax.encoders.encoder import TUNED_ENCODER_KEY
from caption_jax.features.feature_set import Arrays, FeatureSet
from caption_jax.models.smolvlm import BASE_COLLECTION
from caption_jax.ops import cast_features
from caption_jax.runtime.compilation import compile_function
from caption_jax.storage.checkpoints import list_saved_steps
from caption_jax.storage.model_directory import ModelDescription, ModelDirectory
from caption_jax.storage.run_directory import RunDirectory

# The number of images from which a model estimates the statistics of its inputs.
SAMPLE_IMAGE_COUNT = 256


def sample_features(features: FeatureSet, seed: int) -> Arrays:
    """Read a random sample of features for data-dependent initialization. All hosts must call this function.

    Args:
        features: The training features.
        seed: Selects the sample.

    Returns:
        Arrays `[row, ...]` with at most 256 rows.
    """
    return features.gather_batch(np.random.default_rng(seed).permutation(len(features))[:SAMPLE_IMAGE_COUNT])


def initialize_variables(
    module: nn.Module, inputs: Sequence[Mapping[str, Any]], preset_variables: Mapping[str, Any], seed: int
) -> dict[str, Any]:
    """Initialize the variables of a module.

    Args:
        module: The model.
        inputs: One batch of features for each positional argument of the module.
        preset_variables: Variables to use unchanged, such as pretrained layers.
        seed: The seed of the parameter initializers.

    Returns:
        All variable collections, including `preset_variables`, except for a language model's frozen weights.
    """
    return compile_function(partial(run_initializers, module))(preset_variables, inputs, jax.random.key(seed))


def run_initializers(module: nn.Module, preset_variables: Any, inputs: Any, key: jax.Array) -> Any:
    """Compute the result of `initialize_variables`, without `jax.jit`, so that its shapes can be traced."""
    arrays = (cast_features(features, np.float32) for features in inputs)
    return module.apply(preset_variables, *arrays, rngs={"params": key}, mutable=nn.DenyList(BASE_COLLECTION))[1]


@dataclass
class InitializationSource:
    """The existing state that a run starts from.

    Attributes:
        resumed: The run's stored description, if the run has a checkpoint.
        has_latest_checkpoint: Whether a checkpoint will replace the initial variables, so that only their shapes
            matter.
        has_parent: Whether the run was started with `--init`.
        parent: The description of the `--init` model, until the run has a latest checkpoint.
        variables: The parent's variables, or after that checkpoint the run's best variables. Empty without a parent.
    """

    resumed: ModelDescription | None = None
    has_latest_checkpoint: bool = False
    has_parent: bool = False
    parent: ModelDescription | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_run(cls, run: RunDirectory, resumed: ModelDescription | None, init: str | None) -> "InitializationSource":
        """Read the state that a run starts from.

        Args:
            run: The run directory.
            resumed: Its stored description, if it has a checkpoint.
            init: The path of the parent model, if there is one.

        Returns:
            The initialization source.
        """
        has_latest_checkpoint = bool(list_saved_steps(run.latest))
        # After the first checkpoint, the parent is not read again, so it may have been deleted.
        parent = ModelDirectory(init) if init and not has_latest_checkpoint else None
        # The parent's tuned layers are then read from this run's best checkpoint, which exists from step 0.
        weights_directory = parent or (run if init else None)
        parent_description = parent.read_description() if parent else None
        variables = weights_directory.load_best_variables() if weights_directory else {}
        return cls(resumed, has_latest_checkpoint, init is not None, parent_description, variables)

    def count_warm_epochs(self, config: ConfigDict) -> int:
        """Count the epochs that train on the task's warm-up objective.

        Args:
            config: The run's config.

        Returns:
            0 for a run with a parent, and otherwise `warm_epochs`, limited to leave one of `epochs`.
        """
        if self.has_parent:
            return 0
        return config.warm_epochs if config.train_steps else min(config.warm_epochs, config.epochs - 1)

    def check_parent(self, config: ConfigDict, encoder: Mapping[str, Any]) -> None:
        """Check that the parent is compatible. Call this before feature extraction, which is slow.

        Args:
            config: The run's config.
            encoder: The identity of the run's feature source.

        Raises:
            UserError: If the parent has a different encoder or kind of tokenizer.
        """
        if self.parent is None:
            return
        parent_config = self.parent.config
        tokenizers = [settings.get("vocabulary", {}).get("tokenizer") for settings in (parent_config, config)]
        if tokenizers.count("auto") == 1:
            raise UserError(f"--init has another kind of tokenizer. Use --set vocabulary.tokenizer={tokenizers[0]}.")
        if self.parent.encoder != encoder:
            keys = ("encoder", "encoder_weights", "image_size")
            flags = " ".join(f"--set {key}={parent_config[key]}" for key in keys if parent_config[key] != config[key])
            raise UserError(
                "--init was trained on the features of a different encoder. "
                f"Use the same encoder: {flags or 'its weights file'}"
            )

    def inherit_variables(self, initial_variables: Mapping[str, Any], vocab_size: int = 0) -> dict[str, Any]:
        """Overwrite initial variables with the parent's.

        Args:
            initial_variables: Randomly initialized variables.
            vocab_size: The run's vocabulary size. Entries for words that the parent lacks keep their initial values.

        Returns:
            The merged variables, including any encoder layers that the parent tuned.

        Raises:
            UserError: If a variable of the parent is missing from the model, or has an incompatible shape.
        """
        if tuned_layers := self.variables.get("params", {}).get(TUNED_ENCODER_KEY):
            initial_variables = {
                **initial_variables,
                "params": initial_variables["params"] | {TUNED_ENCODER_KEY: tuned_layers},
            }
        if self.parent is None:
            return dict(initial_variables)
        variables = traverse_util.flatten_dict(dict(initial_variables), sep="/")
        mismatched_paths = []
        vocab_sizes = self.parent.vocabulary and self.parent.vocabulary.vocab_size, vocab_size
        # These collections are not trained. Each run computes them from its own data.
        inherited = {
            name: collection for name, collection in self.variables.items() if name not in ("lexicon", "examples")
        }
        for path, parent_array in traverse_util.flatten_dict(inherited, sep="/").items():
            initial_array = variables.get(path)
            if (
                initial_array is None
                or initial_array.ndim != parent_array.ndim
                or any(
                    a != b and (a, b) != vocab_sizes
                    for a, b in zip(parent_array.shape, initial_array.shape, strict=True)
                )
            ):
                mismatched_paths.append(path)
                continue
            variables[path] = np.array(initial_array)
            variables[path][tuple(map(slice, parent_array.shape))] = parent_array
        if mismatched_paths:
            raise UserError(
                f"The weights of --init do not fit this config ({format_names(mismatched_paths, 4)}). "
                "Use the model settings of that run."
            )
        return traverse_util.unflatten_dict(variables, sep="/")
