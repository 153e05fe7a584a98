"""The held-out object protocol: parses object lists, detects mentions and selects the records to exclude."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import regex

from caption_jax.common.errors import UserError, format_names
from caption_jax.data.records import Record
from caption_jax.text.ptb import UNSPACED

_PUNCTUATION = regex.compile(r"[^\p{L}\p{M}\p{N}\s]")
_UNSPACED = regex.compile(rf"({UNSPACED}\p{{M}}*)")


def _normalize_text(text: str, punctuation_replacement: str = "") -> str:
    """Lowercase `text` and surround each word with spaces, so that substring search matches whole words."""
    words = _UNSPACED.sub(r" \1 ", _PUNCTUATION.sub(punctuation_replacement, text.lower())).split()
    return f" {' '.join(words)} "


def _list_spellings(texts: Iterable[str]) -> list[str]:
    """Normalize each text twice: with punctuation deleted, and with punctuation as a word separator."""
    return [_normalize_text(text, replacement) for text in texts for replacement in ("", " ")]


def pluralize_noun(name: str) -> str:
    """Return the regular English plural of a noun."""
    if regex.search("[^aeiou]y$", name):
        return f"{name[:-1]}ies"
    return f"{name}es" if regex.search("(s|x|z|ch|sh)$", name) else f"{name}s"


@dataclass(frozen=True)
class HeldOutObject:
    """An object whose captions are excluded from training.

    Attributes:
        forms: The lowercase words or phrases that count as a mention of the object.
    """

    forms: tuple[str, ...]

    @property
    def name(self) -> str:
        """The canonical name, which is the first form."""
        return self.forms[0]


def parse_held_out_objects(entries: Iterable[str]) -> list[HeldOutObject]:
    """Parse the entries of the `held_out` setting.

    Args:
        entries: One string per object. A single form, such as `horse`, also matches its regular plural. A list of
            forms, such as `couch/couches/sofa`, matches exactly those forms.

    Returns:
        One object per entry, in order.

    Raises:
        UserError: A form contains no word, or two entries have the same name.
    """
    objects = []
    for entry in entries:
        forms = [" ".join(form.lower().split()) for form in entry.split("/")]
        if any(_normalize_text(form).isspace() for form in forms):
            raise UserError(
                f"The held-out object {entry!r} has a form with no word. "
                "Separate non-empty forms with slashes, as in couch/couches/sofa."
            )
        objects.append(HeldOutObject((*forms, pluralize_noun(forms[0])) if len(forms) == 1 else tuple(forms)))
    names = [item.name for item in objects]
    if duplicates := sorted({name for name in names if names.count(name) > 1}):
        raise UserError(f"held_out lists these objects twice: {format_names(duplicates)}. List each object once.")
    return objects


def find_mentions(objects: Sequence[HeldOutObject], image_captions: Iterable[Sequence[str]]) -> list[list[bool]]:
    """Test which objects the captions of each image mention.

    A mention is one of the object's forms, as whole words. As in the held-out COCO scorer, punctuation is deleted
    first, so "pizza-box" does not mention "pizza".

    Args:
        objects: The objects to search for.
        image_captions: The captions of each image.

    Returns:
        Whether any caption of the image mentions the object, indexed `[image][object]`.
    """
    forms = [[_normalize_text(form) for form in item.forms] for item in objects]
    texts = ("\n".join(map(_normalize_text, captions)) for captions in image_captions)
    return [[any(form in text for form in object_forms) for object_forms in forms] for text in texts]


def find_excluded_records(objects: Sequence[HeldOutObject], records: Sequence[Record]) -> list[bool]:
    """Test which records must be excluded from caption training.

    This matches more than `find_mentions`: "horse's", "horse-drawn" and the regular plural of any form also count.

    Args:
        objects: The held-out objects.
        records: The training records.

    Returns:
        For each record, whether a caption mentions an object or the record has `is_withheld` set.
    """
    if not objects:
        return [record.is_withheld for record in records]
    forms = {form for item in objects for form in item.forms}
    spellings = set(_list_spellings([*forms, *map(pluralize_noun, forms)]))
    texts = ("\n".join(_list_spellings(record.captions)) for record in records)
    return [
        record.is_withheld or any(spelling in text for spelling in spellings)
        for record, text in zip(records, texts, strict=True)
    ]
