"""The baseline of LSTM-P, which copies object names through a pointer."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from caption_jax.bench.baselines.captioner import BaselineCaptioner, TensorTuple
from caption_jax.bench.baselines.layers import Tensors, update_lstm
from caption_jax.text.special_tokens import FIRST_WORD_ID


class LSTMP(BaselineCaptioner):
    """The baseline of `caption_jax.models.LSTMP` (Li et al., 2019). Its object learner is frozen.

    Args:
        config: The model's fields and the decoding options, by name.
    """

    returns_log_probs = True

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self._has_open_copy_layer = self.config.copy_layer == "open"
        copy_layer = "copier/query" if self._has_open_copy_layer else "copier/gate"
        self.deferred_layers = ("state_gates", "state_pointer", copy_layer)
        self._word_vectors_by_dtype: dict[torch.dtype, Tensor] = {}

    def load_variables(self, variables: Tensors, dtype: torch.dtype) -> None:
        """See `Baseline.load_variables`. The constant word vectors are cast only once for each dtype."""
        super().load_variables(variables, dtype)
        if dtype not in self._word_vectors_by_dtype:
            self._word_vectors_by_dtype[dtype] = self.weights["kernel"].T.to(dtype).contiguous()
        self._word_vectors = self._word_vectors_by_dtype[dtype]
        self._object_count = len(self.weights["counts"])

    @torch.no_grad()
    def _compute_object_log_odds(self, features: Tensors) -> Tensor:
        if "pooled" in features:
            pooled = functional.normalize(features["pooled"].float(), dim=-1)
            return torch.addmm(self.weights["learner/offsets"], pooled, self.weights["learner/directions"])
        hidden = self.project_features("learner/regions", features["regions"], use_dropout=False)
        hidden = hidden + functional.gelu(self.apply_dense("learner/hidden", hidden), approximate="tanh")
        return self.apply_dense("learner/logits", hidden).amax(1).float()

    def _compute_novel_probabilities(self, log_odds: Tensor) -> Tensor:
        """Take the softmax over the objects with no training caption and one extra class, whose logit is 0."""
        return functional.pad(log_odds.masked_fill(self.weights["counts"] > 0, -1e9), (0, 1)).softmax(-1)[..., :-1]

    def encode(self, features: Tensors) -> tuple[Tensors, TensorTuple]:
        """See `BaselineCaptioner.encode`."""
        image = features["pooled"] if "pooled" in features else features["regions"].mean(1)
        project = self.project_features if self.config.standardize else self.apply_dense
        gates = self.apply_dense("input_gates", project("image", image))
        log_odds = self._compute_object_log_odds(features)[:, None]
        object_vectors = self._word_vectors[FIRST_WORD_ID : FIRST_WORD_ID + self._object_count]
        if self._has_open_copy_layer:
            counts = self.weights["counts"]
            novel_scores = (
                -100.0 if self.training else self.config.novel_bonus * self._compute_novel_probabilities(log_odds)
            )
            evidence = self.weights["copier/evidence_weight"] * functional.logsigmoid(log_odds)
            memory = {
                "scores": evidence + torch.where(counts > 0, counts.log(), novel_scores),
                "keys": self.apply_dense("copier/keys", self.apply_dropout(object_vectors, self.config.vector_dropout)),
                "repeats": torch.where(counts > 0, self.weights["copier/repeat_weight"], -100.0),
            }
        else:
            scaled_vectors = self.config.copy_scale * object_vectors / object_vectors.square().sum(-1, keepdim=True)
            memory = {
                "scores": log_odds.sigmoid().to(self.dtype),
                "mixing": (scaled_vectors + self.weights["copier/mixing"]) @ object_vectors.T,
                "offsets": (self.weights["counts"] == 0).expand_as(log_odds) * (-100.0 if self.training else 0.0),
            }
        zeros = gates.new_zeros(len(gates), self.config.state_width)
        return memory, (*update_lstm(gates, zeros), torch.zeros_like(log_odds[:, 0], dtype=torch.bool))

    def embed(self, tokens: Tensor) -> TensorTuple:
        """See `BaselineCaptioner.embed`."""
        vectors = self.apply_dropout(functional.embedding(tokens, self._word_vectors), self.config.vector_dropout)
        return self._compute_word_gates(vectors), self.apply_dense("word_pointer", vectors), tokens

    def _compute_word_gates(self, vectors: Tensor) -> Tensor:
        """Apply two consecutive dense layers. For many tokens, it is cheaper to multiply their kernels first."""
        width = vectors.shape[-1]
        if width >= self.config.word_width or vectors[..., 0].numel() < 4 * width:
            return self.apply_dense("input_gates", self.apply_dense("word", vectors))
        kernel = self.weights["word/kernel"] @ self.weights["input_gates/kernel"]
        bias = self.apply_dense("input_gates", self.weights["word/bias"][None])
        return torch.addmm(bias, vectors.flatten(0, -2), kernel).unflatten(0, vectors.shape[:-1])

    def recur(self, memory: Tensors, state: TensorTuple, word: TensorTuple) -> tuple[TensorTuple, TensorTuple, Tensors]:
        """See `BaselineCaptioner.recur`."""
        hidden, cell, is_mentioned = state
        word_gates, word_pointer, tokens = word
        hidden, cell = update_lstm(word_gates + self.apply_dense("state_gates", hidden), cell)
        if self._has_open_copy_layer:
            object_ids = FIRST_WORD_ID + torch.arange(self._object_count, device=cell.device)
            is_mentioned = is_mentioned | (tokens[..., None] == object_ids)
            context_scores = functional.logsigmoid(self.apply_dense("copier/query", hidden) @ memory["keys"].T)
            scores = memory["scores"] + context_scores + memory["repeats"] * is_mentioned
        else:
            gated_scores = memory["scores"] * self.apply_dense("copier/gate", hidden).sigmoid()
            scores = (gated_scores @ memory["mixing"]).float() + memory["offsets"]
        pointer = (word_pointer + self.apply_dense("state_pointer", hidden)).float()
        return (hidden, cell, is_mentioned), (hidden, pointer, scores), {"copying": pointer, "scores": scores}

    def readout(self, output: TensorTuple) -> Tensor:
        """Return `log((1 - p) softmax(logits) + p softmax(copy scores))`, where `p` is the copy probability."""
        hidden, pointer, scores = output
        hidden = self.apply_dropout(hidden, self.config.output_dropout)
        logits = self.apply_dense("generator", hidden) @ self._word_vectors.T
        objects = slice(FIRST_WORD_ID, FIRST_WORD_ID + self._object_count)
        if self.dropout_enabled and self.config.object_dropout:
            logits[..., objects].masked_fill_(torch.rand_like(pointer) < self.config.object_dropout, -1e9)
        log_probs = functional.log_softmax(logits, -1, dtype=torch.float32) + functional.logsigmoid(-pointer)
        copy_log_probs = functional.logsigmoid(pointer) + functional.log_softmax(scores, -1)
        log_probs[..., objects] = torch.logaddexp(log_probs[..., objects].clone(), copy_log_probs)
        return log_probs

    def compute_coverage_loss(self, extras: Tensors, mask: Tensor, tokens: Tensor, score_type: str) -> Tensor:
        """Return the sum of `-log sigmoid(sum_t p_t score_t(w))` over the objects `w` that each caption mentions."""
        scores = extras["scores"] if score_type == "raw" else extras["scores"].softmax(-1)
        coverage = (extras["copying"].sigmoid() * mask[..., None] * scores).sum(0)
        # All tokens after the object names scatter into one last column, which is then dropped.
        overflow_id = FIRST_WORD_ID + self._object_count
        is_mentioned = torch.zeros(*coverage.shape[:2], overflow_id + 1, dtype=torch.bool, device=coverage.device)
        is_mentioned = is_mentioned.scatter_(2, tokens.clamp(max=overflow_id), True)[..., FIRST_WORD_ID:-1]
        return (functional.softplus(-coverage) * is_mentioned).sum()
