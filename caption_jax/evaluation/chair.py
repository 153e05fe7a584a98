"""CHAIR (Rohrbach et al., EMNLP 2018), the rate at which captions mention objects that are not in the image."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from caption_jax.common.errors import UserError, format_names
from caption_jax.common.files import read_json
from caption_jax.data.held_out import pluralize_noun
from caption_jax.data.identity import normalize_id, split_path
from caption_jax.data.records import Record
from caption_jax.evaluation.chair_words import PHRASE_MEANINGS, SYNONYMS
from caption_jax.text.ptb import tokenize_caption

_IRREGULAR_ENDINGS = {"man": "men", "child": "children", "mouse": "mice", "goose": "geese", "knife": "knives"}
_IRREGULAR_ENDINGS |= {"calf": "calves", "thief": "thieves", "ox": "oxen", "bus": "busses", "o": "oes"}


def _list_forms(name: str) -> list[str]:
    irregular = [name.removesuffix(end) + plural for end, plural in _IRREGULAR_ENDINGS.items() if name.endswith(end)]
    return [name, pluralize_noun(name), *irregular]


class ChairScorer:
    """Scores the captions of a fixed list of images.

    Args:
        records: The images with their references.
        instance_paths: COCO instance annotation files that together list all of the images.

    Raises:
        UserError: A file is not an instance annotation file, or an image is in none of them.
    """

    def __init__(self, records: Sequence[Record], instance_paths: Iterable[Path]) -> None:
        annotated: dict[str, set[str]] = {}
        categories: set[str] = set()
        for path in instance_paths:
            categories |= _read_instances(path, annotated)
        meanings = {word.replace("_", " "): name for name, words in SYNONYMS.items() for word in words.split()}
        meanings |= {name: name for name in (*SYNONYMS, *categories)}
        meanings |= {phrase: meanings.get(word, "") for phrase, word in PHRASE_MEANINGS.items()}
        self._categories = {form: name for phrase, name in meanings.items() for form in _list_forms(phrase)}
        keys = [(normalize_id(record.id), split_path(record.image)[-1]) for record in records]
        if missing := [
            record.id for record, pair in zip(records, keys, strict=True) if annotated.keys().isdisjoint(pair)
        ]:
            raise UserError(f"The instance annotations lack these images: {format_names(missing)}. Check --instances.")
        self._true_objects = [
            annotated.get(name, annotated.get(image_id, set())).union(*map(self.find_objects, record.captions))
            for record, (image_id, name) in zip(records, keys, strict=True)
        ]

    def find_objects(self, caption: str) -> list[str]:
        """Return the category of each mention in a caption, in order. A phrase of two words takes precedence."""
        words, mentions, index = tokenize_caption(caption), [], 0
        while index < len(words):
            phrase = " ".join(words[index : index + 2])
            is_phrase = phrase in self._categories
            mentions.append(phrase if is_phrase else words[index])
            index += 1 + is_phrase
        has_toilet = any(mention.startswith("toilet") for mention in mentions)
        kept = (mention for mention in mentions if not (has_toilet and mention in ("seat", "seats")))
        return list(filter(None, map(self._categories.get, kept)))

    def compute_scores(self, captions: Sequence[str]) -> dict[str, float | None]:
        """Return the percentages of captions (`CHAIRs`) and of mentions (`CHAIRi`) that have a false object."""
        flags = [
            [name not in true_objects for name in self.find_objects(caption)]
            for caption, true_objects in zip(captions, self._true_objects, strict=True)
        ]
        mention_count = sum(map(len, flags))
        return {
            "CHAIRs": 100 * sum(map(any, flags)) / len(flags),
            "CHAIRi": 100 * sum(map(sum, flags)) / mention_count if mention_count else None,
        }


def _read_instances(path: Path, annotated: dict[str, set[str]]) -> set[str]:
    """Add each image's categories to `annotated`, by id and by file name, and return all category names."""
    content = read_json(path)
    try:
        names = {category["id"]: category["name"].lower() for category in content["categories"]}
        objects = defaultdict(set)
        for annotation in content["annotations"]:
            objects[annotation["image_id"]].add(names[annotation["category_id"]])
        for image in content["images"]:
            annotated[normalize_id(image["id"])] = annotated[image.get("file_name", "")] = objects[image["id"]]
    except (LookupError, TypeError, AttributeError):
        raise UserError(f"{path} is not a COCO instance annotation file, such as instances_val2014.json.") from None
    return set(names.values())
