"""Self-critical sequence training (Rennie et al., CVPR 2017), with sampling and scoring in the training step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Key

from caption_jax.data.batches import Batch
from caption_jax.decoding import Hypotheses, Sampler, create_step_function, decode_greedily, sample_captions
from caption_jax.decoding.steps import mask_forbidden_tokens
from caption_jax.models import BoundCaptioner, Noise
from caption_jax.models.captioner import shift_targets
from caption_jax.training.objective_base import Metrics, Total, create_static_field
from caption_jax.training.objectives import CaptionObjective
from caption_jax.training.reward import CiderReward
from caption_jax.training.subword_reward import SubwordReward


class Rollout(NamedTuple):
    """Sampled captions, and the policy that sampled them.

    Attributes:
        model: The bound captioner.
        memory: The memory from `model.encode`.
        encoder_state: The initial state from `model.encode`.
        noise: The source of the dropout masks that were used in sampling.
        temperature: The sampling temperature.
        samples: The captions, with tokens `[image, caption, step]`.
    """

    model: BoundCaptioner
    memory: Any
    encoder_state: Any
    noise: Noise
    temperature: float
    samples: Hypotheses

    def compute_nll(self, rematerialize: bool = False) -> Float[Array, "image caption"]:
        """Compute the negative log-likelihood of each sample under the dropout masks that produced it.

        Args:
            rematerialize: Whether the backward pass recomputes activations.

        Returns:
            The sum over tokens, `[image, caption]`. It includes EOS and, with hard attention, the sampled locations.
        """
        targets = jnp.moveaxis(self.samples.tokens, -1, 0)
        positions = jnp.arange(len(targets))[:, None, None]
        special_tokens = self.model.module.special_tokens
        inputs = shift_targets(targets, special_tokens.bos_id)
        outputs, extras = self.model.forward_sequence(
            self.memory, self.encoder_state, inputs, self.noise, rematerialize
        )
        log_probs = self.model.readout(outputs, self.noise.split_per_step(len(targets)))
        # The sampler never draws a forbidden token, so the distribution is renormalized without them.
        logits = mask_forbidden_tokens(log_probs / self.temperature, positions, special_tokens)
        is_target = jnp.arange(logits.shape[-1]) == targets[..., None]
        token_nll = jax.nn.logsumexp(logits, -1) - jnp.where(is_target, log_probs / self.temperature, 0).sum(-1)
        return jnp.where(positions < self.samples.lengths, token_nll - extras.get("location_log_prob", 0), 0).sum(0)


class SelfCritical(CaptionObjective):
    """REINFORCE on the CIDEr-D reward r, with the batch's captions as references.

    For captions c that are sampled without gradient, and a baseline b:

        loss = -sum_c (r(c) - b) * log p(c) / (number of sampled tokens)

    Attributes:
        reward: The reward function.
        samples: The number of samples per image.
        max_length: The maximum number of tokens in a sample, including EOS.
        greedy_baseline: Whether b is the reward of the greedy caption, as in the paper. Otherwise it is the mean reward
            of the image's other samples.
        temperature: The temperature of p, in both sampling and the loss. A value below 1 sharpens the policy.
    """

    reward: CiderReward | SubwordReward | None = None
    samples: int = create_static_field(5)
    max_length: int = create_static_field(21)
    greedy_baseline: bool = create_static_field(False)
    temperature: float = create_static_field(1.0)

    def sample_rollout(self, variables: Any, batch: Batch, key: Key[Array, ""]) -> Rollout:
        """Sample captions with dropout enabled.

        Args:
            variables: The captioner's variables.
            batch: The batch. Only its features are used.
            key: The random key for dropout and sampling.

        Returns:
            The samples, which have no gradient, and the differentiable model that scores them.
        """
        model_key, word_key = jax.random.split(key)
        noise = Noise(model_key, training=True)
        encoded = self.encode_batch(variables, batch, noise)
        model, memory, encoder_state = lax.stop_gradient(encoded)
        step_function = create_step_function([model], [memory], noise)
        decode_state = (model.init_decode_state(encoder_state, self.samples, self.max_length),)
        sampler = Sampler(self.temperature)
        samples = sample_captions(
            step_function, decode_state, self.max_length, word_key, sampler, 0, self.module.special_tokens
        )
        return Rollout(*encoded, noise, self.temperature, samples)

    def __call__(
        self, variables: Any, batch: Batch, key: Key[Array, ""], state: dict[str, Array]
    ) -> tuple[Total, Metrics]:
        """Implement `Objective.__call__`. The logged loss is the NLL per sampled token."""
        rollout = self.sample_rollout(variables, batch, key)
        samples = rollout.samples
        rewards = self._compute_rewards(samples, batch)
        if self.greedy_baseline:
            model, memory, encoder_state = self.encode_batch(lax.stop_gradient(variables), batch, Noise())
            step_function = create_step_function([model], [memory], Noise())
            greedy_state = (model.init_decode_state(encoder_state, 1, self.max_length),)
            greedy_captions = decode_greedily(
                step_function, greedy_state, self.max_length, 0, self.module.special_tokens
            )
            baseline = self._compute_rewards(greedy_captions, batch)
        else:
            baseline = (rewards.sum(1, keepdims=True) - rewards) / (self.samples - 1)

        image_mask = (batch.lengths > 0).any(1, keepdims=True)
        nll = rollout.compute_nll(self.rematerialize)
        token_count, caption_count = (samples.lengths * image_mask).sum(), image_mask.sum() * self.samples
        loss = Total(((rewards - baseline) * nll * image_mask).sum(), token_count)
        return loss, {
            "loss": Total((nll * image_mask).sum(), token_count),
            "reward": Total((rewards * image_mask).sum(), caption_count),
            "length": Total(token_count, caption_count),
        }

    def _compute_rewards(self, captions: Hypotheses, batch: Batch) -> Float[Array, "image caption"]:
        assert self.reward is not None
        return self.reward(captions.tokens, captions.lengths, batch.tokens, batch.lengths)
