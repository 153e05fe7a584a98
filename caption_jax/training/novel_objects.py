"""LSTM-P's task: captioning with a list of objects, a lexicon, an object learner and optional unpaired text."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from caption_jax.common.errors import UserError, format_names
from caption_jax.common.files import read_text
from caption_jax.data.held_out import find_mentions
from caption_jax.encoders import detr
from caption_jax.features import lexicon
from caption_jax.features.extraction import Extraction
from caption_jax.models.object_learners import Detections, NameMatches, ObjectClassifier, select_learner
from caption_jax.runtime.mesh import DeviceMesh
from caption_jax.text.object_names import create_name_joiner, find_frequent_nouns, normalize_object_names
from caption_jax.text.vocabulary import WordTokenizer, split_words
from caption_jax.training.captioning import StoredCaptioningTask, build_batch_source
from caption_jax.training.initialization import InitializationSource
from caption_jax.training.object_classifier import train_classifier

_ALL_CAPTIONS = "captions"


class NovelObjectTask(StoredCaptioningTask):
    """The `Task` of LSTM-P. Its warm-up epochs train on unpaired text, and its object learner is frozen.

    Args:
        config: The run's config.
        images: The training and validation records, with their features.
        mesh: The devices that train.
        initialization: The resumed run or parent model, whose objects and vocabulary are reused.

    Raises:
        UserError: If there are no object names, DETR has no class for one, or `objects.text` contains no words.
    """

    def __init__(
        self, config: ConfigDict, images: Extraction, mesh: DeviceMesh, initialization: InitializationSource
    ) -> None:
        self._initialization = initialization
        self._learner_class = select_learner(images.features.gather_batch([0]))
        self._unpaired_sentences = (
            _read_unpaired_sentences(config.objects.text, images) if initialization.count_warm_epochs(config) else []
        )
        super().__init__(config, images, mesh, initialization)
        self.frozen = (*self.frozen, "learner")
        if not self._unpaired_sentences:
            self.warm_epochs = 0
            return
        sentences = [self._encode_caption(words) for words in self._unpaired_sentences]
        row_size = config.captions_per_image
        rows = [sentences[offset : offset + row_size] for offset in range(0, len(sentences), row_size)]
        self.warm_batch_source = build_batch_source(
            config, rows, lambda indices: {"mask": np.ones((len(indices) // mesh.hosts.count, 1), bool)}, mesh
        )

    @cached_property
    def objects(self) -> list[str]:
        """The names of the objects that the model can copy, which are the first words of the vocabulary."""
        if resumed := self._initialization.resumed:
            return resumed.objects
        parent = self._initialization.parent
        held_out_names = normalize_object_names([item.name for item in self._held_out])
        configured_names = normalize_object_names(self._config.objects.names)
        names = [*(parent.objects if parent else ()), *held_out_names, *configured_names]
        if self._learner_class is Detections and (
            unknown := [name for name in names if detr.find_class_index(name) is None]
        ):
            raise UserError(
                f"DETR has no class for {format_names(unknown)}. Use COCO's categories, or set encoder=siglip."
            )
        if not (configured_names or parent):
            names += self._find_default_objects(names)
        if not names:
            raise UserError("No object names were found in the captions. List them with --set objects.names=A,B")
        return list(dict.fromkeys(names))

    @cached_property
    def _join_names(self) -> Callable[[Sequence[str]], list[str]]:
        """A function that merges the words of each multi-word object name into one token."""
        return create_name_joiner(self.objects)

    def _find_default_objects(self, selected_names: Sequence[str]) -> list[str]:
        if self._learner_class is Detections:
            selected_indices = {detr.find_class_index(name) for name in selected_names}
            return [name for name, index in detr.CLASSES.items() if index not in selected_indices]
        captions = [split_words(caption) for record in self._training.records for caption in record.captions]
        return find_frequent_nouns(captions)[: self._config.model.max_objects]

    def _build_vocabulary(
        self, captions: Sequence[Sequence[str]], initialization: InitializationSource
    ) -> WordTokenizer:
        sentences = [self._join_names(words) for words in (*captions, *self._unpaired_sentences)]
        return WordTokenizer([*self.objects, *super()._build_vocabulary(sentences, initialization).words])

    def _encode_caption(self, words: Sequence[str]) -> list[int]:
        return super()._encode_caption(self._join_names(words))

    def get_description_fields(self) -> dict[str, Any]:
        """Return the vocabulary and the objects, as fields of `ModelDescription`."""
        return super().get_description_fields() | {"objects": self.objects}

    def _build_preset_variables(self, tail: Mapping[str, Any]) -> dict[str, Any]:
        variables: dict[str, Any] = lexicon.build_word_table(self._config, self.vocabulary)
        variables["counts"] = self._token_counts[self.vocabulary.encode_words(self.objects)].astype(np.float32)
        if self._learner_class is Detections:
            variables["learner"] = {"classes": np.array([detr.find_class_index(name) for name in self.objects])}
        elif self._learner_class is NameMatches:
            pooled = self._training.features.gather_vectors("pooled")
            variables["learner"] = lexicon.build_name_matcher(self._config, self.objects, pooled)
        return {"lexicon": variables}

    def initialize_variables(self, tail: Mapping[str, Any], initialization: InitializationSource) -> dict[str, Any]:
        """Implement `Task.initialize_variables`, and train the object classifier if the model needs one."""
        variables = super().initialize_variables(tail, initialization)
        has_trained_weights = initialization.has_latest_checkpoint or initialization.parent is not None
        if self._learner_class is ObjectClassifier and self._config.model.copying and not has_trained_weights:
            initial = {collection: variables[collection]["learner"] for collection in ("params", "constants")}
            trained = train_classifier(
                initial, self._unfiltered_training.features, self._build_object_labels(), self._config, self._mesh
            )
            variables |= {
                collection: variables[collection] | {"learner": trained[collection]} for collection in initial
            }
        return variables

    def _build_object_labels(self) -> np.ndarray:
        """Return labels `[image, object]`. As in the paper, the learner also trains on the held-out images."""
        records = self._unfiltered_training.records
        columns = {name: column for column, name in enumerate(self.objects)}
        labels = np.zeros((len(records), len(columns)), bool)
        for row, record in zip(labels, records, strict=True):
            words = {word for caption in record.captions for word in self._join_names(split_words(caption))}
            row[[columns[word] for word in words if word in columns]] = True
        if self._held_out:
            held_out_columns = [columns[normalize_object_names([item.name])[0]] for item in self._held_out]
            labels[:, held_out_columns] = find_mentions(self._held_out, (record.captions for record in records))
        if not labels.any():
            raise UserError(f"No training caption mentions {format_names(self.objects)}. Check objects.names.")
        return labels


def _read_unpaired_sentences(source: str, images: Extraction) -> list[list[str]]:
    if source == _ALL_CAPTIONS:
        lines = [caption for record in images.select_split("train").records for caption in record.captions]
    else:
        lines = read_text(Path(source).expanduser()).splitlines() if source else []
    sentences = [words for words in map(split_words, lines) if words]
    if source and not sentences:
        raise UserError(f"objects.text ({source}) contains no words. Set it to a file with one sentence per line.")
    return sentences
