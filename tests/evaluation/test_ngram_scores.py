"""Compares BLEU, CIDEr and ROUGE-L with pycocoevalcap."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from caption_jax.evaluation.ngram_scores import compute_bleu, compute_image_statistics

TOKENS = st.lists(st.sampled_from("abcd"), max_size=9) | st.lists(st.sampled_from("ab"), min_size=65, max_size=70)


@settings(max_examples=100)
@given(st.lists(st.tuples(TOKENS, st.lists(TOKENS, min_size=1, max_size=4)), min_size=1, max_size=5))
def test_scores_equal_those_of_pycocoevalcap(images):
    # pycocoevalcap fails if no reference has a token.
    images = [*images, (["e"], [["e", "a"]])]
    statistics = compute_image_statistics(*zip(*images, strict=True))
    references = {index: list(map(" ".join, captions)) for index, (_, captions) in enumerate(images)}
    candidates = {index: [" ".join(tokens)] for index, (tokens, _) in enumerate(images)}
    assert compute_bleu(statistics.bleu_counts.sum(0)).tolist() == pytest.approx(
        Bleu(4).compute_score(references, candidates, verbose=0)[0]
    )
    assert statistics.cider == pytest.approx(Cider().compute_score(references, candidates)[1])
    assert statistics.rouge == pytest.approx(Rouge().compute_score(references, candidates)[1])


def test_corpus_without_tokens_scores_zero():
    statistics = compute_image_statistics([[], []], [[[]], [[]]])
    assert compute_bleu(statistics.bleu_counts.sum(0)).tolist() == [0] * 4 and statistics.cider.tolist() == [0, 0]
