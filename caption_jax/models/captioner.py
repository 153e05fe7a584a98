"""The interface of every captioner, and the implementation of teacher forcing in terms of that interface."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import struct
from jaxtyping import Array, Float, Int

from caption_jax import ops
from caption_jax.common.errors import UserError
from caption_jax.models.noise import Noise
from caption_jax.text.special_tokens import WORD_SPECIAL_TOKENS, SpecialTokens

Features = Mapping[str, Any]
Extras = dict[str, Array]


class Captioner(nn.Module):
    """The base class of captioning models. A subclass implements `encode`, `embed`, `recur` and `readout`.

        memory, state         = encode(features)             once per image
        word                  = embed(y_{t-1})
        state, output, extras = recur(memory, state, word)
        log p_t               = readout(output)

    `memory`, `state`, `word` and `output` are pytrees whose structure the subclass defines. A model computes in the
    precision of its kernels and features; see `ops.cast_kernels`.

    Attributes:
        vocab_size: The number of tokens, including the special tokens.
        special_tokens: The IDs of the special tokens.
        has_language_model: Whether the tokenizer and frozen weights come from the encoder's checkpoint.
    """

    vocab_size: int
    special_tokens: SpecialTokens = dataclasses.field(default=WORD_SPECIAL_TOKENS, kw_only=True)

    has_language_model: ClassVar[bool] = False

    @property
    def required_features(self) -> tuple[str, ...]:
        """The names of the features that the encoder must provide."""
        return ("regions",)

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The features to store if the encoder has them. Reports and other runs on the store use `boxes`."""
        return (*self.required_features, "pooled", "boxes", "aspect")

    @property
    def rematerialize(self) -> bool:
        """Whether the backward pass recomputes the activations of a step, except for saved residuals."""
        return False

    @property
    def has_large_matrices(self) -> bool:
        """Whether large matrix multiplications take most of a training step, which selects a CPU's kernels."""
        return self.rematerialize

    @property
    def has_large_state(self) -> bool:
        """Whether a caption needs so much memory that decoding uses smaller batches."""
        return self.rematerialize

    def encode(self, features: Features, noise: Noise) -> tuple[Any, Any]:
        """Compute everything that depends only on the image.

        Args:
            features: The encoder's arrays by name, including `regions`, `[image, region, channel]`, and `mask`,
                `[image, region]`, which is true for valid regions.
            noise: The source of randomness, and the training flag.

        Returns:
            The memory, which all captions of an image share, and the initial state, shaped `[image, ...]`.
        """
        raise NotImplementedError

    def embed(self, tokens: Int[Array, "*batch"], noise: Noise) -> Any:
        """Compute everything that depends only on the previous token.

        Args:
            tokens: Token IDs, `[image, caption]` in decoding and `[step, image, caption]` in teacher forcing.
            noise: The source of randomness, and the training flag.

        Returns:
            The `word` argument of `recur`, with the leading axes of `tokens`.
        """
        raise NotImplementedError

    def recur(self, memory: Any, state: Any, word: Any, noise: Noise) -> tuple[Any, Any, Extras]:
        """Run one step of the recurrence.

        Args:
            memory: The memory from `encode`.
            state: The previous state, shaped `[image, caption, ...]`.
            word: The result of `embed` for this step, shaped `[image, caption, ...]`.
            noise: The source of randomness, and the training flag.

        Returns:
            The new state, the input of `readout`, and a dictionary of extras such as `attention`. All are shaped
            `[image, caption, ...]`.
        """
        raise NotImplementedError

    def readout(self, output: Any, noise: Noise) -> Float[Array, "*batch vocab"]:
        """Compute the log-probabilities of the next token.

        Args:
            output: The output of `recur`, for one step or stacked over all steps.
            noise: The source of randomness, and the training flag.

        Returns:
            `[..., vocab]`, with the leading axes of `output`.
        """
        raise NotImplementedError

    def init_decode_state(self, state: Any, caption_count: int, max_length: int) -> Any:
        """Build the state of step-by-step decoding. A model with a key-value cache allocates it here.

        Args:
            state: The initial state from `encode`, shaped `[image, ...]`.
            caption_count: The number of captions or beams of each image.
            max_length: The number of steps that will run.

        Returns:
            The state, shaped `[image, caption, ...]`. By default, `state` is repeated for each caption.
        """
        return jax.tree.map(lambda leaf: leaf[:, None].repeat(caption_count, axis=1), state)

    def forward_sequence(
        self,
        memory: Any,
        state: Any,
        tokens: Int[Array, "step image caption"],
        noise: Noise,
        rematerialize: bool = False,
    ) -> tuple[Any, Extras]:
        """Run teacher forcing. By default, this scans `recur`, with `embed` outside the loop.

        A model that can process all positions in parallel overrides this.

        Args:
            memory: The memory from `encode`.
            state: The initial state from `encode`, shaped `[image, ...]`.
            tokens: `[step, image, caption]`, the input token of each step, starting with BOS.
            noise: Step `t` uses `noise.fold_index(t)`.
            rematerialize: Whether the backward pass recomputes all activations of a step.

        Returns:
            The inputs of `readout` and the extras, each shaped `[step, image, caption, ...]`.
        """
        module, variables = self.unbind()

        # The variables are an argument, so that the scan can defer their gradients.
        def run_step(constants: Any, state: Any, step_inputs: Any) -> tuple[Any, Any]:
            variables, memory = constants
            model = BoundCaptioner(module, variables)
            state, output, extras = model._apply_method("recur", memory, state, *step_inputs[1:])
            return state, (output, extras)

        step_noise = noise.split_per_step(len(tokens))
        step_inputs = (tokens, self.embed(tokens, step_noise), step_noise)
        state = self.init_decode_state(state, tokens.shape[2], len(tokens))
        policy: ops.RematPolicy = "unsaved" if self.rematerialize else "nothing"
        if rematerialize:
            policy = "everything"
        return ops.scan_steps(run_step, (variables, memory), state, step_inputs, policy)

    @nn.nowrap
    def validate_fields(self) -> None:
        """Check rules that involve several fields. Config validation calls this, and expects `UserError`."""

    def compute_report_extras(self, output: Any, log_probs: Float[Array, "*batch vocab"]) -> Extras:
        """Compute the extras that depend on the distribution of the next token. By default there are none.

        Args:
            output: The output of `recur`.
            log_probs: `[..., vocab]`, the result of `readout`.

        Returns:
            Arrays by name, with the leading axes of `log_probs`. Decoding adds them to the extras of `recur`.
        """
        return {}

    @nn.nowrap
    def configure_decoding(self, attention: str, novel_bonus: float = 0.0) -> "Captioner":
        """Apply the decoding options that change the model's computation.

        Args:
            attention: How Show, Attend and Tell selects locations: `expectation`, `argmax` or `sample`.
            novel_bonus: LSTM-P's bonus for novel objects. Other models ignore it.

        Returns:
            The module to decode with, which uses the same variables.

        Raises:
            UserError: The model does not support the value of `attention`.
        """
        if attention != "expectation":
            raise UserError(
                f"decode.attention={attention} is not supported by {type(self).__name__}; only Show, Attend and Tell "
                "has other modes. Set decode.attention=expectation."
            )
        return self

    @nn.nowrap
    def get_pretrained_variables(self, tail: Mapping[str, Any]) -> dict[str, Any]:
        """Select the variables that are initialized from the encoder's last layers. By default there are none.

        Args:
            tail: The parameters of those layers, by layer name.

        Returns:
            A subset of the model's variables, by collection.
        """
        return {}

    @nn.nowrap
    def configure_warm_start(self) -> "Captioner":
        """Return the module for the first `warm_epochs`: an easier or cheaper one with the same variables."""
        return self

    def __call__(self, features: Features, noise: Noise = Noise()) -> Float[Array, "image 1 vocab"]:  # noqa: B008
        """Run the first step. It uses every parameter, so `init` can call it.

        Args:
            features: The features for `encode`.
            noise: The source of randomness, and the training flag. The default is inference.

        Returns:
            `[image, 1, vocab]`, the log-probabilities of the first token.
        """
        memory, state = self.encode(features, noise)
        word = self.embed(jnp.full((len(features["mask"]), 1), self.special_tokens.bos_id), noise)
        return self.readout(self.recur(memory, self.init_decode_state(state, 1, 1), word, noise)[1], noise)


class BoundCaptioner(struct.PyTreeNode):
    """A captioner and its variables, as a pytree that can be passed to a jitted function.

    Attributes:
        module: The captioner. It is a static field.
        variables: Its Flax variables, by collection.
    """

    module: Captioner = struct.field(pytree_node=False)
    variables: Any

    def _apply_method(self, method: str, *arguments: Any) -> Any:
        return self.module.apply(self.variables, *arguments, method=method)

    def encode(self, features: Features, noise: Noise) -> tuple[Any, Any]:
        """Call `Captioner.encode`, with a random stream that is independent of those of the steps."""
        return self._apply_method("encode", features, noise.fold_name("encode"))

    def readout(self, output: Any, noise: Noise) -> Float[Array, "*batch vocab"]:
        """Call `Captioner.readout`."""
        return self._apply_method("readout", output, noise)

    def decode_step(
        self, memory: Any, state: Any, tokens: Int[Array, "image caption"], noise: Noise
    ) -> tuple[Any, Float[Array, "image caption vocab"], Extras]:
        """Run `embed`, `recur` and `readout` for one step.

        Args:
            memory: The memory from `encode`.
            state: The previous state, shaped `[image, caption, ...]`.
            tokens: `[image, caption]`, the previous token of each caption.
            noise: The source of randomness for this step.

        Returns:
            The new state, the log-probabilities of the next token, `[image, caption, vocab]`, and the extras of
            `recur` and `compute_report_extras`.
        """
        word = self._apply_method("embed", tokens, noise)
        state, output, extras = self._apply_method("recur", memory, state, word, noise)
        log_probs = self.readout(output, noise)
        return state, log_probs, extras | self._apply_method("compute_report_extras", output, log_probs)

    def init_decode_state(self, state: Any, caption_count: int, max_length: int) -> Any:
        """Call `Captioner.init_decode_state`."""
        return self._apply_method("init_decode_state", state, caption_count, max_length)

    def forward_sequence(
        self,
        memory: Any,
        state: Any,
        tokens: Int[Array, "step image caption"],
        noise: Noise,
        rematerialize: bool = False,
    ) -> tuple[Any, Extras]:
        """Call `Captioner.forward_sequence`."""
        return self._apply_method("forward_sequence", memory, state, tokens, noise, rematerialize)


def shift_targets(targets: Int[Array, "step image caption"], bos_id: int) -> Int[Array, "step image caption"]:
    """Convert target tokens to the input tokens of teacher forcing.

    Args:
        targets: `[step, image, caption]`.
        bos_id: The input token of the first step.

    Returns:
        `[step, image, caption]`: `bos_id`, followed by all but the last step of `targets`.
    """
    return jnp.concatenate([jnp.full_like(targets[:1], bos_id), targets[:-1]])
