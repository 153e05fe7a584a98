"""Show, Attend and Tell (Xu et al., ICML 2015), with soft or hard attention."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from caption_jax import ops
from caption_jax.common.errors import UserError
from caption_jax.models.attention import AdditiveAttention
from caption_jax.models.captioner import Captioner, Extras, Features
from caption_jax.models.deep_output import DeepOutputLSTM, get_kernel_initializer
from caption_jax.models.fields import FRACTION, NON_NEGATIVE, POSITIVE, declare_field
from caption_jax.models.inputs import ImageInputs
from caption_jax.models.layers import Dense, compute_masked_mean
from caption_jax.models.noise import Noise


def _attend_uniformly(hidden: Float[Array, "image caption width"], memory: Any) -> Float[Array, "image caption region"]:
    return nn.log_softmax(jnp.where(memory["mask"][:, None], jnp.zeros_like(hidden[..., :1]), ops.MASKED_SCORE))


class ShowAttendTell(Captioner):
    """Show, Attend and Tell: an LSTM decoder that attends to the regions `a_i` of an image at every step.

    The attention model (section 3.1.2, equations 4 to 6) reads the previous state. `s_t` equals `alpha_t` in soft
    attention (section 4.2), and is a one-hot sample from `alpha_t` in hard attention (section 4.1, equations 8 and 9):

        r       = Drop(relu(Lin(mean_i a_i)))
        k_i     = tanh(Lin(Lin(a_i)))
        alpha_t = softmax_i(w . tanh(k_i + W h_{t-1}))
        beta_t  = sigmoid(Lin(h_{t-1}))
        z_t     = beta_t sum_i s_ti a_i

    `DeepOutputLSTM` computes the initial state from `r`, and `h_t` and `p_t` from `z_t`. The defaults are the official
    COCO sizes.

    Attributes:
        feature_width: The width to which `ImageInputs` projects the regions. 0 uses them unchanged, as in the paper.
        word_width: The width of the word embeddings.
        state_width: The width of the LSTM state.
        attention_width: The width of `k_i` and `r`.
        key_layers: The number of affine maps in `k_i`. With 1, `k_i = Lin(a_i)`.
        initializer_layers: The number of affine maps from the mean region to the state. With 1, `r = mean_i a_i`.
        gate: Whether the scalar `beta_t` scales the context vector.
        word_shortcut: Whether the previous word is an input of the deep output layer.
        context_shortcut: Whether `z_t` is an input of the deep output layer.
        dropout: The dropout rate on `r`, on the projected regions, and on `h_t` in the deep output layer.
        output_dropout: The dropout rate before the logits.
        channel_dropout: The dropout rate on whole feature channels. It applies only if `feature_width` is not 0.
        small_weights: Whether to use the official initialization, `N(0, 0.01^2)`, instead of one scaled by fan-in.
        hard: Whether training samples one location per step.
        expectation_rate: With `hard`, the probability that a training image uses `s_t = alpha_t` instead.
        location_gate: Whether the logit of `beta_t` has a learned offset for a one-hot `s_t`. A sampled context has
            much higher variance than the expected one, and without the offset the gate learns to attenuate both.
        locations: How `s_t` is selected in inference: `expectation`, `argmax` or `sample`.
        uniform_attention: Whether `alpha_t` is uniform, which is the ablation without attention.
    """

    feature_width: int = declare_field(0, NON_NEGATIVE)
    word_width: int = declare_field(512, POSITIVE)
    state_width: int = declare_field(1800, POSITIVE)
    attention_width: int = declare_field(512, POSITIVE)
    key_layers: Literal[1, 2] = 2
    initializer_layers: Literal[1, 2] = 2
    gate: bool = True
    word_shortcut: bool = True
    context_shortcut: bool = True
    dropout: float = declare_field(0.5, FRACTION)
    output_dropout: float = declare_field(0.5, FRACTION)
    channel_dropout: float = declare_field(0.0, FRACTION)
    small_weights: bool = True
    hard: bool = False
    expectation_rate: float = declare_field(0.5, NON_NEGATIVE)
    location_gate: bool = False
    locations: Literal["expectation", "argmax", "sample"] = "expectation"
    uniform_attention: bool = False

    def setup(self) -> None:
        """Create the submodules."""
        initializer = get_kernel_initializer(self.small_weights)
        self.inputs = ImageInputs(self.feature_width, self.dropout, self.channel_dropout)
        self.summary = Dense(self.attention_width, initializer)
        self.keys = [Dense(self.attention_width, initializer) for _ in range(self.key_layers)]
        self.query = Dense(self.attention_width, initializer, use_bias=False)
        self.attention = AdditiveAttention(initializer) if self.small_weights else AdditiveAttention()
        self.context_gate = Dense(1, initializer)
        self.gate_offset = self.param("gate_offset", nn.initializers.zeros, ()) if self.location_gate else 0.0
        self.decoder = DeepOutputLSTM(
            vocab_size=self.vocab_size,
            word_width=self.word_width,
            state_width=self.state_width,
            word_shortcut=self.word_shortcut,
            context_shortcut=self.context_shortcut,
            dropout=self.dropout,
            output_dropout=self.output_dropout,
            small_weights=self.small_weights,
            bos_id=self.special_tokens.bos_id,
        )

    @nn.nowrap
    def configure_decoding(self, attention: str, novel_bonus: float = 0.0) -> Captioner:
        """Set `locations` to `attention`. See `Captioner.configure_decoding`."""
        if attention not in ("expectation", "argmax", "sample"):
            raise UserError(f"decode.attention must be expectation, argmax or sample, not {attention}.")
        return self.clone(locations=attention)

    @nn.nowrap
    def configure_warm_start(self) -> Captioner:
        """Return a copy that trains every image with soft attention."""
        return self.clone(expectation_rate=1.0)

    def encode(self, features: Features, noise: Noise) -> tuple[Any, Any]:
        """Compute the memory (`keys`, `values` and `mask`) and the initial state. See `Captioner.encode`.

        In hard attention training, the memory also has `sampled`, `[image, 1]`: whether an image samples locations.
        """
        regions, mask = features["regions"], features["mask"]
        if self.feature_width:
            regions, summary = self.inputs(features, noise)
        else:
            summary = compute_masked_mean(regions, mask)
        if self.initializer_layers == 2:
            summary = noise.dropout(nn.relu(self.summary(summary)), self.dropout, "summary")
        keys = self.keys[0](regions) if self.key_layers == 1 else jnp.tanh(self.keys[1](self.keys[0](regions)))
        memory = {"values": regions.astype(features["regions"].dtype), "keys": keys, "mask": mask}
        if self.hard and noise.training:
            memory["sampled"] = jax.random.bernoulli(noise.draw_key("coins"), 1 - self.expectation_rate, (len(mask), 1))
        return memory, self.decoder.compute_initial_state(summary)

    def embed(self, tokens: Int[Array, "*batch"], noise: Noise) -> Any:
        """Call `DeepOutputLSTM.embed`."""
        return self.decoder.embed(tokens)

    def recur(self, memory: Any, state: Any, word: Any, noise: Noise) -> tuple[Any, Any, Extras]:
        """Compute `z_t` and the new state. See `Captioner.recur`.

        The extra `attention` is `s_t`. Hard attention training adds three extras of shape `[image, caption]`:
        `sampled`, `location_log_prob` (0 where nothing was sampled) and `entropy`, the entropy of `alpha_t`.
        """
        hidden, _ = state
        log_weights = (_attend_uniformly if self.uniform_attention else self.attend)(hidden, memory)
        extras = self._select_locations(log_weights, memory, noise)
        is_one_hot = extras["sampled"][..., None] if "sampled" in extras else self.locations != "expectation"
        # The gate is a scalar, so it can scale the weights, which have fewer elements than the context vector.
        gate = nn.sigmoid(self.context_gate(hidden) + is_one_hot * self.gate_offset) if self.gate else 1
        context = ops.compute_weighted_sum(gate * extras["attention"], memory["values"])
        return *self.decoder.advance_state(state, word, context), extras

    def attend(self, hidden: Float[Array, "image caption width"], memory: Any) -> Float[Array, "image caption region"]:
        """Compute `log alpha_t`. Override this method to change the attention model.

        Args:
            hidden: `[image, caption, width]`, the state `h_{t-1}`.
            memory: The memory from `encode`, with `keys`, `[image, region, width]`, and `mask`, `[image, region]`.

        Returns:
            `[image, caption, region]`, the logarithm of weights that sum to 1 over the valid regions.
        """
        return self.attention(self.query(hidden), memory["keys"], memory["mask"])

    def _select_locations(self, log_weights: Float[Array, "image caption region"], memory: Any, noise: Noise) -> Extras:
        weights = jnp.exp(log_weights)
        if "sampled" not in memory and (noise.training or self.locations == "expectation"):
            return {"attention": weights}
        if noise.training or self.locations == "sample":
            locations = jax.random.categorical(noise.draw_key("locations"), log_weights)
        else:
            locations = log_weights.argmax(-1)
        one_hot = nn.one_hot(locations, weights.shape[-1])
        if not noise.training:
            return {"attention": one_hot}
        sampled = jnp.broadcast_to(memory["sampled"], locations.shape)
        return {
            "attention": jnp.where(sampled[..., None], one_hot, weights),
            "sampled": sampled,
            "location_log_prob": jnp.where(sampled, (one_hot * log_weights).sum(-1), 0),
            "entropy": -(weights * log_weights).sum(-1),
        }

    def readout(self, output: Any, noise: Noise) -> Float[Array, "*batch vocab"]:
        """Call `DeepOutputLSTM.readout`."""
        return self.decoder.readout(output, noise)
