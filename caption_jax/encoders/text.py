"""Text encoders, which combine a tokenizer, a network and its weights."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from caption_jax.common import console
from caption_jax.common.errors import UserError, format_names
from caption_jax.common.files import read_json
from caption_jax.data.digests import hash_file_cached
from caption_jax.encoders.architectures import ENCODERS
from caption_jax.encoders.bert import BERT
from caption_jax.encoders.hashed_words import HashedWords, hash_word
from caption_jax.encoders.network import TextNetwork
from caption_jax.encoders.siglip import SigLIPText
from caption_jax.encoders.weights import WEIGHTS_FILE, Parameters, find_weights
from caption_jax.ops import cast_kernels
from caption_jax.runtime.batch_runner import ShardedBatchRunner
from caption_jax.runtime.mesh import DeviceMesh
from caption_jax.runtime.precision import is_cpu_backend, resolve_precision
from caption_jax.text.ptb import tokenize_caption
from caption_jax.text.subwords import compile_tokenizer, replace_surrogates

TEXT_ENCODERS = {"bert": "google-bert/bert-base-uncased", "siglip": ENCODERS["siglip"].repository, "words": None}

_LENGTH_STEP = 8
_MIN_LENGTH = 4
_MAX_LENGTH = 512
_TOKENIZER_BATCH_SIZE = 4096


class TextEncoder:
    """Encodes texts as named float16 arrays, on all local devices. Weights load on first use.

    Args:
        name: A key of `TEXT_ENCODERS`.
        weights: A Hugging Face repository or a local path. An empty string selects the encoder's default.
        length: The token count to which texts are truncated, including special tokens.
        padded: Whether every text gets `length` states, including those of the padding tokens.
        precision: `float32`, `bfloat16` or `auto`.
        config_key: The name of `weights` in error messages.

    Raises:
        UserError: `name`, `length` or `precision` is invalid.
    """

    def __init__(
        self,
        name: str,
        weights: str = "",
        length: int = 64,
        padded: bool = False,
        precision: str = "auto",
        config_key: str = "text_weights",
    ) -> None:
        if name not in TEXT_ENCODERS:
            raise UserError(f"text_encoder={name} is unknown. Choose from {format_names(TEXT_ENCODERS)}.")
        if not _MIN_LENGTH <= length <= _MAX_LENGTH:
            raise UserError(f"text_length must be from {_MIN_LENGTH} to {_MAX_LENGTH}, not {length}.")
        self.name, self.length, self.padded = name, length, padded
        self.weights = TEXT_ENCODERS[name] and (weights or TEXT_ENCODERS[name])
        self.precision = resolve_precision(precision)
        self._config_key = config_key
        self._tokenizers: dict[int | None, Any] = {}
        self._runners: dict[int, ShardedBatchRunner[Any, Any]] = {}
        self._mesh = DeviceMesh()
        self.batch_size = self._mesh.device_count * (16 if is_cpu_backend() else 256)

    def _find_file(self, file_name: str) -> Path:
        return find_weights(str(self.weights), file_name, self._config_key)

    @cached_property
    def network(self) -> TextNetwork:
        """The Flax module, checked to support `length` tokens."""
        if self.name == "bert":
            network: Any = BERT.from_config(read_json(self._find_file("config.json")), self.precision)
        else:
            network = (SigLIPText if self.name == "siglip" else HashedWords)(self.precision)
        max_length = network.fixed_length or getattr(network, "max_positions", self.length)
        if self.length > max_length:
            raise UserError(
                f"text_length={self.length} exceeds the {max_length} tokens that text_encoder={self.name} supports. "
                f"Set text_length to at most {max_length}."
            )
        return network

    @cached_property
    def identity(self) -> dict[str, Any]:
        """The metadata that determines the states of a text, apart from the precision."""
        files = {"weights": WEIGHTS_FILE, "tokenizer": "tokenizer.json"} if self.weights else {}
        digests = {key: hash_file_cached(self._find_file(name)) for key, name in files.items()}
        return {"name": f"{self.name}-text", **digests, "length": self.length, "padded": self.padded}

    def _tokenize(self, texts: Sequence[str], max_length: int | None) -> list[list[int]]:
        if not self.weights:
            return [[hash_word(word) for word in [*tokenize_caption(text), ""][:max_length]] for text in texts]
        if max_length not in self._tokenizers:
            path = self._find_file("tokenizer.json")
            try:
                self._tokenizers[max_length] = compile_tokenizer(read_json(path), max_length)
            except (UserError, ValueError, TypeError) as error:
                raise UserError(f"{path} is not a valid tokenizer file ({error}). Download it again.") from None
        encodings = self._tokenizers[max_length].encode_batch([replace_surrogates(text) for text in texts])
        return [encoding.ids for encoding in encodings]

    def tokenize_texts(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenize texts, truncating each to `length` tokens.

        Args:
            texts: The texts to tokenize.

        Returns:
            The unpadded token ids of each text, including special tokens.
        """
        return self._tokenize(texts, self.length)

    def find_overlong_texts(self, texts: Sequence[str]) -> list[tuple[str, int]]:
        """Find the texts that encoding would truncate.

        Args:
            texts: The texts to check.

        Returns:
            Each text with more than `length` tokens, including special tokens, and its token count.
        """
        return [
            (text, len(token_ids))
            for batch in itertools.batched(texts, _TOKENIZER_BATCH_SIZE)
            for text, token_ids in zip(batch, self._tokenize(batch, None), strict=True)
            if len(token_ids) > self.length
        ]

    def warn_about_truncation(self, texts: Sequence[str], description: str) -> None:
        """Log a warning with the number of texts that encoding would truncate, if any.

        Args:
            texts: The texts to check.
            description: A plural noun for the texts in the message, such as "captions".
        """
        if overlong := self.find_overlong_texts(texts):
            text, token_count = max(overlong, key=lambda pair: pair[1])
            console.log_warning(
                f"{len(overlong):,} of {len(texts):,} {description} exceed the text encoder's limit of {self.length} "
                f"tokens and are truncated. The longest has {token_count:,} tokens and starts with {text[:40]!r}."
            )

    @cached_property
    def parameters(self) -> Parameters:
        """The network's float32 parameters."""
        return self.network.read_weights(self._find_file(WEIGHTS_FILE)) if self.weights else {}

    @cached_property
    def _device_parameters(self) -> Parameters:
        return self._mesh.replicate_tree(cast_kernels(self.parameters, self.precision))

    def _encode_on_device(
        self, parameters: Parameters, inputs: tuple[Array, Array], _batch_index: Array
    ) -> dict[str, Array]:
        arrays: Any = self.network.apply({"params": parameters}, *inputs)
        return {name: array.astype(jnp.float16) for name, array in arrays.items()}

    def _get_runner(self, batch_size: int) -> ShardedBatchRunner[Any, Any]:
        """Return a runner with a single batch size, so that a short final batch does not compile another shape."""
        if batch_size not in self._runners:
            self._runners[batch_size] = ShardedBatchRunner(self._encode_on_device, self._mesh, [batch_size])
        return self._runners[batch_size]

    def _pad_tokens(
        self, sequences: Sequence[list[int]]
    ) -> tuple[Int[np.ndarray, "text token"], Bool[np.ndarray, "text token"]]:
        """Return token ids and their mask. The length is rounded up to limit the number of compiled shapes."""
        token_counts = np.array([len(sequence) for sequence in sequences])
        rounded_length = -(-int(token_counts.max()) // _LENGTH_STEP) * _LENGTH_STEP
        required_length = self.length if self.padded else min(rounded_length, self.length)
        mask = np.arange(self.network.fixed_length or required_length) < token_counts[:, None]
        token_ids = np.full(mask.shape, self.network.padding_id, np.int32)
        token_ids[mask] = list(itertools.chain.from_iterable(sequences))
        return token_ids, mask

    def __call__(self, texts: Sequence[str]) -> Iterator[dict[str, np.ndarray]]:
        """Encode texts in order. Sorting them by length beforehand reduces padding.

        Args:
            texts: The texts to encode.

        Yields:
            The arrays of each text. `regions` is `[token, width]`, and SigLIP adds `pooled`, `[width]`.
        """
        if not texts:
            return
        batch_size = self.batch_size if len(texts) > self._mesh.device_count else self._mesh.device_count
        batches, runner_batches = itertools.tee(map(self.tokenize_texts, itertools.batched(texts, batch_size)))
        runner = self._get_runner(batch_size)
        results = runner.run_batches(self._device_parameters, map(self._pad_tokens, runner_batches))
        for sequences, arrays in zip(batches, results, strict=True):
            for row, sequence in enumerate(sequences):
                length = self.length if self.padded else len(sequence)
                yield {name: array[row, :length] if array.ndim == 3 else array[row] for name, array in arrays.items()}
