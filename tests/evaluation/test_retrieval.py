"""Tests of retrieval ranks and recall against a brute-force ranking."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from caption_jax import UserError
from caption_jax.evaluation.retrieval import Embeddings, compute_ranks, compute_retrieval_scores


def create_integer_embeddings(generator, image_count, text_count):
    """Return small integer embeddings, whose scores are exact and often tied."""
    shapes = [(image_count, 2, 3), (text_count, 3)]
    return Embeddings(*(generator.integers(-1, 2, shape).astype(np.float32) for shape in shapes))


@given(st.lists(st.sampled_from([1, 5, 7]), min_size=3, max_size=9), st.integers(0, 1000), st.sampled_from([1, 2]))
def test_ranks_match_a_sort_that_puts_negatives_first_among_ties(caption_counts, seed, model_count):
    generator = np.random.default_rng(seed)
    image_indices = generator.permutation(np.repeat(np.arange(len(caption_counts)), caption_counts))
    gallery = [
        create_integer_embeddings(generator, len(caption_counts), len(image_indices)) for _ in range(model_count)
    ]
    scores = sum(np.einsum("ivw,tw->ivt", *embeddings).max(1) for embeddings in gallery)

    def compute_expected_rank(scores, positive_mask):
        return [is_positive for _, is_positive in sorted(zip(-scores, positive_mask, strict=True))].index(True)

    ranks = compute_ranks(gallery, image_indices, tile_shape=(2, 3))
    assert ranks.image_ranks.tolist() == [
        compute_expected_rank(row, image_indices == image) for image, row in enumerate(scores)
    ]
    is_match = image_indices[:, None] == np.arange(len(caption_counts))
    assert ranks.text_ranks.tolist() == list(map(compute_expected_rank, scores.T, is_match))


@pytest.mark.parametrize(("image_count", "width"), [(7, 8), (7, 40), (200, 1168)])
def test_identical_captions_and_identical_images_tie_exactly(image_count, width):
    generator, image_indices = np.random.default_rng(0), np.arange(3 * image_count) // 3
    views = generator.standard_normal((image_count, 12, width), np.float32)
    texts = generator.standard_normal((3 * image_count, width), np.float32)
    same_texts, same_views = texts[np.zeros_like(image_indices)], views[np.zeros(image_count, int)]
    assert set(compute_ranks([Embeddings(views, same_texts)], image_indices).image_ranks) == {3 * image_count - 3}
    assert set(compute_ranks([Embeddings(same_views, texts)], image_indices).text_ranks) == {image_count - 1}


def test_recalls_and_median_ranks_are_computed_per_fold():
    # Each of four images has one caption. Images 0 and 2 have equal embeddings, as do 1 and 3.
    vectors = np.eye(2, dtype=np.float32)[[0, 1, 0, 1]]
    gallery = [Embeddings(vectors[:, None], vectors)]
    unfolded, folded = (compute_retrieval_scores(gallery, [1] * 4, folds) for folds in (1, 2))
    assert (unfolded["i2t_R@1"], unfolded["t2i_R@5"], unfolded["t2i_median_rank"], unfolded["rsum"]) == (0, 100, 2, 400)
    assert (folded["images"], folded["gallery"], folded["i2t_median_rank"], folded["rsum"]) == (4, 2, 1, 600)
    with pytest.raises(UserError, match="3 equal folds"):
        compute_retrieval_scores(gallery, [1] * 4, 3)


@pytest.mark.parametrize("value", [0.5, np.nan])
def test_collapsed_embeddings_score_zero_and_log_a_warning(value, capsys):
    gallery = Embeddings(np.full((12, 2, 4), value, np.float32), np.full((24, 4), value, np.float32))
    assert compute_retrieval_scores([gallery], [2] * 12)["rsum"] == 0
    assert "collapsed" in capsys.readouterr().err
