"""The interface of the baseline captioners, and teacher forcing with deferred kernel gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from caption_jax.bench.baselines.layers import Baseline, Tensors

TensorTuple = tuple[Tensor, ...]


class _DeferredKernelGradient(torch.autograd.Function):
    """Broadcasts a layer's bias to all steps, and computes the kernel's gradient in one matmul, as the JAX model does.

    The cotangent of the bias at a step is that of the layer's output. The loop appends each step's input to `inputs`.
    """

    @staticmethod
    def forward(ctx: Any, kernel: Tensor, bias: Tensor, shape: tuple[int, ...], inputs: list[Tensor]) -> Tensor:
        ctx.inputs = inputs
        return bias.expand(*shape, -1)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor, Tensor, None, None]:
        rows = cotangents[0].flatten(0, -2)
        return torch.cat(ctx.inputs).T @ rows, rows.sum(0), None, None


class BaselineCaptioner(Baseline):
    """A captioner with the `encode`, `embed`, `recur` and `readout` methods of `caption_jax.models.Captioner`.

    Args:
        config: The model's fields and the decoding options, by name.

    Attributes:
        deferred_layers: The dense layers in `recur` whose kernel gradients are computed after the loop.
        returns_log_probs: Whether `readout` returns log-probabilities instead of logits.
        compiles_decoder: Whether a whole decoding step is passed to `torch.compile`, instead of the model's methods.
    """

    deferred_layers: tuple[str, ...] = ()
    returns_log_probs = False
    compiles_decoder = True

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self._step_biases: Tensors = {}
        self._step_inputs: Tensors = {}

    def list_compiled_methods(self) -> tuple[str, ...]:
        """Return the names of the methods to pass to `torch.compile`."""
        return ("encode", "run_training_step")

    def encode(self, features: Tensors) -> tuple[Tensors, TensorTuple]:
        """Compute everything that depends only on the image.

        Args:
            features: The image features by name, each `[image, ...]`.

        Returns:
            The memory, which is constant during decoding, and the initial state, each tensor `[image, width]`.
        """
        raise NotImplementedError

    def embed(self, tokens: Tensor) -> TensorTuple:
        """Compute everything that depends only on the input token.

        Args:
            tokens: Token ids, `[..., image, caption]`.

        Returns:
            The `word` argument of `recur`, each tensor `[..., image, caption, ...]`.
        """
        raise NotImplementedError

    def recur(self, memory: Tensors, state: TensorTuple, word: TensorTuple) -> tuple[TensorTuple, TensorTuple, Tensors]:
        """Compute one recurrent step.

        Args:
            memory: The memory from `encode`.
            state: The previous state, each tensor `[image, caption, width]`.
            word: The result of `embed` for this step.

        Returns:
            The next state, the input of `readout`, and the extras that losses read, such as attention weights.
        """
        raise NotImplementedError

    def readout(self, output: TensorTuple) -> Tensor:
        """Project the output of `recur` onto the vocabulary.

        Args:
            output: Tensors shaped `[..., width]`.

        Returns:
            `[..., vocab]`. Unless `returns_log_probs` is set, these are logits, which the fused cross-entropy needs.
        """
        return self.apply_dense("logits", self.apply_dropout(output[0], self.config.output_dropout))

    def compute_coverage_loss(self, extras: Tensors, mask: Tensor, tokens: Tensor, score_type: str) -> Tensor:
        """Compute the coverage loss of a model that copies object names.

        Args:
            extras: The extras from `teacher_force`.
            mask: True for valid tokens, `[step, image, caption]`.
            tokens: The target token ids, `[image, caption, step]`.
            score_type: The value of `loss.coverage_scores`.

        Returns:
            The scalar loss, summed over the batch.
        """
        raise NotImplementedError

    def apply_dense(self, name: str, inputs: Tensor) -> Tensor:
        """See `Baseline.apply_dense`. Within `run_training_step`, a deferred layer also records its input."""
        if name not in self._step_biases:
            return super().apply_dense(name, inputs)
        rows = inputs.flatten(0, -2)
        self._step_inputs[name] = rows.detach()
        outputs = torch.addmm(self._step_biases[name], rows, self.weights[f"{name}/kernel"].detach())
        return outputs.unflatten(0, inputs.shape[:-1])

    def run_decoding_step(
        self, memory: Tensors, state: TensorTuple, tokens: Tensor
    ) -> tuple[TensorTuple, Tensor, Tensors]:
        """Compute the distribution of the next token.

        Args:
            memory: The memory from `encode`.
            state: The previous state, each tensor `[image, caption, width]`.
            tokens: The previous token ids, `[image, caption]`.

        Returns:
            The next state, float32 log-probabilities `[image, caption, vocab]`, and the extras.
        """
        state, output, extras = self.recur(memory, state, self.embed(tokens))
        logits = self.readout(output)
        log_probs = logits if self.returns_log_probs else functional.log_softmax(logits, -1, dtype=torch.float32)
        return state, log_probs, extras

    def run_training_step(
        self, memory: Tensors, state: TensorTuple, word: TensorTuple, biases: Tensors
    ) -> tuple[TensorTuple, TensorTuple, Tensors, Tensors]:
        """Call `recur` with the kernels of `deferred_layers` detached.

        Args:
            memory: The memory from `encode`.
            state: The previous state, each tensor `[image, caption, width]`.
            word: The result of `embed` for this step.
            biases: Each deferred layer's bias for this step, `[image * caption, output_width]`.

        Returns:
            The three results of `recur`, and each deferred layer's input, `[image * caption, input_width]`.
        """
        self._step_biases, self._step_inputs = biases, {}
        state, output, extras = self.recur(memory, state, word)
        layer_inputs = self._step_inputs
        self._step_biases, self._step_inputs = {}, {}
        return state, output, extras, layer_inputs

    def teacher_force(
        self, memory: Tensors, state: TensorTuple, inputs: Tensor, locations: Tensor | None
    ) -> tuple[TensorTuple, Tensors]:
        """Run the recurrence on given input tokens.

        Args:
            memory: The memory from `encode`.
            state: The initial state from `encode`.
            inputs: Token ids, `[step, image, caption]`.
            locations: The regions that hard attention selects, `[step, image, caption]`, or `None` to sample them.

        Returns:
            The outputs and the extras of `recur`, stacked to `[step, image, caption, ...]`.
        """
        layer_inputs: dict[str, list[Tensor]] = {name: [] for name in self.deferred_layers}
        biases = {}
        for name in self.deferred_layers:
            kernel = self.weights[f"{name}/kernel"]
            bias = self.weights.get(f"{name}/bias", kernel.new_zeros(kernel.shape[1]))
            shape = (len(inputs), inputs[0].numel())
            biases[name] = _DeferredKernelGradient.apply(kernel, bias, shape, layer_inputs[name]).unbind()
        words = [tensor.unbind() for tensor in self.embed(inputs)]
        state = repeat_state(state, inputs.shape[2])
        outputs, extras = [], []
        for step, word in enumerate(zip(*words, strict=True)):
            step_memory = memory if locations is None else memory | {"locations": locations[step]}
            step_biases = {name: biases[name][step] for name in biases}
            state, output, step_extras, step_inputs = self.run_training_step(step_memory, state, word, step_biases)
            outputs.append(output)
            extras.append(step_extras)
            for name, rows in step_inputs.items():
                layer_inputs[name].append(rows)
        stacked_outputs = tuple(torch.stack(tensors) for tensors in zip(*outputs, strict=True))
        return stacked_outputs, {name: torch.stack([entry[name] for entry in extras]) for name in extras[0]}


def repeat_state(state: TensorTuple, caption_count: int) -> TensorTuple:
    """Copy each image's initial state to all its captions or beams.

    Args:
        state: Tensors shaped `[image, ...]`.
        caption_count: The number of copies.

    Returns:
        Tensors shaped `[image, caption_count, ...]`.
    """
    return tuple(tensor[:, None].repeat(1, caption_count, *[1] * (tensor.ndim - 1)) for tensor in state)
