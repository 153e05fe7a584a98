"""The teacher-forced objectives of captioners: cross-entropy, and hard attention's REINFORCE loss."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.scipy.special import xlogy
from jaxtyping import Array, Bool, Float, Int, Key

from caption_jax.data.batches import Batch
from caption_jax.decoding.sampling import sample_categorical
from caption_jax.models import BoundCaptioner, Captioner, Noise
from caption_jax.models.captioner import Extras, shift_targets
from caption_jax.ops import cast_features, cast_kernels
from caption_jax.training.objective_base import Metrics, Objective, Total, create_static_field


class CaptionObjective(Objective):
    """The base class of objectives for captioners.

    Attributes:
        module: The captioner.
        precision: The compute dtype.
        base_variables: The frozen weights of a language model, if any. Checkpoints do not store them.
    """

    module: Captioner = create_static_field()
    precision: Any = create_static_field(jnp.float32)
    base_variables: Any = struct.field(default=None, kw_only=True)

    @property
    def has_large_matrices(self) -> bool:
        """The module's property of the same name."""
        return self.module.has_large_matrices

    def encode_batch(self, variables: Any, batch: Batch, noise: Noise) -> tuple[BoundCaptioner, Any, Any]:
        """Bind the variables and encode the batch's images in the compute dtype.

        Args:
            variables: The captioner's variables.
            batch: The batch.
            noise: The source of dropout masks.

        Returns:
            The bound model, its memory and its initial state, with one row per image.
        """
        model = BoundCaptioner(self.module, {**cast_kernels(variables, self.precision), **(self.base_variables or {})})
        return model, *model.encode(cast_features(batch.features, self.precision), noise)


def compute_token_losses(
    log_probs: Float[Array, "*batch vocab"], targets: Int[Array, "*batch"], smoothing: float
) -> tuple[Float[Array, "*batch"], Float[Array, "*batch"]]:
    """Compute the negative log-likelihood (NLL) and the label-smoothed loss of each token.

    The loss is `KL(q || p)`, where `q` is `1 - smoothing` at the target and `smoothing / (vocab - 1)` elsewhere.

    Args:
        log_probs: `log p`, `[*batch, vocab]`.
        targets: Token ids, `[*batch]`.
        smoothing: The probability mass to spread over the other tokens.

    Returns:
        The NLL, which has no gradient, and the loss, both `[*batch]`.
    """
    # The gradient of this one-hot mask fuses with that of the softmax. The gradient of a gather, a scatter, does not.
    is_target = jnp.arange(log_probs.shape[-1]) == targets[..., None]
    nll = -jnp.take_along_axis(log_probs, targets[..., None], -1)[..., 0]
    off_target_probability = smoothing / (log_probs.shape[-1] - 1)
    cross_entropy = -(jnp.where(is_target, 1 - smoothing, off_target_probability) * log_probs).sum(-1)
    return lax.stop_gradient(nll), cross_entropy + xlogy(1 - smoothing, 1 - smoothing) + xlogy(
        smoothing, off_target_probability
    )


class TeacherForcingResult(NamedTuple):
    """The result of a forward pass over reference captions.

    Attributes:
        nll: The NLL of each caption, without gradient, `[image, caption]`.
        losses: The label-smoothed loss of each caption, `[image, caption]`.
        mask: False at padding, `[step, image, caption]`.
        extras: The model's additional outputs, each `[step, image, caption, ...]`.
    """

    nll: Float[Array, "image caption"]
    losses: Float[Array, "image caption"]
    mask: Bool[Array, "step image caption"]
    extras: Extras

    def sum_per_caption(self, name: str) -> Array:
        """Sum an extra over the unpadded steps of each caption.

        Args:
            name: A key of `extras`.

        Returns:
            The sums, `[image, caption, ...]`.
        """
        values = self.extras[name]
        return jnp.where(self.mask.reshape(self.mask.shape + (1,) * (values.ndim - 3)), values, 0).sum(0)


class CrossEntropy(CaptionObjective):
    """Teacher-forced cross-entropy with label smoothing, scheduled sampling and the doubly stochastic penalty.

    The penalty is from Show, Attend and Tell (Xu et al., ICML 2015), section 4.2.1. For one caption, with the smoothed
    targets q and the attention weights alpha over regions i:

        loss = sum_t KL(q_t || p_t) + doubly_stochastic * sum_i (1 - sum_t alpha_ti)^2

    Attributes:
        label_smoothing: The probability mass that q spreads over the other tokens.
        doubly_stochastic: The weight of the penalty.
        word_dropout: The probability of replacing an input token with the unknown token.
        per_caption: Whether to average the loss over captions instead of tokens.
        sampling_increase: The increment of the probability that an input token is the model's sample.
        sampling_every: The number of steps between increments.
        sampling_limit: The maximum of that probability.
    """

    label_smoothing: float = create_static_field(0.0)
    doubly_stochastic: float = create_static_field(0.0)
    word_dropout: float = create_static_field(0.0)
    per_caption: bool = create_static_field(False)
    sampling_increase: float = create_static_field(0.0)
    sampling_every: int = create_static_field(1)
    sampling_limit: float = create_static_field(0.0)

    def initial_state(self) -> dict[str, Array]:
        """Return the step counter for scheduled sampling."""
        return {"steps": jnp.zeros((), jnp.int32)}

    def next_state(self, state: dict[str, Array], metrics: Metrics) -> dict[str, Array]:
        """Implement `Objective.next_state` by incrementing the step counter."""
        return {**state, "steps": state["steps"] + 1}

    def __call__(
        self, variables: Any, batch: Batch, key: Key[Array, ""], state: dict[str, Array]
    ) -> tuple[Total, Metrics]:
        """Implement `Objective.__call__`. The logged loss is the NLL per token, without smoothing or penalties."""
        result = self.run_teacher_forcing(variables, batch, key, state)
        extra_loss, metrics = self._compute_extra_terms(result, batch, state)
        token_count = batch.lengths.sum()
        loss = Total(result.losses.sum() + extra_loss, (batch.lengths > 0).sum() if self.per_caption else token_count)
        return loss, {"loss": Total(result.nll.sum(), token_count), **metrics}

    def _compute_extra_terms(
        self, result: TeacherForcingResult, batch: Batch, state: dict[str, Array]
    ) -> tuple[Any, Metrics]:
        if not self.doubly_stochastic:
            return 0.0, {}
        region_mask = (batch.lengths > 0)[..., None] & batch.features["mask"][:, None]
        penalty = jnp.where(region_mask, (1 - result.sum_per_caption("attention")) ** 2, 0).sum()
        return self.doubly_stochastic * penalty, {"attention_penalty": Total(penalty, (batch.lengths > 0).sum())}

    def run_teacher_forcing(
        self, variables: Any, batch: Batch, key: Key[Array, ""], state: dict[str, Array]
    ) -> TeacherForcingResult:
        """Run the model over the batch's captions in training mode.

        Args:
            variables: The captioner's variables.
            batch: Features, tokens `[image, caption, step]` and lengths `[image, caption]`.
            key: The random key for dropout and sampling.
            state: The objective's state. Only scheduled sampling reads it.

        Returns:
            The losses of each caption and the model's extras.
        """
        noise = Noise(key, training=True)
        model, memory, encoder_state = self.encode_batch(variables, batch, noise)
        targets = jnp.moveaxis(batch.tokens, -1, 0)
        mask = jnp.arange(len(targets))[:, None, None] < batch.lengths
        special_tokens = self.module.special_tokens
        inputs = shift_targets(targets, special_tokens.bos_id)
        if self.sampling_increase:
            rate = jnp.minimum(self.sampling_increase * (state["steps"] // self.sampling_every), self.sampling_limit)
            constants = lax.stop_gradient((model, memory, encoder_state))
            inputs = lax.cond(
                rate > 0, lambda: sample_scheduled_inputs(*constants, inputs, rate, noise), lambda: inputs
            )
        if self.word_dropout and special_tokens.unk_id is not None:
            is_dropped = jax.random.bernoulli(noise.draw_key("hidden words"), self.word_dropout, inputs.shape)
            inputs = jnp.where(is_dropped & (inputs != special_tokens.bos_id), special_tokens.unk_id, inputs)
        outputs, extras = model.forward_sequence(memory, encoder_state, inputs, noise, self.rematerialize)

        # The vocabulary projection is the largest matrix multiplication, so padding is removed before it.
        packed_indices = jnp.argsort(~mask.ravel(), stable=True)[: batch.capacity]

        def pack_tokens(values: Array) -> Array:
            return values.reshape(-1, *values.shape[3:]).at[packed_indices].get(unique_indices=True)

        def sum_packed_tokens(values: Array) -> Array:
            unpacked = jnp.zeros(mask.size).at[packed_indices].set(values, unique_indices=True)
            return jnp.where(mask, unpacked.reshape(mask.shape), 0).sum(0)

        outputs, targets = jax.tree.map(pack_tokens, (outputs, targets))
        nll, losses = compute_token_losses(model.readout(outputs, noise), targets, self.label_smoothing)
        return TeacherForcingResult(sum_packed_tokens(nll), sum_packed_tokens(losses), mask, extras)


def sample_scheduled_inputs(
    model: BoundCaptioner,
    memory: Any,
    encoder_state: Any,
    inputs: Int[Array, "step image caption"],
    rate: Any,
    noise: Noise,
) -> Int[Array, "step image caption"]:
    """Replace input tokens at random with samples of the model's predictions. The first token is never replaced.

    Args:
        model: The bound captioner.
        memory: The memory from `model.encode`.
        encoder_state: The initial state from `model.encode`.
        inputs: The reference inputs, `[step, image, caption]`.
        rate: The probability of replacing each token.
        noise: The source of random keys.

    Returns:
        The new inputs, `[step, image, caption]`.
    """

    def run_step(carry: Any, step_inputs: Any) -> tuple[Any, Array]:
        (state, predicted), (position, reference_tokens) = carry, step_inputs
        step_noise = noise.fold_index(position)
        is_replaced = jax.random.bernoulli(step_noise.draw_key("replaced"), rate, reference_tokens.shape) & (
            position > 0
        )
        tokens = jnp.where(is_replaced, predicted, reference_tokens)
        state, log_probs, _ = model.decode_step(memory, state, tokens, step_noise)
        return (state, sample_categorical(step_noise.draw_key("words"), log_probs)), tokens

    initial_carry = model.init_decode_state(encoder_state, inputs.shape[2], len(inputs)), inputs[0]
    return lax.scan(run_step, initial_carry, (jnp.arange(len(inputs)), inputs))[1]


class HardAttention(CrossEntropy):
    """A surrogate loss whose gradient is the REINFORCE estimator of Show, Attend and Tell (Xu et al., ICML 2015).

    For a caption of T tokens with the sampled locations s and the cross-entropy L, where sg stops the gradient:

        loss = L + reinforce * sg(L - T * b) * sum_t log p(s_t) - entropy * sum_t H(alpha_t)
        b <- baseline_decay * b + (1 - baseline_decay) * (L per token of the sampled captions in the batch)

    With `reinforce=1` and `entropy=0`, the expected gradient is the gradient of the expected loss over all location
    sequences. Unlike the paper's, the baseline b is per token, so that it suits captions of any length.

    Attributes:
        reinforce: The weight of the REINFORCE term.
        entropy: The weight of the entropy bonus.
        baseline_decay: The decay of the baseline's moving average.
    """

    reinforce: float = create_static_field(1.0)
    entropy: float = create_static_field(0.0)
    baseline_decay: float = create_static_field(0.9)

    def initial_state(self) -> dict[str, Array]:
        """Return the step counter and a baseline of 0."""
        return {**super().initial_state(), "baseline": jnp.zeros(())}

    def next_state(self, state: dict[str, Array], metrics: Metrics) -> dict[str, Array]:
        """Implement `Objective.next_state`. The baseline changes only if the batch had sampled locations."""
        sampled_loss = metrics["sampled_loss"]
        moving_average = self.baseline_decay * state["baseline"] + (1 - self.baseline_decay) * sampled_loss.mean()
        return {
            **super().next_state(state, metrics),
            "baseline": jnp.where(sampled_loss.count > 0, moving_average, state["baseline"]),
        }

    def _compute_extra_terms(
        self, result: TeacherForcingResult, batch: Batch, state: dict[str, Array]
    ) -> tuple[Any, Metrics]:
        penalty, metrics = super()._compute_extra_terms(result, batch, state)
        centered_losses = lax.stop_gradient(result.losses - state["baseline"] * batch.lengths)
        reinforce = (centered_losses * result.sum_per_caption("location_log_prob")).sum()
        entropy = result.sum_per_caption("entropy").sum()
        is_sampled = result.extras["sampled"][0]
        return penalty + self.reinforce * reinforce - self.entropy * entropy, metrics | {
            "entropy": Total(entropy, batch.lengths.sum()),
            "sampled_loss": Total((result.losses * is_sampled).sum(), (batch.lengths * is_sampled).sum()),
            "baseline": Total(state["baseline"], 1),
        }
