"""The copying layers of LSTM-P, which score the object names at each step."""

from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from caption_jax import ops
from caption_jax.models.layers import Dense
from caption_jax.models.noise import Noise

# A copy score that gives an object a negligible probability.
SUPPRESSED_SCORE = -100.0

_KEY_WIDTH = 64


class PaperCopying(nn.Module):
    """The copying layer of the paper. `o` holds the object learner's probabilities, and `e(w)` is a word vector.

        copy_t(w) = e(w) . M1 (o * sigmoid(M2 h_t))

    `M1` has one column and `M2` has one row per object, so the list of objects is fixed after training.

    Attributes:
        object_count: The number of objects.
        scale: The initial score of an object whose probability and gate are both 1.
    """

    object_count: int
    scale: float

    def setup(self) -> None:
        """Create `M2`."""
        self.gate = Dense(self.object_count, use_bias=False)

    @nn.compact
    def prepare_memory(
        self, vectors: Float[Array, "width object"], log_odds: Array, counts: Array, novel_prior: Any, noise: Noise
    ) -> dict[str, Array]:
        """As `OpenCopying.prepare_memory`, except that `novel_prior` applies only in training."""
        # M1 is the scaled name vectors plus a learned correction, because the column of a novel object receives
        # almost no gradient. This parameterization is not from the paper.
        name_vectors = vectors.T.astype(jnp.float32)
        correction = self.param("mixing", nn.initializers.zeros, name_vectors.shape)
        scaled_vectors = self.scale * name_vectors / (name_vectors**2).sum(-1, keepdims=True)
        mixing = ops.project_inputs(scaled_vectors + correction, vectors)
        offsets = jnp.where(counts > 0, jnp.zeros_like(log_odds), novel_prior if noise.training else 0)
        return {
            "scores": nn.sigmoid(log_odds)[:, None],
            "mixing": mixing.astype(vectors.dtype),
            "offsets": offsets[:, None],
        }

    def __call__(self, memory: Any, hidden: Array, mentioned: Array) -> Float[Array, "image caption object"]:
        """Compute `copy_t`.

        Args:
            memory: The result of `prepare_memory`.
            hidden: `[image, caption, width]`, the state `h_t`.
            mentioned: Ignored. `OpenCopying` uses it.

        Returns:
            `[image, caption, object]`.
        """
        gated_scores = memory["scores"] * nn.sigmoid(self.gate(hidden))
        return ops.project_inputs(gated_scores, memory["mixing"]) + memory["offsets"]


class OpenCopying(nn.Module):
    """A copying layer without per-object parameters, which accepts new names after training. It is not in the paper.

    Like `PaperCopying`, it multiplies the object learner's probability `o_w` by a gate, but it does so in log space:

        copy_t(w) = a log o_w + log count_w + log sigmoid(Lin(h_t) . Lin(Drop(e(w)))) + r mentioned_t(w)

    `a` and `r` are learned scalars. For a novel object, `novel_prior` replaces `log count_w`, and `SUPPRESSED_SCORE`
    replaces `r`, so that the object is copied at most once.

    Attributes:
        vector_dropout: The dropout rate on the word vectors `e(w)`.
    """

    vector_dropout: float

    def setup(self) -> None:
        """Create the two projections and the scalars `a` and `r`."""
        self.keys, self.query = Dense(_KEY_WIDTH), Dense(_KEY_WIDTH)
        self.evidence_weight = self.param("evidence_weight", nn.initializers.constant(0.5), ())
        self.repeat_weight = self.param("repeat_weight", nn.initializers.constant(-3.0), ())

    def prepare_memory(
        self, vectors: Float[Array, "width object"], log_odds: Array, counts: Array, novel_prior: Any, noise: Noise
    ) -> dict[str, Array]:
        """Compute the terms that do not depend on the state.

        Args:
            vectors: `[width, object]`, the word vectors of the object names.
            log_odds: `[image, object]`, from the object learner.
            counts: `[object]`, the count of each object in the training captions. It is 0 for a novel object.
            novel_prior: A scalar or `[image, object]`, the log-prior of novel objects.
            noise: The source of dropout masks.

        Returns:
            The `memory` argument of `__call__`.
        """
        keys = self.keys(noise.dropout(vectors.T, self.vector_dropout, "names"))
        # A novel object is never a target, so it has no count, and its repetition penalty cannot be learned.
        scores = self.evidence_weight * nn.log_sigmoid(log_odds) + jnp.where(counts > 0, jnp.log(counts), novel_prior)
        repeat_penalties = jnp.where(counts > 0, self.repeat_weight, SUPPRESSED_SCORE)
        return {"scores": scores[:, None], "keys": keys.T.astype(vectors.dtype), "repeats": repeat_penalties}

    def __call__(self, memory: Any, hidden: Array, mentioned: Array) -> Float[Array, "image caption object"]:
        """Compute `copy_t`.

        Args:
            memory: The result of `prepare_memory`.
            hidden: `[image, caption, width]`, the state `h_t`.
            mentioned: `[image, caption, object]`, 1 for objects that the caption already contains and 0 for the others.

        Returns:
            `[image, caption, object]`.
        """
        relevance = nn.log_sigmoid(ops.project_inputs(self.query(hidden), memory["keys"]))
        return memory["scores"] + relevance + memory["repeats"] * mentioned
