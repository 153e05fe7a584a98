"""Locates the image or the precomputed features of each record, and identifies it by its contents."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from caption_jax.common import console
from caption_jax.common.files import hash_json
from caption_jax.data.digests import hash_files_cached
from caption_jax.data.embedded import EmbeddedImage
from caption_jax.data.image_resolution import resolve_images
from caption_jax.data.images import BadImageError, get_content_digest
from caption_jax.data.records import Record
from caption_jax.runtime.hosts import SINGLE_HOST, HostGroup


class InputLocator(Protocol):
    """Finds and hashes inputs, without computing their features."""

    def locate_inputs(self, records: Sequence[Record], directory: Path) -> Sequence[Any]:
        """Locate the input of each record.

        Args:
            records: The records to locate.
            directory: The location of the images or the feature files.

        Returns:
            One location for each record.
        """

    def compute_keys(self, locations: Sequence[Any], directory: Path) -> Sequence[str | BadImageError]:
        """Hash the contents of inputs.

        Args:
            locations: Elements of the result of `locate_inputs`.
            directory: As for `locate_inputs`.

        Returns:
            Each input's key in the feature store, or the error that prevents reading it.
        """


class ImageFiles:
    """The `InputLocator` of image files, and of images in shards."""

    def locate_inputs(self, records: Sequence[Record], directory: Path) -> Sequence[Any]:
        """Implement `InputLocator.locate_inputs`."""
        return resolve_images(records, directory)

    def compute_keys(self, locations: Sequence[Any], directory: Path) -> Sequence[str | BadImageError]:
        """Implement `InputLocator.compute_keys`."""
        if locations and isinstance(locations[0], EmbeddedImage):
            return [image.key for image in locations]
        return hash_files_cached(locations, str(directory))


@dataclass
class Inputs:
    """The located inputs of records.

    Attributes:
        records: The records.
        locations: The result of `InputLocator.locate_inputs`.
        keys: The result of `InputLocator.compute_keys`.
        directory: The location of the images or the feature files.
    """

    records: Sequence[Record]
    locations: Sequence[Any]
    keys: Sequence[str | BadImageError]
    directory: Path

    @property
    def digests(self) -> list[str]:
        """The digest of each input's bytes, or an empty string if it cannot be read."""
        return [get_content_digest(key) if isinstance(key, str) else "" for key in self.keys]

    def select_records(self, mask: Iterable[bool]) -> "Inputs":
        """Return the inputs of the records for which `mask` is true."""
        indices = [index for index, is_selected in enumerate(mask) if is_selected]
        records, keys = [self.records[index] for index in indices], [self.keys[index] for index in indices]
        locations = [self.locations[index] for index in indices]
        return Inputs(records, locations, keys, self.directory)


def identify_inputs(
    locator: InputLocator, records: Sequence[Record], directory: Path, hosts: HostGroup = SINGLE_HOST
) -> Inputs:
    """Locate and hash the input of each record.

    Args:
        locator: The reader of the images or the feature files.
        records: The records to locate.
        directory: The location of the images or the feature files.
        hosts: The hosts that divide the work. All of them must call this function.

    Returns:
        The inputs, including those that cannot be read.

    Raises:
        UserError: The locator cannot use `directory`, or a name is ambiguous.
    """
    locations = locator.locate_inputs(records, directory)
    keys = gather_results(hosts, locator.compute_keys(hosts.select_shard(locations), directory))
    return Inputs(records, locations, keys, directory)


def gather_results(hosts: HostGroup, results: Iterable[Any]) -> list[Any]:
    """Concatenate the results of all hosts, serializing each `BadImageError` as its message."""
    tagged = [
        [True, console.escape_control_characters(str(result))] if isinstance(result, BadImageError) else [False, result]
        for result in results
    ]
    return [BadImageError(value) if is_error else value for is_error, value in hosts.concatenate_shards(tagged)]


def compute_data_digest(records: Sequence[Record], keys: Iterable[str]) -> str:
    """Return a digest of the image contents, splits and captions that is independent of file paths."""
    pairs = zip(map(get_content_digest, keys), records, strict=True)
    return hash_json([(digest, record.split, record.captions) for digest, record in pairs])
