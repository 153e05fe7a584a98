"""CAMERA's objective: a bidirectional ranking loss over the global batch, plus a penalty on overlapping views."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Key

from caption_jax import ops
from caption_jax.data.batches import PairBatch
from caption_jax.models import CAMERA, Noise
from caption_jax.models.camera import compute_best_view_scores
from caption_jax.ops import cast_features, cast_kernels
from caption_jax.training.objective_base import Metrics, Objective, Total, create_static_field


def compute_view_overlap(logits: Float[Array, "image region view"]) -> Float[Array, " image"]:
    """Compute the diversity penalty of CAMERA (Qu et al., ACM Multimedia 2020).

    The penalty is `||S^T S - I||_F^2`, where the columns of S are the views' logits, normalized to unit length.

    Args:
        logits: The summarization logits before the softmax, `[image, region, view]`.

    Returns:
        The penalties, `[image]`.
    """
    columns = ops.normalize_l2(logits, axis=1)
    return ((ops.contract_arrays("irv,irw->ivw", columns, columns) - jnp.eye(logits.shape[-1])) ** 2).sum((1, 2))


class Ranking(Objective):
    """The ranking loss of CAMERA (Qu et al., ACM Multimedia 2020), averaged over image-text pairs.

    For a matching pair (i, t), with the hardest negatives:

        s(i, t) = max_k <view_k(i), embedding(t)>
        loss = max_t' relu(margin + s(i, t') - s(i, t)) + max_i' relu(margin + s(i', t) - s(i, t))
               + diversity * view_overlap(i)

    Captions of the same image are never negatives for each other.

    Attributes:
        module: The model. If it has an `axis_name`, negatives come from all devices on that axis.
        precision: The compute dtype.
        negatives: `"hardest"` as above, `"all"` for the mean over negatives instead of the maximum, or `"softmax"` for
            a contrastive cross-entropy.
        margin: The margin of the triplet losses.
        temperature: The temperature of the softmax loss.
        diversity: The weight of `compute_view_overlap`.
    """

    module: CAMERA = create_static_field()
    precision: Any = create_static_field(jnp.float32)
    negatives: str = create_static_field("hardest")
    margin: float = create_static_field(0.2)
    temperature: float = create_static_field(0.05)
    diversity: float = create_static_field(0.01)

    @property
    def has_large_matrices(self) -> bool:
        """True, because no layer is recurrent."""
        return True

    def _gather_shards(self, tree: Any) -> Any:
        axis = self.module.axis_name
        return lax.all_gather(tree, axis, tiled=True) if axis and lax.axis_size(axis) > 1 else tree

    def _compute_query_losses(
        self,
        positive_scores: Float[Array, "query answer"],
        scores: Float[Array, "query other"],
        is_negative: Bool[Array, "query other"],
    ) -> Float[Array, "query answer"]:
        scores = jnp.where(is_negative, scores, ops.MASKED_SCORE)
        if self.negatives == "softmax":
            log_negative_sum = jax.nn.logsumexp(scores / self.temperature, -1, keepdims=True)
            return jax.nn.softplus(log_negative_sum - positive_scores / self.temperature)
        if self.negatives == "hardest":
            return jax.nn.relu(self.margin + scores.max(-1, keepdims=True) - positive_scores)
        violations = jax.nn.relu(self.margin + scores[:, None] - positive_scores[..., None])
        return violations.sum(-1) / jnp.maximum(is_negative.sum(-1, keepdims=True), 1)

    def compute_pair_losses(
        self,
        views: Float[Array, "image view width"],
        texts: Float[Array, "image caption width"],
        image_ids: Int[Array, " image"],
        mask: Bool[Array, "image caption"],
    ) -> Float[Array, "image caption"]:
        """Compute each pair's loss against the negative texts plus its loss against the negative images.

        Args:
            views: Image embeddings, `[image, view, width]`.
            texts: Text embeddings, `[image, caption, width]`.
            image_ids: Ids that are equal for rows of the same image, `[image]`.
            mask: False at padding, `[image, caption]`.

        Returns:
            The losses, `[image, caption]`, with 0 at padding.
        """
        positive_scores = ops.contract_arrays("ivw,icw->icv", views, texts).max(-1)
        texts = texts.reshape(mask.size, -1)
        # Padding has the id -1, and is never a negative.
        row_ids = jnp.where(mask.any(1), image_ids, -1)
        text_ids = jnp.where(mask, image_ids[:, None], -1).ravel()
        all_views, all_texts, all_row_ids, all_text_ids = self._gather_shards((views, texts, row_ids, text_ids))
        is_negative_text = (all_text_ids >= 0) & (all_text_ids != row_ids[:, None])
        is_negative_image = (all_row_ids >= 0) & (all_row_ids != text_ids[:, None])
        image_scores = compute_best_view_scores(views, all_texts)
        text_scores = image_scores if len(all_views) == len(views) else compute_best_view_scores(all_views, texts)
        image_losses = self._compute_query_losses(positive_scores, image_scores, is_negative_text)
        text_losses = self._compute_query_losses(positive_scores.reshape(-1, 1), text_scores.T, is_negative_image)
        return jnp.where(mask, image_losses + text_losses.reshape(mask.shape), 0)

    def __call__(self, variables: Any, batch: PairBatch, key: Key[Array, ""], state: Any) -> tuple[Total, Metrics]:
        """Implement `Objective.__call__`. The metrics include the updated batch statistics."""
        noise = Noise(key, training=True)
        mask = batch.texts["mask"].any(-1)
        flat_texts = {name: array.reshape(mask.size, *array.shape[2:]) for name, array in batch.texts.items()}

        def run_tower(method: str, features: Any, **options: Any) -> tuple[Any, dict[str, Array]]:
            def embed_features(variables: Any, features: Any) -> Any:
                arguments = cast_kernels(variables, self.precision), cast_features(features, self.precision), noise
                return self.module.apply(*arguments, method=method, mutable="batch_stats", **options)

            return (jax.checkpoint(embed_features) if self.rematerialize else embed_features)(variables, features)

        (views, logits), statistics = run_tower("embed_images", batch.images)
        variables = variables | statistics
        texts, statistics = run_tower("embed_texts", flat_texts, capacity=batch.capacity)
        losses = self.compute_pair_losses(views, texts.reshape(*mask.shape, -1), batch.image_ids, mask)
        ranking = Total(losses.sum(), mask.sum())
        metrics = {path: Total(leaf, 1) for path, leaf in traverse_util.flatten_dict(statistics, sep="/").items()}
        if not self.module.views:
            return ranking, metrics | {"loss": ranking}
        overlap = Total((compute_view_overlap(logits) * mask.sum(1)).sum(), ranking.count)
        loss = Total(ranking.total + self.diversity * overlap.total, ranking.count)
        return loss, metrics | {"loss": ranking, "view_overlap": overlap}
