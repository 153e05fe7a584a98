"""Resumable extraction of the records' features into the feature store. Each image is encoded once."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from caption_jax.common import console
from caption_jax.common.errors import UserError
from caption_jax.common.prefetch import READER_THREAD_COUNT, prefetch_map
from caption_jax.data.images import BadImageError, ImageLike, capture_image_error, load_pixels
from caption_jax.data.records import Record
from caption_jax.encoders import Encoder
from caption_jax.features.feature_set import Arrays, FeatureSet, open_feature_set
from caption_jax.features.inputs import ImageFiles, InputLocator, Inputs, gather_results
from caption_jax.features.partition import select_own_keys
from caption_jax.features.store import FeatureStore
from caption_jax.runtime.hosts import SINGLE_HOST, HostGroup

# A shard is written when it reaches either limit.
_SHARD_IMAGES = 256
_SHARD_BYTES = 256 * 1024**2
_MAX_LISTED_FAILURES = 50


class FeatureSource(InputLocator, Protocol):
    """A producer of image features, such as an encoder or a set of precomputed feature files."""

    @property
    def origin(self) -> Mapping[str, Any]:
        """The metadata that determines the features of an image. It selects the feature store."""

    @property
    def array_names(self) -> set[str]:
        """The names of the arrays that the source produces for every image."""

    def compute_features(self, locations: Sequence[Any]) -> Iterator[Arrays | BadImageError]:
        """Compute the features of the inputs, in order.

        Args:
            locations: Elements of the result of `locate_inputs`.

        Yields:
            Each input's arrays, or the error that makes it unusable. `regions` is `[region, width]`.
        """


@dataclass
class ImageFeatureSource(ImageFiles):
    """A `FeatureSource` that runs an encoder on images.

    Attributes:
        encoder: The image encoder.
    """

    encoder: Encoder

    @property
    def origin(self) -> Mapping[str, Any]:
        """The encoder's identity and precision."""
        return {**self.encoder.identity, "precision": self.encoder.precision.name}

    @property
    def array_names(self) -> set[str]:
        """The names of the encoder's outputs."""
        return self.encoder.array_names

    def compute_features(self, locations: Sequence[ImageLike]) -> Iterator[Arrays | BadImageError]:
        """Implement `FeatureSource.compute_features`."""
        load_image = partial(capture_image_error, partial(load_pixels, size=self.encoder.image_size))
        images = prefetch_map(load_image, locations, READER_THREAD_COUNT, 4 * self.encoder.batch_size)
        yield from map_readable_images(self.encoder.encode_batches, images, self.encoder.batch_size)


def map_readable_images(
    function: Callable[[Iterator[list[Any]]], Iterator[Sequence[Arrays]]], images: Iterator[Any], batch_size: int
) -> Iterator[Arrays | BadImageError]:
    """Apply a batched function to the readable images of a stream, and pass errors through in order.

    Args:
        function: Maps a stream of non-empty batches to a stream of their per-image results.
        images: Images, with a `BadImageError` for each one that could not be read.
        batch_size: The maximum number of images in a batch.

    Yields:
        The result or the error of each element of `images`.
    """
    batches, input_batches = itertools.tee(itertools.batched(images, batch_size))
    readable_batches = ([image for image in batch if not isinstance(image, BadImageError)] for batch in input_batches)
    results = itertools.chain.from_iterable(function(filter(None, readable_batches)))
    for image in itertools.chain.from_iterable(batches):
        yield image if isinstance(image, BadImageError) else next(results)


@dataclass
class Extraction:
    """The result of `extract_features`.

    Attributes:
        records: The records whose images are usable.
        features: The stored features, in the order of `records`.
        failures: The error message of each unusable image, by image name.
    """

    records: list[Record]
    features: FeatureSet
    failures: dict[str, str]

    def select_split(self, name: str) -> "Extraction":
        """Select the records of one split.

        Args:
            name: The name of the split.

        Returns:
            Those records and their features, with `failures` unchanged.
        """
        return self.select_records([record.split == name for record in self.records])

    def select_records(self, mask: Sequence[bool]) -> "Extraction":
        """Select a subset of the records.

        Args:
            mask: Whether to select each record, `[record]`.

        Returns:
            Those records and their features, with `failures` unchanged.
        """
        indices = np.flatnonzero(mask)
        features = self.features.select_items(indices)
        return Extraction([self.records[index] for index in indices], features, self.failures)


def extract_features(
    source: FeatureSource,
    inputs: Inputs,
    array_names: Sequence[str],
    max_failures: int = 0,
    hosts: HostGroup = SINGLE_HOST,
) -> Extraction:
    """Compute and store the features that the feature store lacks for these records.

    Args:
        source: The producer of the features.
        inputs: The result of `identify_inputs` for the records whose features are required.
        array_names: The arrays to store. Names that the source does not produce are ignored.
        max_failures: The number of unusable images that may be skipped.
        hosts: The hosts that divide the work. All of them must call this function.

    Returns:
        The usable records, their features, and the errors of the skipped images.

    Raises:
        UserError: More than `max_failures` images are unusable, or more than half cannot be opened.
    """
    records, locations, keys, directory = inputs.records, inputs.locations, inputs.keys, inputs.directory
    failures = {index: key for index, key in enumerate(keys) if isinstance(key, BadImageError)}
    # If most images are missing, the directory is wrong. Fail before encoding the others.
    if len(failures) > len(records) // 2:
        raise _create_extraction_error(records, failures, directory)

    valid_keys = {index: key for index, key in enumerate(keys) if isinstance(key, str)}
    store = FeatureStore(source.origin)
    locations_by_key = {key: locations[index] for index, key in valid_keys.items()}
    store.verify_shards(own_keys := select_own_keys(locations_by_key, hosts))
    required_names = source.array_names.intersection(array_names)
    pending = {key: locations_by_key[key] for key in own_keys if required_names - store.get_array_names(key)}
    errors = populate_store(store, source, pending, array_names, "images", hosts)
    failures |= {index: errors[key] for index, key in valid_keys.items() if key in errors}
    if len(failures) > max_failures:
        raise _create_extraction_error(records, failures, directory)
    usable_indices = [index for index in valid_keys if index not in failures]
    return Extraction(
        [records[index] for index in usable_indices],
        open_feature_set(store, [valid_keys[index] for index in usable_indices], array_names, hosts),
        {records[index].image: str(error) for index, error in sorted(failures.items())},
    )


def populate_store(
    store: FeatureStore,
    source: Any,
    pending: Mapping[str, Any],
    array_names: Sequence[str],
    description: str,
    hosts: HostGroup = SINGLE_HOST,
) -> dict[str, BadImageError]:
    """Compute the features of the pending inputs and add them to a store.

    Args:
        store: The store to add to.
        source: An object with `origin` and `compute_features`, as in `FeatureSource`.
        pending: The argument of `compute_features` for each key that this host owns and lacks.
        array_names: The arrays to store.
        description: A plural noun for the inputs in the log message, such as "images".
        hosts: The hosts that divide the work. All of them must call this function.

    Returns:
        The error of each key that could not be stored, on any host.
    """
    errors = _compute_and_store_features(store, source, pending, array_names, description) if pending else []
    failures = {key: error for key, error in zip(pending, errors, strict=True) if error}
    return dict(zip(hosts.concatenate_shards(list(failures)), gather_results(hosts, failures.values()), strict=True))


def _compute_and_store_features(
    store: FeatureStore, source: Any, pending: Mapping[str, Any], array_names: Sequence[str], description: str
) -> list[BadImageError | None]:
    """Return the error of each pending input, or `None`. An interruption still writes the completed inputs."""
    errors: list[BadImageError | None] = []
    shard: dict[str, Arrays] = {}
    console.log_info(
        f"Extracting {source.origin['name']} features of {len(pending)} {description} into {store.directory}"
    )
    with console.show_progress("Extracting features", len(pending)) as advance:
        try:
            for key, result in zip(pending, source.compute_features(list(pending.values())), strict=True):
                advance()
                arrays = _select_finite_arrays(result, array_names)
                errors.append(arrays if isinstance(arrays, BadImageError) else None)
                if isinstance(arrays, BadImageError):
                    continue
                shard[key] = arrays
                estimated_bytes = len(shard) * sum(array.nbytes for array in arrays.values())
                if len(shard) >= _SHARD_IMAGES or estimated_bytes > _SHARD_BYTES:
                    full_shard, shard = shard, {}
                    store.add_shard(full_shard)
        finally:
            store.add_shard(shard)
    return errors


def _select_finite_arrays(arrays: Arrays | BadImageError, array_names: Sequence[str]) -> Arrays | BadImageError:
    """Return the named arrays, or an error if any of their values is not finite."""
    if isinstance(arrays, BadImageError):
        return arrays
    selected = {name: arrays[name] for name in array_names if name in arrays}
    if all(np.isfinite(array).all() for array in selected.values()):
        return selected
    return BadImageError("its features contain NaN, or a value beyond the float16 limit of 65,504")


def _create_extraction_error(
    records: Sequence[Record], failures: Mapping[int, BadImageError], directory: Path
) -> UserError:
    lines = [f"{len(failures)} of {len(records)} images cannot be used:"]
    lines += [f"  {records[index].image}: {error}" for index, error in sorted(failures.items())[:_MAX_LISTED_FAILURES]]
    if len(failures) > _MAX_LISTED_FAILURES:
        lines.append(f"  and {len(failures) - _MAX_LISTED_FAILURES} more, which `caption-jax inspect` lists")
    lines.append(f"Fix or remove them, or pass --images if they are not in {directory}.")
    return UserError("\n".join(lines))
