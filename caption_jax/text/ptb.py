"""Penn Treebank tokenization as in the official COCO scorer, without Java.

That scorer runs Stanford's PTB tokenizer, converts to lowercase and removes punctuation. This module differs in one
respect: in scripts that are written without spaces, each character is a token. Otherwise an entire sentence would be
one token, and would never match a reference.
"""

import functools
import itertools
import re
import unicodedata

import regex

# The characters of scripts that are written without spaces.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\u30fc]"

_LETTER = rf"[[\p{{L}}\p{{M}}\u200c\u200d]--{UNSPACED}]"
_ALPHANUMERIC = rf"[{_LETTER}\p{{Nd}}]"
_WORD_END = rf"(?!{_ALPHANUMERIC})"
_ABBREVIATIONS = (
    "mrs?|ms|drs?|prof|sen|rep|lt|col|gen|gov|rev|sgt|capt|ste?|ave|mt|ft|vs|jr|sr|bros|blvd|rd|esq|"
    "inc|cos?|corp|ltd|dept|univ|assn|bldg|sq|etc|jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov|dec"
)
_CLITIC = rf"(?:n't|'(?:s|m|d|re|ve|ll)){_WORD_END}"
_WORD_PART = rf"(?:[dol]'(?={_ALPHANUMERIC}{{2}}))?{_ALPHANUMERIC}+"

# As in any lexer, the longest match wins.
_TOKEN = regex.compile(
    "|".join(
        [
            rf"{UNSPACED}\p{{M}}*",
            rf"{_WORD_PART}(?:[-_]{_WORD_PART})*",
            rf"{_WORD_PART}(?:-{_LETTER}+){{0,2}}(?:/{_WORD_PART}(?:-{_LETTER}+){{0,2}}){{1,2}}",
            rf"{_LETTER}{_ALPHANUMERIC}*(?:[.!?]{_LETTER}{_ALPHANUMERIC}*)+",
            r"[a-z0-9][a-z0-9.,]{0,30}(?:-[a-z0-9]+)+",
            r"[-+]?(?:\d*(?:[.:,]\d+)+|\d+)",
            rf"[a-z](?:\.[a-z])+\.|[a-z]\.(?=\s(?!(?-i:A|An|The|There|This|It|He|She|They)\s))|(?:{_ABBREVIATIONS})\.",
            r"(?:no|fig)\.(?=\s?\d)",
            rf"{_CLITIC}|'n'|'(?:n|em|till?|cause|[2-9]0s){_WORD_END}|y'(?={_LETTER})",
            rf"{_LETTER}+[aeiouy]'[aeiou]{_LETTER}*",
            r"(?-i:[A-Z]+(?:[&+][A-Z]+)+)",
            rf"[#@]{_LETTER}+|[\w.]{{1,64}}@\w+(?:\.\w+)+|</?[a-z]+>",
            r"[?!]+|\*+|\S",
        ]
    ),
    regex.VERSION1 | regex.IGNORECASE | regex.POSIX,
)
# Only an initial, `no.` and `fig.` depend on the text after the following space.
_SEGMENT = re.compile(r"(?:\S*(?<![A-Za-z]{4})\.\s+)*+\S*")
_PLAIN_WORD = re.compile(rf"(?!(?:[a-z]|{_ABBREVIATIONS})\.)([a-z]+)[.,]?", re.IGNORECASE | re.ASCII)
_CONTRACTION = regex.compile(r"\b(?:(can)(not)|(gon|wan)(na)|(got)(ta)|(lem|gim)(me))\b(?!-)", regex.IGNORECASE)
_NEGATION = regex.compile(rf"(?<=[a-z])(?=n't{_WORD_END})", regex.VERSION1 | regex.IGNORECASE)
_IGNORED_TOKEN = regex.compile(
    r"[-'`\".?!,:;\p{Pi}\p{Pf}\p{Pd}\p{C}\u2026\u3001\u3002\uff01\uff0c\uff1f\ufe0f\U00010000-\U0001ffff]"
)

BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_TOKEN_REPLACEMENTS = BRACKETS | {"£": "#", "€": "$", "¢": "cents", "½": "1/2", "¼": "1/4", "¾": "3/4"}


def tokenize_caption(caption: str) -> list[str]:
    """Tokenize a caption for scoring.

    Args:
        caption: The raw text.

    Returns:
        Lowercase tokens without punctuation. Brackets become PTB tokens such as `-lrb-`.
    """
    text = caption.strip()
    segments = _SEGMENT.findall(text) if "." in text[:-1] else text.split()
    return list(itertools.chain.from_iterable(map(_tokenize_segment, segments)))


@functools.lru_cache(2**17)
def _tokenize_segment(segment: str) -> tuple[str, ...]:
    """Run the lexer. Most segments are single words, so a corpus needs it once per distinct word."""
    if (word := _PLAIN_WORD.fullmatch(segment)) and not _CONTRACTION.match(segment):
        return (word[1].lower(),)
    text = unicodedata.normalize("NFC", segment).replace("\u2019", "'").replace("&amp;", "&")
    text = _CONTRACTION.sub(lambda match: " ".join(filter(None, match.groups())), text)
    tokens = _TOKEN.findall(_NEGATION.sub(" ", text) + " ")
    return tuple(
        _TOKEN_REPLACEMENTS.get(token, token.lower()) for token in tokens if not _IGNORED_TOKEN.fullmatch(token)
    )
