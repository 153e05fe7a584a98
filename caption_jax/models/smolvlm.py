"""SmolVLM (Marafioti et al., 2025): a frozen Llama language model, with LoRA adapters (Hu et al., ICLR 2022)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from caption_jax import ops
from caption_jax.models.attention import prepare_keys_and_values
from caption_jax.models.captioner import Captioner, Extras, Features
from caption_jax.models.fields import NON_NEGATIVE, POSITIVE, declare_field
from caption_jax.models.kv_cache import KVCache, attend_causally_with_prefix
from caption_jax.models.noise import Noise

BASE_COLLECTION = "base"

_ADAPTED_MATRICES = ("projections", "output")
_initialize_adapter = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform", batch_axis=0)

# A function of a layer's index, queries, keys and values that returns the attended values and one other result.
_LayerAttention = Callable[[Array, Array, Array, Array], tuple[Array, Any]]


def _rotate_heads(values: Float[Array, "*batch width"], angles: Float[Array, "*#batch pair"]) -> Array:
    """Apply rotary position embeddings. Channel `j` of a head is paired with channel `j + depth / 2`."""
    first, second = jnp.split(values.reshape(*values.shape[:-1], -1, 2 * angles.shape[-1]), 2, axis=-1)
    cosines, sines = jnp.cos(angles)[..., None, :], jnp.sin(angles)[..., None, :]
    rotated = jnp.concatenate([first * cosines - second * sines, second * cosines + first * sines], -1)
    return rotated.reshape(values.shape)


def _apply_frozen_matrix(inputs: Array, matrix: Float[Array, "outer inner"], dtype: DTypeLike) -> Array:
    # The backward pass converts the matrix again, instead of storing a converted copy of every layer.
    multiply = jax.checkpoint(lambda rows, stored: ops.multiply_transposed(rows, stored.astype(dtype)))
    return multiply(inputs.reshape(-1, inputs.shape[-1]), matrix).reshape(*inputs.shape[:-1], -1)


def _apply_adapter(inputs: Array, down: Array, up: Array, dtype: DTypeLike) -> Array:
    hidden = ops.project_inputs(inputs, down.astype(dtype), defer_gradient=False)
    return ops.project_inputs(hidden, up.astype(dtype), defer_gradient=False)


class SmolVLM(Captioner):
    """A language model that continues a chat template in which the encoder's regions are the image tokens.

        x = x + O Attention(RoPE(Q n), RoPE(K n), V n)      with n = RMSNorm(x)
        x = x + W (silu(G n) * U n)                         with n = RMSNorm(x)

    `[Q; K; V]` and `O` each have an adapter, which adds `lora_scale * B A` to the matrix. `B` is initially zero. Only
    the adapters are trained and stored; without them, this is the published model. The other weights, and with them
    the sizes, are the collection `base`, which `encoders.language_model.LanguageModel` reads.

    The keys and values of the image and the prompt are computed once, and all captions or beams share them.

    Attributes:
        lora_rank: The inner dimension of an adapter.
        lora_scale: The factor of an adapter's product, which is `alpha / r` in the LoRA paper.
        prompt: The instruction that follows the image.
    """

    lora_rank: int = declare_field(16, POSITIVE)
    lora_scale: float = declare_field(2.0, NON_NEGATIVE)
    prompt: str = "Write a short caption for this image."

    has_language_model = True

    def setup(self) -> None:
        """Create the adapters, unless the variables have none."""
        adapters = {}
        for name in _ADAPTED_MATRICES:
            if self.is_mutable_collection("params") or self.has_variable("params", f"{name}_down"):
                layer_count, outer, inner = self._base["layers"][name].shape
                adapters[name] = (
                    self.param(f"{name}_down", _initialize_adapter, (layer_count, inner, self.lora_rank)),
                    self.param(f"{name}_up", nn.initializers.zeros, (layer_count, self.lora_rank, outer)),
                )
        self.adapters = adapters

    @property
    def has_large_matrices(self) -> bool:
        """True, because teacher forcing runs all steps in parallel."""
        return True

    @property
    def has_large_state(self) -> bool:
        """True, because each beam has the keys and values of every layer."""
        return True

    @property
    def _base(self) -> Any:
        return self.variables[BASE_COLLECTION]

    @property
    def _key_width(self) -> int:
        layers = self._base["layers"]
        return (layers["projections"].shape[1] - layers["output"].shape[1]) // 2

    @property
    def _key_head_count(self) -> int:
        return self._key_width // (2 * len(self._base["frequencies"]))

    @nn.nowrap
    def _run_layers(
        self, hidden: Array, positions: Array, attend: _LayerAttention, dtype: DTypeLike, rematerialize: bool = False
    ) -> tuple[Array, Any]:
        """Return the final states, and each layer's keys, values and second result of `attend`."""
        base, key_width = self._base, self._key_width
        angles = positions[..., None] * base["frequencies"]

        def apply_layer(hidden: Array, layer: Any) -> tuple[Array, Any]:
            index, weights, adapters = layer

            def project_states(states: Array, name: str) -> Array:
                outputs = _apply_frozen_matrix(states, weights[name], dtype)
                if name in adapters:
                    down, up = adapters[name]
                    outputs += self.lora_scale * _apply_adapter(states, down, up, dtype)
                return outputs

            projected = project_states(self._normalize_states(hidden, weights["attention_norm"]), "projections")
            queries, keys = jnp.split(_rotate_heads(projected[..., :-key_width], angles), [-key_width], axis=-1)
            keys, values = keys.astype(dtype), projected[..., -key_width:].astype(dtype)
            attended, result = attend(index, queries, keys, values)
            hidden += project_states(attended, "output")
            expanded = project_states(self._normalize_states(hidden, weights["feed_forward_norm"]), "expand")
            gates, inputs = jnp.split(expanded, 2, axis=-1)
            return hidden + project_states(nn.silu(gates) * inputs, "contract"), (keys, values, result)

        layers = jnp.arange(len(base["layers"]["output"])), base["layers"], dict(self.adapters)
        return lax.scan(jax.checkpoint(apply_layer) if rematerialize else apply_layer, hidden, layers)

    @nn.nowrap
    def _normalize_states(self, states: Array, scale: Array) -> Array:
        return states * lax.rsqrt((states**2).mean(-1, keepdims=True) + self._base["epsilon"]) * scale

    @nn.nowrap
    def _average_attention(self, weights: Float[Array, "layer *batch prefix"]) -> Extras:
        """Average the weights of the image tokens over the layers, and normalize them."""
        regions = weights[..., len(self._base["before_image"]) : -len(self._base["after_image"])].mean(0)
        return {"attention": regions / regions.sum(-1, keepdims=True)}

    def encode(self, features: Features, noise: Noise) -> tuple[Any, Any]:
        """Compute each layer's keys and values of the image and the prompt. See `Captioner.encode`."""
        regions, head_count = features["regions"], self._key_head_count
        before, after = (
            self.embed(jnp.tile(self._base[name], (len(regions), 1)), noise) for name in ("before_image", "after_image")
        )
        hidden = jnp.concatenate([before, regions, after], 1).swapaxes(0, 1)[:, :, None]

        def attend_to_prompt(_: Array, queries: Array, keys: Array, values: Array) -> tuple[Array, Any]:
            prefix = prepare_keys_and_values(
                keys[:, :, 0].swapaxes(0, 1), values[:, :, 0].swapaxes(0, 1), head_count, regions.dtype
            )
            return attend_causally_with_prefix(queries, keys, values, head_count, None)[0], prefix

        positions = jnp.arange(len(hidden))[:, None, None]
        memory = self._run_layers(hidden, positions, attend_to_prompt, regions.dtype)[1][2]
        # The state only gives the batch size and the dtype of the cache.
        return memory, jnp.zeros(len(regions), regions.dtype)

    def init_decode_state(self, state: Any, caption_count: int, max_length: int) -> Any:
        """Allocate one `KVCache` with the heads of all layers. See `Captioner.init_decode_state`."""
        layer_count = len(self._base["layers"]["output"])
        sizes = layer_count * self._key_width, layer_count * self._key_head_count
        return KVCache.create((len(state), caption_count), max_length, *sizes, state.dtype)

    def embed(self, tokens: Int[Array, "*batch"], noise: Noise) -> Any:
        """Look up the language model's embeddings. See `Captioner.embed`."""
        return jnp.asarray(self._base["embeddings"])[tokens].astype(jnp.float32)

    def recur(self, memory: Any, state: Any, word: Any, noise: Noise) -> tuple[Any, Any, Extras]:
        """Run one step. The extra `attention` is the mean over all heads and layers. See `Captioner.recur`."""
        head_count = self._key_head_count

        def attend_to_cache(index: Array, queries: Array, keys: Array, values: Array) -> tuple[Array, Any]:
            cache = state.select_heads(index * head_count, head_count).append_step(keys, values)
            return cache.attend_with_prefix(queries, (memory[0][index], memory[1][index]))

        position = memory[0].shape[-1] + state.position
        hidden, (keys, values, weights) = self._run_layers(word, position, attend_to_cache, state.keys.dtype)
        # One update for all layers is in place. An update within the scan would copy the cache.
        state = state.append_step(jnp.moveaxis(keys, 0, 2), jnp.moveaxis(values, 0, 2))
        return state, hidden, self._average_attention(weights)

    def forward_sequence(
        self,
        memory: Any,
        state: Any,
        tokens: Int[Array, "step image caption"],
        noise: Noise,
        rematerialize: bool = False,
    ) -> tuple[Any, Extras]:
        """Run all steps in parallel. See `Captioner.forward_sequence`."""
        head_count = self._key_head_count

        def attend_to_words(index: Array, queries: Array, keys: Array, values: Array) -> tuple[Array, Any]:
            return attend_causally_with_prefix(queries, keys, values, head_count, (memory[0][index], memory[1][index]))

        positions = memory[0].shape[-1] + jnp.arange(len(tokens))[:, None, None]
        words = self.embed(tokens, noise)
        hidden, (_, _, weights) = self._run_layers(words, positions, attend_to_words, state.dtype, rematerialize)
        return hidden, self._average_attention(weights)

    def readout(self, output: Any, noise: Noise) -> Float[Array, "*batch vocab"]:
        """Compute `log p_t`. See `Captioner.readout`."""
        normalized = self._normalize_states(output, self._base["norm"])
        logits = ops.multiply_transposed(normalized.reshape(-1, normalized.shape[-1]), self._base["logits"])
        return ops.compute_log_softmax(logits.reshape(*normalized.shape[:-1], -1))
