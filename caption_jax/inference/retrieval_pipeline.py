"""Image search and caption ranking with a trained CAMERA model or an ensemble."""

import itertools
import os
import reprlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from jaxtyping import Float

from caption_jax.common import console
from caption_jax.common.errors import UserError, format_names
from caption_jax.common.files import PathLike
from caption_jax.config.builders import needs_boxes
from caption_jax.data.digests import hash_files_cached
from caption_jax.data.image_files import expand_directories
from caption_jax.data.images import BadImageError, ImageLike, format_image_label
from caption_jax.data.records import Record
from caption_jax.data.validation import MAX_CAPTION_CHARACTERS
from caption_jax.evaluation.retrieval import Embeddings, Ranks, compute_ranks, compute_retrieval_scores
from caption_jax.features.feature_set import FeatureSet, stack_features
from caption_jax.inference.embedder import Embedder, round_up_length
from caption_jax.inference.image_index import ARRAY_NAMES, ImageIndex
from caption_jax.inference.loaded_model import LoadedModel
from caption_jax.inference.results import Hit, Hits
from caption_jax.runtime.hosts import SINGLE_HOST, HostGroup
from caption_jax.runtime.mesh import DeviceMesh
from caption_jax.runtime.precision import resolve_precision


class _ModelRunner:
    """One model with its embedder, device variables and image index."""

    def __init__(self, model: LoadedModel) -> None:
        self.model = model
        self.embedder = Embedder(model.module, resolve_precision(model.config.precision), DeviceMesh())
        self.device_variables = self.embedder.place_variables(model.variables)

    @cached_property
    def index(self) -> ImageIndex:
        return ImageIndex(self.model, self.embedder, self.device_variables)

    def embed_texts(self, texts: Sequence[str]) -> Float[np.ndarray, "text width"]:
        for text in texts:
            if not (isinstance(text, str) and text.strip() and len(text) <= MAX_CAPTION_CHARACTERS):
                raise UserError(
                    f"Each text must be a non-blank string with from 1 to {MAX_CAPTION_CHARACTERS:,} characters, "
                    f"not {reprlib.repr(text)}."
                )
        encoder = self.model.text_source.encoder
        if overlong := encoder.find_overlong_texts(texts):
            text, token_count = overlong[0]
            raise UserError(
                f"The text that starts with {text[:40]!r} has {token_count:,} tokens, but {self.model.directory.path} "
                f"was trained with text_length={encoder.length}. Shorten it to at most {encoder.length} tokens."
            )
        vectors = []
        for text_batch in itertools.batched(texts, self.embedder.batch_size):
            states = list(self.model.text_source.compute_features(text_batch))
            batch = stack_features(states, round_up_length(max(len(arrays["regions"]) for arrays in states)))
            vectors.append(self.embedder.embed_text_batch(self.device_variables, batch))
        return np.concatenate(vectors)

    def score_views(self, keys: Sequence[str], query: Float[np.ndarray, " width"]) -> Float[np.ndarray, "image view"]:
        store = self.index.store
        return np.stack([store.read_arrays(key, ["views"])["views"].astype(np.float32) @ query for key in keys])

    def embed_gallery(self, records: Sequence[Record], images: FeatureSet, hosts: HostGroup) -> Embeddings:
        if needs_boxes(self.model.config) and not images.has_array("boxes"):
            raise UserError(
                f"{self.model.directory.path} requires boxes, but these region features have none. Add the box files."
            )
        texts = self.model.text_source.extract_features(
            [caption for record in records for caption in record.captions], hosts=hosts
        )
        return Embeddings(
            self.embedder.embed_images(self.device_variables, images),
            self.embedder.embed_texts(self.device_variables, texts),
        )


class RetrievalPipeline:
    """A CAMERA model or an ensemble of them, as returned by `caption_jax.load`.

    Args:
        models: The loaded models. An ensemble averages their scores.
    """

    def __init__(self, models: list[LoadedModel]) -> None:
        self.models = models
        self._runners = [_ModelRunner(model) for model in models]

    def search(self, text: str, images: PathLike | Sequence[PathLike], top: int = 10) -> Hits:
        """Find the images that best match a text.

        Embeddings are cached on disk, so only new or changed images are encoded. Unreadable images are skipped with
        a warning.

        Args:
            text: The query, of at most `text_length` tokens.
            images: An image file, a directory, or a sequence of either.
            top: The maximum number of results.

        Returns:
            The results in descending order of score.

        Raises:
            UserError: `text` is blank or too long, `top` is below 1, a path does not exist, or no image is readable.
        """
        if top < 1:
            raise UserError(f"top must be at least 1, not {top}.")
        queries = [runner.embed_texts([text])[0] for runner in self._runners]
        paths, keys = self._index_images([images] if isinstance(images, str | os.PathLike) else images)
        view_scores = [runner.score_views(keys, query) for runner, query in zip(self._runners, queries, strict=True)]
        scores = np.mean([model_scores.max(1) for model_scores in view_scores], axis=0)
        hits = Hits()
        for row in np.argsort(-scores, kind="stable")[:top]:
            view = int(view_scores[0][row].argmax())
            arrays = self._runners[0].index.store.read_arrays(keys[row], ARRAY_NAMES)
            weights = arrays["weights"][view].astype(np.float32)
            hits.append(Hit(paths[row], float(scores[row]), view, weights, arrays.get("boxes")))
        return hits

    def _index_images(self, image_paths: Sequence[PathLike]) -> tuple[list[Path], list[str]]:
        """Add the images to every model's index, and return the paths and keys of the readable ones."""
        roots = [Path(path).expanduser() for path in image_paths]
        if missing := [root for root in roots if not root.exists()]:
            raise UserError(
                f"These paths in images do not exist: {format_names(missing)}. Pass image files or directories."
            )
        paths: list[Any] = expand_directories(roots)
        keys = dict(zip(paths, hash_files_cached(paths, [str(root.absolute()) for root in roots]), strict=True))
        for runner in self._runners:
            errors = runner.index.add_images({key: path for path, key in keys.items() if isinstance(key, str)})
            keys = {path: errors.get(key, key) if isinstance(key, str) else key for path, key in keys.items()}
        usable = {path: key for path, key in keys.items() if isinstance(key, str)}
        failures = format_names((f"{path} ({key})" for path, key in keys.items() if path not in usable), 50)
        if not usable:
            raise UserError(f"There is no readable image to search: {failures or 'images is empty'}. Check the paths.")
        if failures:
            console.log_warning(f"Searching without these images, which cannot be read: {failures}")
        return list(usable), list(usable.values())

    def rank(self, image: ImageLike, captions: Sequence[str]) -> list[tuple[str, float]]:
        """Rank captions by their similarity to an image.

        Args:
            image: A path, a PIL image or an array.
            captions: The candidates, each of at most `text_length` tokens.

        Returns:
            (caption, score) pairs in descending order of score.

        Raises:
            UserError: The image is unreadable, or a caption is blank or too long.
        """
        captions = [captions] if isinstance(captions, str) else list(captions)
        if not captions:
            return []
        model_scores = []
        for runner in self._runners:
            text_embeddings = runner.embed_texts(captions)
            [arrays] = runner.model.image_source.compute_features([image])
            if isinstance(arrays, BadImageError):
                raise UserError(f"{format_image_label(image)} cannot be read: {arrays}")
            model_scores.append((runner.index.embed_images([arrays])[0]["views"] @ text_embeddings.T).max(0))
        return sorted(zip(captions, np.mean(model_scores, axis=0).tolist(), strict=True), key=lambda pair: -pair[1])

    def _embed_galleries(
        self, records: Sequence[Record], features: Sequence[FeatureSet], hosts: HostGroup
    ) -> list[Embeddings]:
        return [
            runner.embed_gallery(records, feature_set, hosts)
            for runner, feature_set in zip(self._runners, features, strict=True)
        ]

    def compute_recall(
        self, records: Sequence[Record], features: Sequence[FeatureSet], folds: int, hosts: HostGroup = SINGLE_HOST
    ) -> dict[str, Any]:
        """Compute the retrieval metrics of a set of captioned images.

        Args:
            records: The images and their captions.
            features: Each model's features of `records`.
            folds: The number of equal, consecutive subsets that are ranked separately.
            hosts: The hosts that divide the work. All of them must call this method.

        Returns:
            The metrics by name, as `caption_jax.evaluate` returns them.

        Raises:
            UserError: `folds` does not divide the image count, or a model requires boxes that the features lack.
        """
        return compute_retrieval_scores(
            self._embed_galleries(records, features, hosts), [len(record.captions) for record in records], folds
        )

    def compute_ranks(self, records: Sequence[Record], features: Sequence[FeatureSet]) -> Ranks:
        """Compute the rank of the correct match for each image and each caption.

        Args:
            records: The images and their captions.
            features: Each model's features of `records`.

        Returns:
            The zero-based ranks in both retrieval directions.

        Raises:
            UserError: A model requires boxes that the features lack.
        """
        image_indices = np.repeat(np.arange(len(records)), [len(record.captions) for record in records])
        return compute_ranks(self._embed_galleries(records, features, SINGLE_HOST), image_indices)

    def describe(self, *arguments: Any, **options: Any) -> NoReturn:
        """Raise `UserError`, because only a `CaptionPipeline` generates captions."""
        raise UserError(
            f"{self.models[0].directory.path} is a camera model, which does not generate captions. "
            "Use `search` or `rank`."
        )

    caption = write_captions = describe
