"""Captions images with a trained model or an ensemble."""

import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from PIL import Image

from caption_jax.common.errors import UserError, format_names
from caption_jax.common.files import PathLike, hash_json
from caption_jax.common.prefetch import run_in_background
from caption_jax.config.loader import load_config
from caption_jax.data.embedded import EmbeddedImage
from caption_jax.data.image_files import expand_directories
from caption_jax.data.images import BadImageError, ImageLike, format_image_label
from caption_jax.data.shards.dataset import find_image_shards, list_shard_images
from caption_jax.data.shards.shard import Shard
from caption_jax.decoding import Hypotheses
from caption_jax.decoding.options import DecodeOptions
from caption_jax.features.feature_set import Arrays, stack_features
from caption_jax.inference import caption_files
from caption_jax.inference.batch_decoder import BatchDecoder, split_hypotheses
from caption_jax.inference.bulk_job import BulkJob
from caption_jax.inference.loaded_model import LoadedModel
from caption_jax.inference.results import CaptionResult
from caption_jax.runtime.mesh import DeviceMesh
from caption_jax.runtime.precision import is_cpu_backend, resolve_precision
from caption_jax.text.object_names import correct_articles
from caption_jax.text.special_tokens import FIRST_WORD_ID
from caption_jax.text.vocabulary import join_words


@dataclass
class CaptionPipeline:
    """A captioner or an ensemble of captioners, as returned by `caption_jax.load`.

    Construction raises `UserError` if the models have different vocabularies.

    Attributes:
        models: The loaded models. An ensemble averages their word probabilities.
        vocabulary: The vocabulary that the models share.
    """

    models: list[LoadedModel]
    _decoders: dict[tuple[DecodeOptions, bool], BatchDecoder] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        self.vocabulary = self.models[0].vocabulary
        vocabularies = [(model.vocabulary.serialize_vocabulary(), model.module.special_tokens) for model in self.models]
        if any(vocabulary != vocabularies[0] for vocabulary in vocabularies):
            raise UserError(
                f"The models of an ensemble must have the same vocabulary, but those of "
                f"{format_names([model.directory.path for model in self.models])} differ. "
                "Train them on the same captions."
            )

    def build_options(self, **options: Any) -> DecodeOptions:
        """Build decoding options from the first model's `decode` config.

        Args:
            **options: Overrides of `decode` keys, such as `beam=3`. A value of `None` is ignored.

        Returns:
            The validated options.

        Raises:
            UserError: A key or value is invalid.
        """
        overrides = {f"decode.{name}": value for name, value in options.items() if value is not None}
        return DecodeOptions(**load_config(self.models[0].config, overrides).decode)

    def get_decoder(self, options: DecodeOptions, with_extras: bool = False) -> BatchDecoder:
        """Return a decoder for the models, creating and caching it on first use.

        Args:
            options: The decoding options.
            with_extras: Whether the hypotheses include per-token extras, such as attention weights.

        Returns:
            A decoder that runs on all local devices.
        """
        if (options, with_extras) not in self._decoders:
            modules = [model.module for model in self.models]
            precisions = [resolve_precision(model.config.precision) for model in self.models]
            decoder = BatchDecoder(modules, precisions, options, DeviceMesh(), with_extras, self.vocabulary)
            self._decoders[options, with_extras] = decoder
        return self._decoders[options, with_extras]

    def caption(self, images: ImageLike | Sequence[ImageLike], **options: Any) -> Any:
        """Caption images.

        Args:
            images: An image, a directory, shards, or a sequence of those. An image is a path, a PIL image, a uint8
                array, or a float array with values from 0 to 1.
            **options: Overrides of the config's `decode` keys, such as `beam=3`.

        Returns:
            One caption for a single image, and otherwise a list of captions.

        Raises:
            UserError: An image is unreadable, an option is invalid, or the model requires precomputed features.
        """
        results = list(self.describe(images, attention_maps=False, **options))
        if failures := [f"{format_image_label(result.image)} ({result.error})" for result in results if result.error]:
            raise UserError(f"These images cannot be read: {format_names(failures, 50)}. Fix or remove them.")
        if _is_single_image(images) and results and results[0].image is images:
            return results[0].caption
        return [result.caption for result in results]

    def describe(
        self, images: ImageLike | Sequence[ImageLike], attention_maps: bool = True, **options: Any
    ) -> Iterator[CaptionResult]:
        """Caption images, and return the scores, alternative captions and attention weights too.

        Args:
            images: An image, a directory, shards, or a sequence of those, as in `caption`.
            attention_maps: Whether the results include attention weights and the other per-word values.
            **options: Overrides of the config's `decode` keys, such as `n_best=3`.

        Yields:
            The result of each image, in order. The result of an unreadable image has `error` set.

        Raises:
            UserError: An option is invalid, or the model requires precomputed features.
        """
        inputs = [image for source in _list_sources(images) for image in _expand_source(source)]
        decoder = self.get_decoder(self.build_options(**options), attention_maps)
        yield from self._generate_results(dict(enumerate(inputs)), decoder, decoder.runner.get_batch_size(len(inputs)))

    def _generate_results(
        self, images: Mapping[int, ImageLike], decoder: BatchDecoder, batch_size: int
    ) -> Iterator[CaptionResult]:
        """Caption images by position. A position fixes the batch and the row, and so the random samples."""
        device_variables = self._device_variables
        encoded = zip(images, self._encode_images(list(images.values())), strict=True)
        for batch_index, group in itertools.groupby(encoded, lambda pair: pair[0] // batch_size):
            batch = dict(group)
            rows = {index % batch_size: item for index, item in batch.items() if not isinstance(item, BadImageError)}
            if rows:
                hypotheses = decoder(device_variables.result(), self._stack_batch(rows, batch_size), batch_index)
                decoded = split_hypotheses(hypotheses, max(rows) + 1)
            for index, arrays in batch.items():
                if isinstance(arrays, BadImageError):
                    yield CaptionResult(images[index], error=str(arrays))
                else:
                    yield self._build_result(images[index], arrays[0], decoded[index % batch_size])

    def write_captions(
        self, images: PathLike | Sequence[PathLike], out: PathLike | None = None, sidecar: bool = False, **options: Any
    ) -> int:
        """Caption many images, and write each result as it is generated. Repeat the call to resume.

        Args:
            images: An image file, a directory, shards, or a sequence of those.
            out: A `.jsonl` file, a `.csv` file, or a `.json` file in COCO's results format.
            sidecar: Whether to write a `.txt` file beside each image that has none.
            **options: Overrides of the config's `decode` keys, such as `beam=3`.

        Returns:
            The number of images that this call captioned.

        Raises:
            UserError: `out` has other content or cannot be written, or an option is invalid. Unreadable images are
                reported after all others have been written.
        """
        inputs = [images] if isinstance(images, str | os.PathLike) else list(images)
        if not (out or sidecar) or not all(isinstance(path, str | os.PathLike) for path in inputs):
            raise UserError("write_captions needs the paths of images, and either out or sidecar=True.")
        files, shards = _separate_shards(inputs)
        if shards and sidecar:
            raise UserError("An image in a shard cannot have a sidecar file. Use --out instead.")
        paths = expand_directories(Path(path).expanduser() for path in files)
        decode_options = self.build_options(**options)
        decoder, image_count = self.get_decoder(decode_options), sys.maxsize if shards else len(set(paths))
        # On a CPU, the encoder takes many seconds for a large batch, during which nothing would be written.
        batch_size = decoder.runner.get_batch_size(min(image_count, 8) if is_cpu_backend() else image_count)
        with ExitStack() as stack:
            writer = None
            if out:
                path = caption_files.check_caption_path(out)
                settings = self._describe_settings(decode_options, path, paths)
                writer = stack.enter_context(caption_files.open_caption_file(path, settings))
            job = BulkJob(
                partial(self._generate_results, decoder=decoder, batch_size=batch_size), batch_size, writer, sidecar
            )
            job.caption_images(paths, "Captioning")
            for number, shard in enumerate(shards, 1):
                job.caption_images(list_shard_images(shard), f"Shard {number}/{len(shards)}")
        if job.failures:
            raise UserError(
                f"All images are captioned except these, which cannot be read: {format_names(job.failures, 50)}."
            )
        return job.caption_count

    def _describe_settings(self, options: DecodeOptions, out: Path, images: Iterable[Path]) -> dict[str, Any]:
        """Return what must stay the same for a file of captions to be continued."""
        changed_options = {
            name: value for name, value in vars(options).items() if value != getattr(DecodeOptions, name)
        }
        has_relative_names = not all(path.is_absolute() for path in images)
        return {
            "model": hash_json([[model.compute_digest(), model.description.encoder] for model in self.models]),
            "decode setting": hash_json(changed_options),
            "working directory": os.path.relpath(Path.cwd(), out.parent) if has_relative_names else None,
        }

    def search(self, *arguments: Any, **options: Any) -> NoReturn:
        """Raise `UserError`, because only a `RetrievalPipeline` supports search."""
        raise UserError(
            f"{self.models[0].directory.path} is a captioner, which does not support search. "
            "Train a model with the camera config."
        )

    @cached_property
    def _device_variables(self) -> Future[Any]:
        """The decoders' variables, which are transferred while the encoder loads."""
        decoder = self.get_decoder(self.build_options())
        return run_in_background(lambda: decoder.place_variables([model.all_variables for model in self.models]))

    def _encode_images(self, images: Sequence[ImageLike]) -> Iterator[list[Arrays] | BadImageError]:
        """Yield each image's features for each model. An encoder that several models share runs once."""
        origins = [repr(model.image_source.origin) for model in self.models]
        sources = {origin: model.image_source for origin, model in zip(origins, self.models, strict=True)}
        for results in zip(*(source.compute_features(images) for source in sources.values()), strict=True):
            by_origin: dict[str, Any] = dict(zip(sources, results, strict=True))
            failure = next((result for result in results if isinstance(result, BadImageError)), None)
            yield failure or [by_origin[origin] for origin in origins]

    def _stack_batch(self, rows: Mapping[int, Sequence[Arrays]], batch_size: int) -> list[Arrays]:
        """Build one batch for each model. The rows without an image are copies of the first image."""
        padded = [rows.get(row) or rows[min(rows)] for row in range(batch_size)]
        return [
            stack_features(
                [
                    {name: arrays[name] for name in model.module.feature_names if name in arrays}
                    for arrays in model_features
                ],
                len(model_features[0]["regions"]),
            )
            for model, model_features in zip(self.models, zip(*padded, strict=True), strict=True)
        ]

    def _build_result(self, image: ImageLike, arrays: Arrays, hypotheses: Hypotheses) -> CaptionResult:
        rows, added_objects = hypotheses.tokens.tolist(), self.models[0].added_objects
        spans = [self.vocabulary.get_word_spans(tokens) for tokens in rows]
        words = [correct_articles([word for word, _ in row], added_objects) for row in spans]
        captions = list(map(join_words, words) if added_objects else map(self.vocabulary.decode_tokens, rows))
        extras: dict[str, Any] = {name: _average_spans(array[0], spans[0]) for name, array in hypotheses.extras.items()}
        return CaptionResult(
            image,
            caption=captions[0],
            words=words[0],
            n_best=[pair for pair in zip(captions, hypotheses.scores.tolist(), strict=True) if pair[1] > -np.inf],
            attention=extras.get("attention"),
            channel_attention=extras.get("channel_attention"),
            boxes=arrays.get("boxes"),
            pointer=extras.get("pointer"),
            copied=_flag_copied_words(hypotheses.tokens[0], extras["copied_share"])
            if "copied_share" in extras
            else None,
        )


def _average_spans(values: Any, spans: Sequence[tuple[str, slice]]) -> np.ndarray:
    """Average per-token `values` over the tokens of each word."""
    return np.reshape([values[span].mean(0) for _, span in spans], (len(spans), *values.shape[1:]))


def _flag_copied_words(tokens: Any, copy_fractions: np.ndarray) -> list[bool]:
    """Return, for each word, whether the copying layer contributed more than half of its probability."""
    object_indices = tokens - FIRST_WORD_ID
    return [
        bool(index < len(fractions) and fractions[index] > 0.5)
        for index, fractions in zip(object_indices, copy_fractions, strict=False)
    ]


def _list_sources(images: Any) -> Iterable[Any]:
    return [images] if _is_single_image(images) else images


def _expand_source(source: Any) -> list[Any]:
    """Return the images of a directory or of shards, or else the argument itself."""
    shards = find_image_shards(source)
    return [image for shard in shards for image in list_shard_images(shard)] if shards else expand_directories([source])


def _separate_shards(sources: Iterable[PathLike]) -> tuple[list[PathLike], list[Shard]]:
    """Return the sources that are image files or directories of them, and the distinct shards of the others."""
    pairs = [(source, find_image_shards(source)) for source in sources]
    shards = {shard.path: shard for _, source_shards in pairs for shard in source_shards}
    return [source for source, source_shards in pairs if not source_shards], list(shards.values())


def _is_single_image(images: Any) -> bool:
    return isinstance(images, str | os.PathLike | Image.Image | EmbeddedImage) or getattr(images, "ndim", 4) != 4
