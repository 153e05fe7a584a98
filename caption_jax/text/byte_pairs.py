"""Learns a byte-level BPE vocabulary (Sennrich et al., ACL 2016). tokenizers 1.x has no trainer."""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import regex

from caption_jax.text.subwords import normalize_caption

# The `ByteLevel` pre-tokenizer splits text with this pattern, and then maps each byte to a printable character.
_WORD = regex.compile(r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+")
_PRINTABLE_BYTES = frozenset([*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)])
_SPARE_CODE_POINTS = itertools.count(256)
_ALPHABET = [chr(byte if byte in _PRINTABLE_BYTES else next(_SPARE_CODE_POINTS)) for byte in range(256)]
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
# Longer runs of letters, as in scripts without spaces, are counted in parts, which bounds the cost of a merge.
_MAX_WORD_LENGTH = 32

Pair = tuple[str, str]


def _merge_pair(symbols: list[str], pair: Pair) -> list[str]:
    # The alphabet has no space, so spaces can delimit the symbols.
    delimited = f" {'  '.join(symbols)} "
    return delimited.replace(f" {pair[0]}  {pair[1]} ", f" {pair[0]}{pair[1]} ").split()


def learn_byte_pairs(captions: Iterable[str], min_count: int, max_size: int) -> dict[str, Any]:
    """Repeatedly merge the most frequent pair of adjacent tokens. Ties are broken alphabetically.

    Args:
        captions: The raw training captions.
        min_count: The minimum number of occurrences of a merged pair.
        max_size: The vocabulary size at which to stop. The 256 single bytes are always included.

    Returns:
        The contents of a `tokenizer.json`.
    """
    word_counts = Counter(
        word[start : start + _MAX_WORD_LENGTH]
        for caption in captions
        for word in _WORD.findall(normalize_caption(caption))
        for start in range(0, len(word), _MAX_WORD_LENGTH)
    )
    words = {word: [_ALPHABET[byte] for byte in word.encode()] for word in word_counts}
    pair_counts: Counter[Pair] = Counter()
    containing_words: dict[Pair, set[str]] = defaultdict(set)
    heap: list[tuple[int, Pair]] = []

    def count_pairs(selected_words: Iterable[str], sign: int) -> set[Pair]:
        changed_pairs = set()
        for word in selected_words:
            for pair in itertools.pairwise(words[word]):
                pair_counts[pair] += sign * word_counts[word]
                containing_words[pair].add(word)
                changed_pairs.add(pair)
        return changed_pairs

    def push_pairs(pairs: Iterable[Pair]) -> None:
        for pair in pairs:
            if pair_counts[pair] >= max(min_count, 1):
                heapq.heappush(heap, (-pair_counts[pair], pair))

    push_pairs(count_pairs(words, 1))
    vocab = {symbol: index for index, symbol in enumerate(_ALPHABET)}
    merges = []
    while heap and len(vocab) < max_size:
        negative_count, pair = heapq.heappop(heap)
        # An entry is stale if its pair's count has changed since it was pushed.
        if -negative_count != pair_counts[pair]:
            continue
        merges.append(list(pair))
        vocab.setdefault("".join(pair), len(vocab))
        affected_words = list(containing_words[pair])
        changed_pairs = count_pairs(affected_words, -1)
        words |= {word: _merge_pair(words[word], pair) for word in affected_words}
        push_pairs(changed_pairs | count_pairs(affected_words, 1))
    model = {"type": "BPE", "vocab": vocab, "merges": merges}
    return {"version": "1.0", "pre_tokenizer": _BYTE_LEVEL, "decoder": _BYTE_LEVEL, "model": model}
