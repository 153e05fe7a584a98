"""The sub-word tokenizer with the installed tokenizers version. `.ci/run` runs this file with both 1.x and 0.2x."""

import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caption_jax import UserError
from caption_jax.text.byte_pairs import learn_byte_pairs
from caption_jax.text.subwords import SubwordTokenizer

CORPUS = ["A dog runs on the grass.", "Two dogs run, and a Dog sits.", "The girl's dog isn't running!"] * 2
TOKENIZER = SubwordTokenizer(learn_byte_pairs(CORPUS, 2, 300))
WORDS = st.text(st.characters(categories=["L", "N", "S"]), min_size=1, max_size=6) | st.sampled_from(CORPUS[2].split())
quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)


@quick
@given(st.lists(WORDS, min_size=1, max_size=6))
def test_any_text_round_trips_and_spans_spell_its_words(words):
    tokens = TOKENIZER.encode_text("  ".join(words))
    padded = [*tokens, TOKENIZER.special_tokens.eos_id, TOKENIZER.special_tokens.pad_id]
    assert TOKENIZER.decode_tokens(padded) == " ".join(words)
    spans = TOKENIZER.get_word_spans(padded)
    assert [word for word, _ in spans] == [TOKENIZER.decode_tokens(padded[span]) for _, span in spans] == words


def merge_naively(words, min_count):
    while counts := Counter(pair for word in words for pair in itertools.pairwise(word)):
        best = min(counts, key=lambda pair: (-counts[pair], pair))
        if counts[best] < min_count:
            return
        yield list(best)
        for word in words:
            for index in range(len(word)):
                if tuple(word[index : index + 2]) == best:
                    word[index : index + 2] = ["".join(best)]


@quick
@given(st.lists(st.text("abc", min_size=1, max_size=7), min_size=1, max_size=12), st.integers(1, 3))
def test_merges_equal_those_of_recounting_after_every_merge(words, min_count):
    expected = list(merge_naively([["Ġ", *word] for word in words], min_count))
    assert learn_byte_pairs([" ".join(words)], min_count, 1000)["model"]["merges"] == expected


def test_vocabulary_has_the_requested_size_and_frequent_words_are_one_token():
    assert SubwordTokenizer(learn_byte_pairs(CORPUS, 1, 260)).vocab_size == 262
    assert len(TOKENIZER.encode_text("dog")) == 1


def test_pretokenized_caption_equals_the_ordinary_one():
    assert TOKENIZER.encode_text("The girl 's dog is n't running , no .") == TOKENIZER.encode_text(
        "The girl's dog isn't running, no."
    )
    assert TOKENIZER.decode_tokens(TOKENIZER.encode_text("a .5 inch nail")) == "a .5 inch nail"


def test_control_token_in_a_caption_stays_text():
    definition = learn_byte_pairs(CORPUS, 2, 270) | {"added_tokens": [{"id": 270, "content": "<end>"}]}
    tokenizer = SubwordTokenizer(definition, "Answer:", "<end>")
    assert tokenizer.special_tokens.eos_id == 270
    assert tokenizer.decode_tokens([tokenizer.special_tokens.bos_id]) == ":"
    assert tokenizer.decode_tokens(tokenizer.encode_text("a <end> b")) == "a <end> b"


def test_spellings_cover_other_segmentations_and_capitalizations():
    spellings = TOKENIZER.list_spellings("dog")
    assert {TOKENIZER.decode_tokens(tokens) for tokens in spellings} == {"dog", "Dog", "DOG"}
    assert {1, 4} <= {len(tokens) for tokens in spellings if TOKENIZER.decode_tokens(tokens) == "dog"}


@pytest.mark.parametrize("definition", [{}, {"model": {"type": "BPE"}}, ["a"]])
def test_invalid_definition_is_rejected(definition):
    with pytest.raises(UserError, match=r"tokenizer\.json is invalid"):
        SubwordTokenizer(definition)
