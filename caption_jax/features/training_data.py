"""What a model records about its training data, and how later commands read data for that model."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from caption_jax.common import console
from caption_jax.common.errors import UserError, format_names
from caption_jax.common.files import PathLike
from caption_jax.data.fingerprints import ImageFingerprints
from caption_jax.data.formats.columns import ReadOptions
from caption_jax.data.reading import Selection, locate_dataset, resolve_data_uri
from caption_jax.data.records import Dataset, Record
from caption_jax.features.inputs import InputLocator, Inputs, compute_data_digest, identify_inputs
from caption_jax.runtime.hosts import SINGLE_HOST, HostGroup

# The version of the rules by which a run's data is read and split. Version 0.1.0 stored none, which means 1.
RULES_VERSION = 2


def identify_training_inputs(
    locator: InputLocator, dataset: Dataset, directory: Path, hosts: HostGroup, remove_leaks: bool
) -> Inputs:
    """Identify the training images, followed by the validation images.

    Args:
        locator: The reader of the images or the feature files.
        dataset: The data set.
        directory: The location of the images or the feature files.
        hosts: The hosts that divide the work. All of them must call this function.
        remove_leaks: Whether to remove the training images that are identical to a validation or test image.

    Returns:
        The inputs.

    Raises:
        UserError: A split is empty, or the inputs cannot be located.
    """
    records = dataset.select_split("train") + dataset.select_split("val")
    inputs = identify_inputs(locator, records, directory, hosts)
    if not remove_leaks:
        return inputs
    reserved = {digest for record, digest in zip(records, inputs.digests, strict=True) if record.split == "val"}
    # The test split's files need not be on every host, so this uses no collective.
    with suppress(UserError):
        reserved.update(identify_inputs(locator, dataset.select_split("test"), directory).digests)
    reserved.discard("")
    is_leak = [
        record.split == "train" and digest in reserved for record, digest in zip(records, inputs.digests, strict=True)
    ]
    if names := [record.image for record in inputs.select_records(is_leak).records]:
        message = f"{len(names)} training images are identical to a validation or test image: {format_names(names)}."
        if len(names) == len(dataset.select_split("train")):
            raise UserError(f"All {message} Give each split its own images.")
        console.log_warning(f"{message} Training without them.")
    return inputs.select_records(not value for value in is_leak)


class TrainingData:
    """The data that a model was trained on.

    Args:
        metadata: The field `data` of the model's description.
        locator: The reader of the model's images or feature files.
        skipped_images: The error of each image that training could not use, by name.
    """

    def __init__(self, metadata: Mapping[str, Any], locator: InputLocator, skipped_images: Mapping[str, str]) -> None:
        self._metadata, self._locator, self.skipped_images = metadata, locator, skipped_images
        self._is_format_1 = metadata.get("rules_version", 1) == 1
        self._encoded_fingerprints: str | None = metadata.get("training_images")

    def has_path(self, data: PathLike) -> bool:
        """Return whether `data` is the path that the model was trained with."""
        return resolve_data_uri(data) == self._metadata.get("path")

    def merge_options(self, options: ReadOptions, is_same_data: bool) -> ReadOptions:
        """Add the columns that the model remembers to those that the user names now.

        Args:
            options: The user's choices.
            is_same_data: Whether the data is the model's own. Other data need not have the remembered columns.

        Returns:
            The options for reading the data.
        """
        # A column's number has no meaning in another file.
        stored = {
            key: name for key, name in self._metadata.get("columns", {}).items() if is_same_data or not name.isdecimal()
        }
        optional = set(self._metadata.get("optional_columns", ()) if is_same_data else stored)
        return ReadOptions(
            **stored | options.columns,
            optional_columns=tuple(optional - options.columns.keys()),
            is_format_1=self._is_format_1 and is_same_data,
        )

    def locate_dataset(
        self,
        data: PathLike | None,
        images: PathLike | None,
        options: ReadOptions,
        selection: Selection = Selection(),  # noqa: B008
    ) -> tuple[Dataset, Path]:
        """Read a data set. The model's own data keeps the splits that it had in training, even if it has moved.

        Args:
            data: The data set, or `None` for the one that the model was trained on.
            images: The image directory, or `None` for the default.
            options: The columns that the user named.
            selection: The part that the caller needs.

        Returns:
            The data set and its image directory.

        Raises:
            UserError: The data set cannot be read, or `data` is `None` and the model is an export.
        """
        if data is None:
            if "path" not in self._metadata:
                raise UserError("An exported model does not record its data path. Give --data.")
            data, images = str(self._metadata["path"]), images or self._metadata["images"]
        is_same_path = self.has_path(data)
        if self._is_format_1 and not is_same_path:
            with suppress(UserError):
                dataset, directory = locate_dataset(data, images, self.merge_options(options, is_same_data=True))
                inputs = self._identify_usable_inputs(dataset, directory)
                if compute_data_digest(inputs.records, inputs.digests) == self._metadata["digest"]:
                    self._encoded_fingerprints = self._encoded_fingerprints or _encode_training_images(inputs)
                    return dataset, directory
        return locate_dataset(data, images, self.merge_options(options, is_same_path), selection)

    def is_skipped(self, record: Record) -> bool:
        """Return whether training could not use the record's image, which a later version may be able to read."""
        return record.image in self.skipped_images or record.id in self.skipped_images

    def _identify_usable_inputs(self, dataset: Dataset, directory: Path) -> Inputs:
        inputs = identify_training_inputs(self._locator, dataset, directory, SINGLE_HOST, remove_leaks=False)
        pairs = zip(inputs.records, inputs.digests, strict=True)
        return inputs.select_records(bool(digest) and not self.is_skipped(record) for record, digest in pairs)

    def load_fingerprints(self) -> ImageFingerprints:
        """Return the training images. For a model of version 0.1.0 they are known only while its data exists."""
        if self._encoded_fingerprints is None:
            self._encoded_fingerprints = ""
            with suppress(UserError):
                dataset, directory = self.locate_dataset(None, None, ReadOptions())
                inputs = self._identify_usable_inputs(dataset, directory)
                self._encoded_fingerprints = _encode_training_images(inputs)
        return ImageFingerprints(self._encoded_fingerprints)

    def build_export_metadata(self) -> dict[str, Any]:
        """Return the metadata without local paths."""
        metadata = {key: value for key, value in self._metadata.items() if key not in ("path", "images")}
        return metadata | ({"training_images": encoded} if (encoded := self.load_fingerprints().encode()) else {})


def _encode_training_images(inputs: Inputs) -> str:
    training = inputs.select_records(record.split == "train" for record in inputs.records)
    return ImageFingerprints().add_images(training.records, training.digests).encode()
