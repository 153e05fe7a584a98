"""The directory of a run or an export: the model's description and its weights."""

import hashlib
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from flax import traverse_util
from ml_collections import ConfigDict
from safetensors import SafetensorError
from safetensors.numpy import load, save

from caption_jax.common.errors import UserError, format_names
from caption_jax.common.files import PRETRAINED_DIRECTORY, PathLike, encode_json, write_bytes
from caption_jax.common.hub import HubError, download_snapshot
from caption_jax.common.outputs import write_output_directory
from caption_jax.common.paths import read_stored_json, resolve_path
from caption_jax.config.items import serialize_config
from caption_jax.config.loader import restore_config
from caption_jax.features.factory import create_locator
from caption_jax.features.training_data import TrainingData
from caption_jax.text.subwords import SubwordTokenizer
from caption_jax.text.vocabulary import WordTokenizer

FORMAT_VERSION = 1
PRETRAINED_MODELS = {
    f"pretrained:{name}": PRETRAINED_DIRECTORY / name for name in ("smolvlm", "smolvlm-base", "aoanet")
}
DEFAULT_MODEL = "pretrained:smolvlm"

_DESCRIPTION_FILE = "model.json"
_WEIGHTS_FILE = "weights.safetensors"


@dataclass
class ModelDescription:
    """The contents of `model.json`.

    Attributes:
        config: The training config.
        vocabulary: The tokenizer of the captions, or `None` if it is that of the encoder's checkpoint.
        encoder: The encoder's name, a digest of its pretrained weights, and its preprocessing.
        feature_width: The width of a region's feature vector.
        data: The paths of the captions and images, which an export omits; a digest of their contents; the columns and
            the version of the rules that they were read with; and the fingerprints of the training images.
        init: The path of the model that initialized the run, if any.
        objects: The names that LSTM-P can copy.
        text_encoder: The same metadata as `encoder`, for CAMERA's text encoder.
        weights_sha256: The checksum of an export's weights file. Runs, and exports of version 0.1.0, have none.
    """

    config: ConfigDict
    vocabulary: WordTokenizer | SubwordTokenizer | None
    encoder: dict[str, Any]
    feature_width: int
    data: dict[str, Any]
    init: str | None
    objects: list[str] = field(default_factory=list)
    text_encoder: dict[str, Any] = field(default_factory=dict)
    weights_sha256: str | None = None


class ModelDirectory:
    """A directory with a `model.json` and weights, as `train` and `export` write it.

    Args:
        path: A local directory or a `gs://` URL. It need not exist.

    Attributes:
        path: The absolute path or the URL.
        best: The directory of a run's checkpoint with the best validation score.
        skipped_images: The path of a run's JSON file that lists the unreadable images.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = resolve_path(path)
        self.best = self.path / "checkpoints" / "best"
        self.skipped_images = self.path / "skipped_images.json"

    @property
    def has_description(self) -> bool:
        """Whether the directory contains `model.json`."""
        return (self.path / _DESCRIPTION_FILE).exists()

    @property
    def is_export(self) -> bool:
        """Whether the directory contains `weights.safetensors`."""
        return (self.path / _WEIGHTS_FILE).exists()

    def read_description(self) -> ModelDescription:
        """Read `model.json`.

        Returns:
            The description, with a validated config.

        Raises:
            UserError: The file is missing or malformed, or has a later format version.
        """
        if not self.has_description:
            raise UserError(
                f"{self.path} is not a model: it has no model.json. Pass a directory that `train` or `export` wrote."
            )
        stored = read_stored_json(self.path / _DESCRIPTION_FILE)
        try:
            if (version := stored.pop("format_version")) > FORMAT_VERSION:
                raise UserError(
                    f"{self.path} has format_version {version}, but at most {FORMAT_VERSION} is supported. "
                    "Upgrade caption-jax to open it."
                )
            parsed = {"config": restore_config(stored["config"]), "vocabulary": _parse_vocabulary(stored["vocabulary"])}
            return ModelDescription(**stored | parsed)
        except (KeyError, TypeError, AttributeError):
            raise UserError(
                f"{self.path / _DESCRIPTION_FILE} was not written by caption-jax. Pass a run or an export."
            ) from None

    def open_training_data(self, description: ModelDescription) -> TrainingData:
        """Return the data that the model was trained on.

        Args:
            description: The result of `read_description`.
        """
        skipped_images = read_stored_json(self.skipped_images) if self.skipped_images.exists() else {}
        return TrainingData(description.data, create_locator(description.config), skipped_images)

    def write_description(self, description: ModelDescription) -> None:
        """Write `model.json` atomically.

        Args:
            description: The description of the model.
        """
        write_bytes(self.path / _DESCRIPTION_FILE, _encode_description(description))

    def write_export(self, description: ModelDescription, variables: dict[str, Any], half: bool) -> int:
        """Write an export, with a checksum of the weights.

        Args:
            description: The description of the source model, without local paths in its `data`.
            variables: The model's Flax variable collections.
            half: Whether to store weight matrices as float16. A matrix that would overflow keeps its dtype.

        Returns:
            The size of the weights file in bytes.

        Raises:
            UserError: A write fails.
        """
        arrays = traverse_util.flatten_dict(variables, sep="/")
        for path, array in arrays.items():
            use_float16 = half and _is_weight_matrix(path, array) and np.abs(array).max() <= np.finfo(np.float16).max
            arrays[path] = np.asarray(array, np.float16 if use_float16 else None, order="C")
        checksum = hashlib.sha256(weights := save(arrays)).hexdigest()
        exported = replace(description, init=None, weights_sha256=checksum)
        write_output_directory(self.path, {_WEIGHTS_FILE: weights, _DESCRIPTION_FILE: _encode_description(exported)})
        return len(weights)

    def load_best_variables(self) -> dict[str, Any]:
        """Read the weights of an export, or those of a run's best checkpoint.

        Returns:
            The Flax variable collections, as NumPy arrays. An export's float16 matrices are converted to float32.

        Raises:
            UserError: The weights are corrupt, or the run has no validated checkpoint.
        """
        arrays = self._read_exported_arrays() if self.is_export else self._read_checkpoint_arrays()
        return traverse_util.unflatten_dict(arrays, sep="/")

    def _read_checkpoint_arrays(self) -> dict[str, np.ndarray]:
        # Importing Orbax takes about a second, and loading an export does not require it.
        from caption_jax.storage.checkpoints import Checkpoints

        if (checkpoints := Checkpoints(self.best)).step is None:
            raise UserError(f"{self.path} has no validated checkpoint yet. Train it for at least one epoch.")
        return checkpoints.restore_arrays()

    def _read_exported_arrays(self) -> dict[str, np.ndarray]:
        content = (self.path / _WEIGHTS_FILE).read_bytes()
        expected_checksum = self.read_description().weights_sha256
        try:
            arrays = load(content)
        except SafetensorError:
            raise UserError(
                f"{self.path / _WEIGHTS_FILE} is truncated or corrupt. Copy or download it again."
            ) from None
        if expected_checksum not in (None, checksum := hashlib.sha256(content).hexdigest()):
            raise UserError(
                f"{self.path / _WEIGHTS_FILE} is corrupt: its SHA-256 checksum is {checksum}, but weights_sha256 in "
                f"{_DESCRIPTION_FILE} is {expected_checksum}. Copy, download or export the model again."
            )
        return {
            path: array.astype(np.float32) if _is_weight_matrix(path, array) else array
            for path, array in arrays.items()
        }


def _parse_vocabulary(stored: Any) -> WordTokenizer | SubwordTokenizer | None:
    if stored is None:
        return None
    return SubwordTokenizer(stored) if isinstance(stored, dict) else WordTokenizer(stored)


def _encode_description(description: ModelDescription) -> bytes:
    vocabulary = description.vocabulary and description.vocabulary.serialize_vocabulary()
    serialized = {"config": serialize_config(description.config), "vocabulary": vocabulary}
    stored = {"format_version": FORMAT_VERSION, **vars(description), **serialized}
    if description.weights_sha256 is None:
        del stored["weights_sha256"]
    return encode_json(stored)


def _is_weight_matrix(path: str, array: np.ndarray) -> bool:
    return path.startswith("params/") and array.ndim > 1


def find_model(model: PathLike | None) -> ModelDirectory:
    """Locate a model, and download it if it is on the Hugging Face Hub.

    Args:
        model: A directory, a `gs://` URL, a repository id, a key of `PRETRAINED_MODELS`, or `None` for the default
            captioner. The string `OWNER/NAME` is a repository id unless `OWNER` exists in the working directory.

    Returns:
        The model's directory. If a download fails, it is the newest complete snapshot in the cache. A local
        path or a URL is not checked for existence.

    Raises:
        UserError: A download fails and the cache has no complete snapshot, or the URL is not supported.
    """
    if model is None:
        return ModelDirectory(PRETRAINED_MODELS[DEFAULT_MODEL])
    if isinstance(model, str) and model.startswith("pretrained:"):
        if model not in PRETRAINED_MODELS:
            raise UserError(f"There is no model {model}. Choose from {format_names(PRETRAINED_MODELS)}.")
        return ModelDirectory(PRETRAINED_MODELS[model])
    # If `runs` exists locally, `runs/sofft` is a mistyped path, and must not download a third party's repository.
    if isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model) and not Path(model).parent.exists():
        return ModelDirectory(_download_export(model))
    return ModelDirectory(model)


def _download_export(repository: str) -> Path:
    try:
        return download_snapshot(repository, (_DESCRIPTION_FILE, _WEIGHTS_FILE))
    except HubError as error:
        if error.is_not_found:
            raise UserError(
                f"{repository} is neither a local directory nor an exported model on Hugging Face ({error}). "
                "Check the name."
            ) from None
        raise UserError(
            f"{repository} is not a local directory, and cannot be downloaded from Hugging Face ({error}). "
            "Check the network connection, or try again later."
        ) from None
