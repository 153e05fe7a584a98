"""Reads the frozen language model of a SmolVLM checkpoint: its tokenizer, its weights and its prompt."""

from concurrent.futures import Future
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np

from caption_jax.common.errors import UserError
from caption_jax.common.files import read_json
from caption_jax.common.prefetch import run_in_background
from caption_jax.encoders.weights import Checkpoint, find_weights
from caption_jax.models.smolvlm import BASE_COLLECTION
from caption_jax.text.subwords import SubwordTokenizer, normalize_caption

_END_TOKEN, _IMAGE_BOUNDARY_TOKEN = "<end_of_utterance>", "<fake_token_around_image>"
_RESPONSE_START = "\nAssistant:"
# The projections that read the same input are concatenated, so that they are one matrix multiplication.
_LAYER_TENSORS = {
    "projections": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "output": ("self_attn.o_proj",),
    "expand": ("mlp.gate_proj", "mlp.up_proj"),
    "contract": ("mlp.down_proj",),
    "attention_norm": ("input_layernorm",),
    "feed_forward_norm": ("post_attention_layernorm",),
}


class LanguageModel:
    """The part of a SmolVLM checkpoint that follows the vision tower. Files are read on first use.

    Args:
        source: The checkpoint's Hugging Face repository or local directory.
        prompt: The instruction that follows the image.
        precision: The dtype of the model's matrix multiplications.
    """

    def __init__(self, source: str, prompt: str, precision: jnp.dtype) -> None:
        self._source, self._prompt, self._precision = source, prompt, precision
        self._weights: Future[dict[str, Any]] | None = None

    @cached_property
    def tokenizer(self) -> SubwordTokenizer:
        """The checkpoint's tokenizer. BOS is the last token of the chat template."""
        return SubwordTokenizer(read_json(find_weights(self._source, "tokenizer.json")), _RESPONSE_START, _END_TOKEN)

    def _encode_template(self) -> dict[str, np.ndarray]:
        """Return the tokens before and after the image, without BOS."""
        added_ids, encode = self.tokenizer.added_ids, self.tokenizer.encode_verbatim
        boundary, prompt = added_ids[_IMAGE_BOUNDARY_TOKEN], encode(normalize_caption(self._prompt).lstrip())
        before_image = [added_ids["<|im_start|>"], *encode("User:"), boundary, added_ids["<global-img>"]]
        after_image = [boundary, *prompt, added_ids[_END_TOKEN], *encode(_RESPONSE_START)[:-1]]
        return {"before_image": np.array(before_image, np.int32), "after_image": np.array(after_image, np.int32)}

    def start_loading(self) -> None:
        """Download the weights if necessary, and read them on another thread, unless that has been started."""
        if self._weights is None:
            checkpoint = Checkpoint(find_weights(self._source), lambda name: name.removeprefix("model.text_model."))
            self._weights = run_in_background(lambda: _read_weights(checkpoint, self._precision))

    def read_constants(self) -> dict[str, Any]:
        """Return the template's tokens and the settings. This reads every file but the weights."""
        try:
            config = read_json(find_weights(self._source, "config.json"))["text_config"]
            depth = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
            theta = (config.get("rope_parameters") or config)["rope_theta"]
            return self._encode_template() | {
                "frequencies": (theta ** -(np.arange(0, depth, 2) / depth)).astype(np.float32),
                "epsilon": np.float32(config["rms_norm_eps"]),
            }
        except (KeyError, TypeError) as error:
            raise UserError(f"{self._source} is not a SmolVLM checkpoint: it lacks {error}.") from None

    @cached_property
    def variables(self) -> dict[str, Any]:
        """The collection that `SmolVLM` reads."""
        self.start_loading()
        assert self._weights is not None
        return {BASE_COLLECTION: self.read_constants() | self._weights.result()}


def _read_weights(checkpoint: Checkpoint, precision: jnp.dtype) -> dict[str, Any]:
    """Stack the layers. Matrices stay `[output, input]`, and in bfloat16 if stored so; the model converts them."""
    embeddings = checkpoint.read_stored("embed_tokens.weight")
    dtype = embeddings.dtype if embeddings.dtype == jnp.bfloat16 else precision
    layer_count = sum(name.startswith("layers.") and ".input_layernorm." in name for name in checkpoint)
    layers: dict[str, np.ndarray] = {}
    for index in range(layer_count):
        for key, parts in _LAYER_TENSORS.items():
            tensor = np.concatenate([checkpoint.read_stored(f"layers.{index}.{part}.weight") for part in parts])
            if not index:
                layers[key] = np.empty((layer_count, *tensor.shape), dtype if tensor.ndim == 2 else np.float32)
            layers[key][index] = tensor
    logits = checkpoint.read_stored("lm_head.weight").astype(precision, copy=False)
    return {"embeddings": embeddings, "layers": layers, "norm": checkpoint["norm.weight"], "logits": logits}
