"""Reads a run's data set, extracts its features, and describes it for the run's `model.json`."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from caption_jax.common import console
from caption_jax.common.errors import UserError, format_names
from caption_jax.common.files import PathLike
from caption_jax.config.builders import build_model
from caption_jax.data.fingerprints import ImageFingerprints
from caption_jax.data.formats.columns import ReadOptions
from caption_jax.data.images import get_content_digest
from caption_jax.data.reading import locate_dataset, resolve_data_uri
from caption_jax.data.records import Record
from caption_jax.features.extraction import Extraction, FeatureSource, ImageFeatureSource, extract_features
from caption_jax.features.inputs import compute_data_digest
from caption_jax.features.training_data import RULES_VERSION, TrainingData, identify_training_inputs
from caption_jax.runtime.hosts import HostGroup
from caption_jax.training.fine_tuning import attach_pixels
from caption_jax.training.pixel_objective import list_tuned_layers


class DataSource(NamedTuple):
    """The data arguments of `train`.

    Attributes:
        data: A directory, a caption file, shards, `tfds:NAME` or `shapes`.
        images: The directory of the images or region features, or `None` for the default.
        options: The columns that the user named.
    """

    data: PathLike
    images: PathLike | None
    options: ReadOptions

    def merge_options(self, previous_data: TrainingData | None, is_resumed: bool) -> "DataSource":
        """Add the columns and the rules of the resumed run, or else the columns of the `--init` model."""
        if previous_data is None:
            return self
        options = previous_data.merge_options(self.options, is_resumed or previous_data.has_path(self.data))
        return self._replace(options=dataclasses.replace(options, is_format_1=options.is_format_1 and is_resumed))


def prepare_training_data(
    config: ConfigDict,
    data_source: DataSource,
    source: FeatureSource,
    previous_data: TrainingData | None,
    is_resumed: bool,
    hosts: HostGroup,
) -> tuple[Extraction, dict[str, Any]]:
    """Read the training and validation splits, and extract the features that the store lacks.

    Args:
        config: The run's config.
        data_source: The data set.
        source: The producer of the features.
        previous_data: The data of the resumed run, or else that of the `--init` model, if there is one.
        is_resumed: Whether `previous_data` is this run's own.
        hosts: The hosts that divide the work. All of them must call this function.

    Returns:
        The usable records with their features, and the field `data` of the run's description.

    Raises:
        UserError: The data cannot be read, or too many images are unusable.
    """
    resumed_data = previous_data if is_resumed else None
    extraction = _extract_dataset_features(config, data_source, source, resumed_data, hosts)
    training, digest = (
        extraction.select_split("train"),
        compute_data_digest(extraction.records, extraction.features.keys),
    )
    return extraction, describe_data(data_source, digest, training.records, training.features.keys, previous_data)


def describe_data(
    data_source: DataSource,
    digest: str,
    training_records: Sequence[Record],
    keys: Sequence[str],
    previous_data: TrainingData | None,
) -> dict[str, Any]:
    """Create the field `data` of a run's description.

    Args:
        data_source: The data set.
        digest: Identifies the data, so that a run cannot resume on other data.
        training_records: The training images that `evaluate` must recognize.
        keys: Their keys.
        previous_data: The data of the resumed run or the `--init` model, whose training images are kept.

    Returns:
        JSON values.
    """
    data, images, options = data_source
    fingerprints = previous_data.load_fingerprints() if previous_data else ImageFingerprints()
    return {
        "path": resolve_data_uri(data),
        "images": images and resolve_data_uri(images),
        "digest": digest,
        "columns": options.columns,
        "optional_columns": sorted(options.optional_columns),
        "rules_version": 1 if options.is_format_1 else RULES_VERSION,
        "training_images": fingerprints.add_images(training_records, map(get_content_digest, keys)).encode(),
    }


def check_encoder_outputs(config: ConfigDict, source: FeatureSource) -> None:
    """Raise `UserError` if the model reads an array that `source` lacks, or `finetune.layers` is invalid."""
    if missing := set(build_model(config).required_features) - source.array_names:
        raise UserError(
            f"This model reads {format_names(sorted(missing))}, which the encoder {config.encoder} does not provide. "
            "Use a ResNet or VGG."
        )
    if isinstance(source, ImageFeatureSource):
        list_tuned_layers(config, source.encoder)


def _extract_dataset_features(
    config: ConfigDict,
    data_source: DataSource,
    source: FeatureSource,
    resumed_data: TrainingData | None,
    hosts: HostGroup,
) -> Extraction:
    tuned_encoder = source.encoder if config.stage == "finetune" and isinstance(source, ImageFeatureSource) else None
    dataset, image_directory = locate_dataset(*data_source)
    remove_leaks = not data_source.options.is_format_1
    inputs = identify_training_inputs(source, dataset.log_problems(), image_directory, hosts, remove_leaks)
    if resumed_data:
        inputs = inputs.select_records(not resumed_data.is_skipped(record) for record in inputs.records)
    # Image collections usually contain a few corrupt files, but one error in a feature file makes all of it suspect.
    max_failures = 0
    if isinstance(source, ImageFeatureSource):
        max_failures = max(len(inputs.records) // 100, min(10, len(inputs.records) // 10))
    extraction = extract_features(source, inputs, build_model(config).feature_names, max_failures, hosts)
    if resumed_data:
        extraction.failures |= resumed_data.skipped_images
    if extraction.failures:
        reasons = (f"{image} ({reason})" for image, reason in extraction.failures.items())
        console.log_warning(
            f"Skipping these images, which are listed in skipped_images.json: {format_names(reasons, 50)}"
        )
    if {record.split for record in extraction.records} != {"train", "val"}:
        raise UserError("The train or val split has no usable image. Run `caption-jax inspect` to list the problems.")
    if tuned_encoder:
        return attach_pixels(
            extraction, source.locate_inputs(extraction.records, image_directory), config, tuned_encoder
        )
    return extraction
