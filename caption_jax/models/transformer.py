"""A Transformer encoder-decoder (Vaswani et al., NeurIPS 2017) on region or grid features."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from caption_jax import ops
from caption_jax.models.attention import attend_with_heads, check_head_count, prepare_keys_and_values
from caption_jax.models.captioner import Captioner, Extras, Features
from caption_jax.models.fields import FRACTION, NON_NEGATIVE, POSITIVE, declare_field
from caption_jax.models.inputs import ImageInputs
from caption_jax.models.kv_cache import KVCache, attend_causally
from caption_jax.models.layers import Dense, Embedding
from caption_jax.models.noise import Noise

# A function of the queries, keys and values that returns the attended values and one other result.
SelfAttention = Callable[[Array, Array, Array], tuple[Array, Any]]


class TransformerLayer(nn.Module):
    """A pre-norm layer. The caller supplies the self-attention, which can be full, causal or cached.

        x = x + Drop(Lin(SelfAttention(Lin(LN(x)))))
        x = x + Drop(Lin(MHA(Lin(LN(x)), K, V)))          only with a memory
        x = x + Drop(Lin(gelu(Lin(LN(x)))))

    Attributes:
        feed_forward_width: The hidden width of the last sublayer.
        dropout: The dropout rate on the residual branches.
    """

    feed_forward_width: int
    dropout: float

    @nn.compact
    def __call__(
        self, items: Float[Array, "*batch width"], attend: SelfAttention, noise: Noise, memory: Any = None
    ) -> tuple[Float[Array, "*batch width"], Any, Any]:
        """Apply the layer.

        Args:
            items: `[image, item, width]`, or `[step, image, item, width]`.
            attend: The self-attention.
            noise: The source of dropout masks.
            memory: The keys, values and mask of `attend_with_heads` for cross-attention, or `None`.

        Returns:
            The new items, the second result of `attend`, and any cross-attention weights, `[..., region]`.
        """
        width = items.shape[-1]

        def project_items(values: Array, output_width: int, name: str) -> Array:
            return Dense(output_width, name=name)(nn.LayerNorm(name=f"{name}_norm")(values))

        def compute_update(values: Array, name: str) -> Array:
            return noise.dropout(Dense(width, name=name)(values), self.dropout, f"{self.name}/{name}")

        attended, attention_state = attend(*jnp.split(project_items(items, 3 * width, "projections"), 3, axis=-1))
        items += compute_update(attended, "output")
        weights = None
        if memory is not None:
            # All steps and captions of an image are the queries of its one copy of the keys and values.
            queries = jnp.moveaxis(project_items(items, width, "query"), -3, 0)
            attended, weights = attend_with_heads(queries.reshape(len(queries), -1, width), *memory)
            attended, weights = (
                jnp.moveaxis(array.reshape(*queries.shape[:-1], -1), 0, -3) for array in (attended, weights.mean(1))
            )
            items += compute_update(attended, "cross_output")
        items += compute_update(nn.gelu(project_items(items, self.feed_forward_width, "expand")), "contract")
        return items, attention_state, weights


def _encode_positions(positions: Int[Array, "*batch"], width: int) -> Float[Array, "*batch width"]:
    channels = jnp.arange(width)
    return jnp.sin(positions[..., None] * 1e-4 ** (channels // 2 * 2 / width) + channels % 2 * (jnp.pi / 2))


class Transformer(Captioner):
    """A Transformer captioner. See `TransformerLayer` for a layer, and `ImageInputs` for `a_i` and the summary `r`.

        A   = LN(Encoder(a))
        x_t = Drop(E[y_{t-1}] + 0.3 sinusoid(t) + r)
        p_t = softmax(Lin(Drop(LN(Decoder(x_1, ..., x_t; A)))))

    Teacher forcing runs all steps in parallel, and decoding keeps a `KVCache` for each layer. The defaults are the
    sizes of the original base model.

    Attributes:
        width: The width of the regions and the words.
        heads: The number of attention heads. It must divide `width`.
        feed_forward_width: The hidden width of the feed-forward sublayers.
        encoder_layers: The number of self-attention layers over the regions.
        decoder_layers: The number of decoder layers.
        dropout: The dropout rate on the inputs and the residual branches.
        output_dropout: The dropout rate before the logits.
        channel_dropout: The dropout rate on whole feature channels.
    """

    width: int = declare_field(512, POSITIVE)
    heads: int = declare_field(8, POSITIVE)
    feed_forward_width: int = declare_field(2048, POSITIVE)
    encoder_layers: int = declare_field(6, NON_NEGATIVE)
    decoder_layers: int = declare_field(6, POSITIVE)
    dropout: float = declare_field(0.1, FRACTION)
    output_dropout: float = declare_field(0.0, FRACTION)
    channel_dropout: float = declare_field(0.0, FRACTION)

    def setup(self) -> None:
        """Create the submodules."""
        create_layer = partial(TransformerLayer, self.feed_forward_width, self.dropout)
        self.inputs = ImageInputs(self.width, self.dropout, self.channel_dropout)
        self.region_layers = [create_layer() for _ in range(self.encoder_layers)]
        self.word_layers = [create_layer() for _ in range(self.decoder_layers)]
        self.memories = [Dense(2 * self.width) for _ in range(self.decoder_layers)]
        self.region_norm, self.output_norm = nn.LayerNorm(), nn.LayerNorm()
        self.words = Embedding(self.vocab_size, self.width, 0.3)
        self.logits = Dense(self.vocab_size)

    @nn.nowrap
    def validate_fields(self) -> None:
        """Raise `UserError` unless `heads` divides `width`."""
        check_head_count(self.width, self.heads)

    @property
    def has_large_matrices(self) -> bool:
        """True, because teacher forcing multiplies all steps at once."""
        return True

    def encode(self, features: Features, noise: Noise) -> tuple[Any, Any]:
        """Compute each decoder layer's keys and values of the regions. See `Captioner.encode`."""
        mask, precision = features["mask"], features["regions"].dtype

        def attend_to_regions(queries: Array, keys: Array, values: Array) -> tuple[Array, Any]:
            return attend_with_heads(queries, *prepare_keys_and_values(keys, values, self.heads, precision), mask)

        regions, summary = self.inputs(features, noise)
        for layer in self.region_layers:
            regions = layer(regions, attend_to_regions, noise)[0]
        regions = self.region_norm(regions)
        projections = (jnp.split(memory(regions), 2, axis=-1) for memory in self.memories)
        layers = [(*prepare_keys_and_values(keys, values, self.heads, precision), mask) for keys, values in projections]
        # The state only gives the batch size and the dtype of the caches.
        return {"layers": layers, "summary": summary[:, None]}, jnp.zeros(len(mask), precision)

    def init_decode_state(self, state: Any, caption_count: int, max_length: int) -> Any:
        """Allocate one `KVCache` per layer. See `Captioner.init_decode_state`."""
        cache = KVCache.create((len(state), caption_count), max_length, self.width, self.heads, state.dtype)
        return [cache] * self.decoder_layers

    def embed(self, tokens: Int[Array, "*batch"], noise: Noise) -> Any:
        """Look up `E[y]`. See `Captioner.embed`."""
        return self.words(tokens)

    def _build_inputs(self, memory: Any, words: Array, positions: Array, noise: Noise) -> Array:
        inputs = words + 0.3 * _encode_positions(positions, self.width) + memory["summary"]
        return noise.dropout(inputs, self.dropout, "words")

    def recur(self, memory: Any, state: Any, word: Any, noise: Noise) -> tuple[Any, Any, Extras]:
        """Run one step. The extra `attention` is the last layer's mean over heads. See `Captioner.recur`."""
        hidden, caches = self._build_inputs(memory, word, state[0].position, noise), []
        for layer, cache, layer_memory in zip(self.word_layers, state, memory["layers"], strict=True):
            hidden, cache, weights = layer(hidden, cache.attend, noise, layer_memory)
            caches.append(cache)
        return caches, hidden, {"attention": weights}

    def forward_sequence(
        self,
        memory: Any,
        state: Any,
        tokens: Int[Array, "step image caption"],
        noise: Noise,
        rematerialize: bool = False,
    ) -> tuple[Any, Extras]:
        """Run all steps in parallel, with the dropout masks of `recur`. See `Captioner.forward_sequence`."""

        def attend_to_words(queries: Array, keys: Array, values: Array) -> tuple[Array, None]:
            return attend_causally(queries, keys.astype(state.dtype), values.astype(state.dtype), self.heads), None

        def apply_layer(layer: TransformerLayer, hidden: Array, layer_memory: Any) -> Any:
            return layer(hidden, attend_to_words, step_noise, layer_memory)

        step_noise = noise.split_per_step(len(tokens))
        hidden = self._build_inputs(memory, self.words(tokens), jnp.arange(len(tokens))[:, None, None], step_noise)
        for layer, layer_memory in zip(self.word_layers, memory["layers"], strict=True):
            hidden, _, weights = (nn.remat(apply_layer) if rematerialize else apply_layer)(layer, hidden, layer_memory)
        return hidden, {"attention": weights}

    def readout(self, output: Any, noise: Noise) -> Float[Array, "*batch vocab"]:
        """Compute `log p_t`. See `Captioner.readout`."""
        return ops.compute_log_softmax(
            self.logits(noise.dropout(self.output_norm(output), self.output_dropout, "output"))
        )
