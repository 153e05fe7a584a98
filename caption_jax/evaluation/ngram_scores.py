"""BLEU, CIDEr and ROUGE-L, with the definitions and the results of pycocoevalcap, for corpora of any size."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

Tokens = Sequence[str]

_MAX_ORDER = 4
_CIDER_SIGMA = 6.0
_ROUGE_BETA = 1.2


class ImageStatistics(NamedTuple):
    """The values of each image, from which the corpus scores follow.

    Attributes:
        matches: The clipped number of the candidate's n-grams that a reference has, `[image, order]`.
        lengths: The number of the candidate's tokens, `[image]`.
        reference_lengths: The length of the reference that is closest in length, `[image]`.
        cider: CIDEr-D, from 0 to 10, `[image]`.
        rouge: ROUGE-L, from 0 to 1, `[image]`.
    """

    matches: Float[np.ndarray, "image order"]
    lengths: Int[np.ndarray, " image"]
    reference_lengths: Int[np.ndarray, " image"]
    cider: Float[np.ndarray, " image"]
    rouge: Float[np.ndarray, " image"]

    @property
    def bleu_counts(self) -> Float[np.ndarray, "image 10"]:
        """The matches and the n-gram counts of each order, the length and the reference length."""
        ngram_counts = np.maximum(self.lengths[:, None] - np.arange(_MAX_ORDER), 0)
        return np.column_stack([self.matches, ngram_counts, self.lengths, self.reference_lengths])


def compute_bleu(totals: Float[np.ndarray, "*batch 10"]) -> Float[np.ndarray, "*batch order"]:
    """Return BLEU-1 to BLEU-4, from 0 to 1, of sums of `bleu_counts`, with pycocoevalcap's smoothing constants."""
    matches, ngram_counts, length, reference_length = np.split(totals, [_MAX_ORDER, -2, -1], -1)
    precisions, length_ratio = (matches + 1e-15) / (ngram_counts + 1e-9), (length + 1e-15) / (reference_length + 1e-9)
    return precisions.cumprod(-1) ** (1 / np.arange(1, _MAX_ORDER + 1)) * np.exp(np.minimum(0, 1 - 1 / length_ratio))


def _iterate_ngram_counts(
    captions: Sequence[Tokens], lengths: Int[np.ndarray, " caption"]
) -> Iterator[tuple[Int[np.ndarray, " entry"], Int[np.ndarray, " entry"], Int[np.ndarray, " entry"]]]:
    """For each order, yield the n-gram id, the caption and the count of each entry, sorted by the first two."""
    token_ids: defaultdict[str, int] = defaultdict(itertools.count().__next__)
    tokens = np.fromiter(map(token_ids.__getitem__, itertools.chain.from_iterable(captions)), np.int32, lengths.sum())
    caption_indices = np.repeat(np.arange(len(captions), dtype=np.int32), lengths)
    caption_ends = lengths.cumsum()
    starts, ngrams = np.arange(len(tokens)), tokens.astype(np.int64)
    for offset in range(_MAX_ORDER):
        if offset:
            is_complete = starts + offset < caption_ends[caption_indices[starts]]
            starts = starts[is_complete]
            ngrams = np.unique(ngrams[is_complete] * len(token_ids) + tokens[starts + offset], return_inverse=True)[1]
        entries, counts = np.unique(ngrams * len(captions) + caption_indices[starts], return_counts=True)
        entry_ngrams, entry_captions = (array.astype(np.int32) for array in np.divmod(entries, len(captions)))
        del entries
        yield entry_ngrams, entry_captions, counts.astype(np.int32)


def _compute_rouge(candidate: Tokens, references: Sequence[Tokens]) -> float:
    """Find the longest common subsequences with the bit-vector algorithm of Crochemore et al. (2001)."""
    # pycocoevalcap splits an empty caption into one empty token.
    candidate = candidate or [""]
    masks: dict[str, int] = {}
    for position, token in enumerate(candidate):
        masks[token] = masks.get(token, 0) | 1 << position
    all_positions = (1 << len(candidate)) - 1
    longest, recall = 0, 0.0
    for reference in references:
        unmatched = all_positions
        for mask in filter(None, map(masks.get, reference or [""])):
            matched = unmatched & mask
            unmatched = (unmatched + matched) | (unmatched - matched)
        length = len(candidate) - (unmatched & all_positions).bit_count()
        longest, recall = max(longest, length), max(recall, length / (len(reference) or 1))
    precision = longest / len(candidate)
    return (1 + _ROUGE_BETA**2) * precision * recall / (recall + _ROUGE_BETA**2 * precision) if longest else 0.0


def compute_image_statistics(candidates: Sequence[Tokens], references: Sequence[Sequence[Tokens]]) -> ImageStatistics:
    """Compare each candidate with its references. CIDEr's document frequencies are those of `references`.

    Args:
        candidates: The tokens of one caption per image.
        references: The tokens of each image's references, of which it must have at least one.

    Returns:
        The statistics of each image.
    """
    image_count = len(candidates)
    # Each image's candidate is followed by its references.
    captions = [
        tokens for candidate, others in zip(candidates, references, strict=True) for tokens in (candidate, *others)
    ]
    lengths = np.fromiter(map(len, captions), np.int64, len(captions))
    reference_counts = np.fromiter(map(len, references), np.int64, image_count)
    candidate_indices = (reference_counts + 1).cumsum() - reference_counts - 1
    image_indices = np.repeat(np.arange(image_count, dtype=np.int32), reference_counts + 1)
    own_candidates = candidate_indices[image_indices]
    is_reference = own_candidates != np.arange(len(captions))

    matches, similarities = np.zeros((image_count, _MAX_ORDER)), np.zeros(len(captions))
    for order, (ngrams, caption_indices, counts) in enumerate(_iterate_ngram_counts(captions, lengths)):
        if not len(ngrams):
            break
        # A group has the entries of one n-gram in one image. The candidate's entry, if there is one, comes first.
        images = image_indices[caption_indices]
        starts = np.flatnonzero(np.r_[True, (ngrams[1:] != ngrams[:-1]) | (images[1:] != images[:-1])])
        entry_counts = counts * is_reference[caption_indices]
        max_counts = np.maximum.reduceat(entry_counts, starts)
        candidate_counts = counts[starts] - entry_counts[starts]
        matches[:, order] = np.bincount(images[starts], np.minimum(candidate_counts, max_counts), image_count)

        frequencies = np.bincount(ngrams[starts], max_counts > 0)
        weights = (np.log(image_count / np.maximum(frequencies, 1)) ** 2)[ngrams] * counts
        norms = np.sqrt(np.bincount(caption_indices, weights * counts, len(captions)))
        weights *= np.minimum(np.repeat(candidate_counts, np.diff(starts, append=len(ngrams))), entry_counts)
        norm_products = norms * norms[own_candidates]
        similarities += np.bincount(caption_indices, weights, len(captions)) / np.where(norm_products, norm_products, 1)
        del images, starts, entry_counts, max_counts, candidate_counts, frequencies, weights

    # pycocoevalcap's length penalty counts bigrams.
    bigram_counts = np.maximum(lengths - 1, 0)
    penalties = np.exp(-((bigram_counts - bigram_counts[own_candidates]) ** 2) / (2 * _CIDER_SIGMA**2))
    cider = 10 * np.bincount(image_indices, similarities * penalties) / _MAX_ORDER / reference_counts

    # Of two references that are equally close in length, BLEU takes the shorter.
    base = lengths.max() + 1
    ranks = np.where(is_reference, np.abs(lengths - lengths[own_candidates]), base) * base + lengths
    reference_lengths = np.minimum.reduceat(ranks, candidate_indices) % base
    rouge = np.fromiter(map(_compute_rouge, candidates, references), float, image_count)
    return ImageStatistics(matches, lengths[candidate_indices], reference_lengths, cider, rouge)
