"""Locates pretrained weights, and converts them from PyTorch's layouts to Flax's."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from caption_jax.common.errors import UserError
from caption_jax.common.hub import HubError, download_file

WEIGHTS_FILE = "model.safetensors"
_BATCH_NORM_EPSILON = 1e-5

Parameters = dict[str, Any]


def find_weights(source: str, file_name: str = WEIGHTS_FILE, config_key: str = "encoder_weights") -> Path:
    """Locate a file of a pretrained model, downloading it if necessary.

    Args:
        source: The model's safetensors file, its directory, or its Hugging Face repository.
        file_name: The file to locate.
        config_key: The name of `source` in error messages.

    Returns:
        The local path of the file.

    Raises:
        UserError: The file is missing or cannot be downloaded.
    """
    path = Path(source).expanduser()
    if path.is_file() and file_name == WEIGHTS_FILE:
        return path
    if path.exists():
        directory = path if path.is_dir() else path.parent
        if not (directory / file_name).is_file():
            raise UserError(f"{directory} does not contain {file_name}. Set {config_key} to the model's directory.")
        return directory / file_name
    try:
        return download_file(source, file_name)
    except HubError as error:
        raise UserError(
            f"{config_key}={source} is not a local path and could not be downloaded ({error}). Check the name and "
            f"the network connection, or download {file_name} and pass --set {config_key}=DIRECTORY."
        ) from None


class Checkpoint:
    """A PyTorch state dictionary in a safetensors file.

    Indexing by name returns a tensor as float32. Indexing and all `read_*` methods raise `UserError` if a tensor
    is missing.

    Args:
        path: The safetensors file.
        rename: Maps each name in the file to the name by which callers look it up.

    Raises:
        UserError: The file is corrupt.
    """

    def __init__(self, path: Path, rename: Callable[[str], str] = lambda name: name) -> None:
        self.path = path
        try:
            self._file = safe_open(path, "numpy")
        except SafetensorError as error:
            raise UserError(f"{path} is not a valid safetensors file ({error}). Download it again.") from None
        self._stored_names = {rename(name): name for name in self._file.keys()}  # noqa: SIM118

    def __contains__(self, name: str) -> bool:
        return name in self._stored_names

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored_names)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.read_stored(name).astype(np.float32, copy=False)

    def read_stored(self, name: str) -> np.ndarray:
        """Read the tensor `name` in the dtype of the file."""
        if name not in self:
            raise UserError(
                f"{self.path} has no tensor {name}, so it belongs to a different network. "
                "Use weights that match the encoder."
            )
        return self._file.get_tensor(self._stored_names[name])

    def read_dense(self, name: str) -> Parameters:
        """Read a linear layer, or a convolution whose kernel covers its whole input.

        Args:
            name: The module's name in the state dictionary.

        Returns:
            `kernel`, `[input, output]`, and `bias`, `[output]`, which is zero if the layer has none.
        """
        weight = self[f"{name}.weight"]
        # A 1x1 or patch convolution equals a dense layer on inputs flattened in (row, column, channel) order.
        kernel = weight.transpose(2, 3, 1, 0).reshape(-1, len(weight)) if weight.ndim == 4 else weight.T
        has_bias = f"{name}.bias" in self
        return {"kernel": kernel, "bias": self[f"{name}.bias"] if has_bias else np.zeros(len(weight), np.float32)}

    def read_layer_norm(self, name: str) -> Parameters:
        """Read a layer normalization.

        Args:
            name: The module's name in the state dictionary.

        Returns:
            `scale` and `bias`, each `[width]`.
        """
        return {"scale": self[f"{name}.weight"], "bias": self[f"{name}.bias"]}

    def read_attention(self, name: str) -> Parameters:
        """Read a multi-head attention module.

        Args:
            name: The module's name in the state dictionary.

        Returns:
            The dense layers `q_proj`, `k_proj`, `v_proj` and `out_proj`.
        """
        return {layer: self.read_dense(f"{name}.{layer}") for layer in ("q_proj", "k_proj", "v_proj", "out_proj")}

    def read_feed_forward(self, name: str) -> Parameters:
        """Read a feed-forward block.

        Args:
            name: The module's name in the state dictionary.

        Returns:
            The dense layers `fc1` and `fc2`.
        """
        return {layer: self.read_dense(f"{name}.{layer}") for layer in ("fc1", "fc2")}

    def read_convolution(self, name: str, batch_norm: str | None = None) -> Parameters:
        """Read a convolution, folding its batch normalization into a scale and a bias.

        Args:
            name: The module's name in the state dictionary.
            batch_norm: The name of the batch normalization that follows it, if any.

        Returns:
            `kernel`, `[row, column, input, output]`, with `scale` and `bias`, each `[output]`.
        """
        kernel = self[f"{name}.weight"].transpose(2, 3, 1, 0)
        if batch_norm is None:
            return {
                "kernel": kernel,
                "scale": np.ones(kernel.shape[-1], np.float32),
                "bias": self[f"{name}.bias"],
            }
        scale = self[f"{batch_norm}.weight"] / np.sqrt(self[f"{batch_norm}.running_var"] + _BATCH_NORM_EPSILON)
        bias = self[f"{batch_norm}.bias"] - scale * self[f"{batch_norm}.running_mean"]
        return {"kernel": kernel, "scale": scale, "bias": bias}
