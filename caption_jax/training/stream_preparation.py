"""Surveys the shards of a streamed run, and describes them for the run's `model.json`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ml_collections import ConfigDict

from caption_jax.common import console
from caption_jax.common.errors import UserError, format_names
from caption_jax.common.files import hash_json
from caption_jax.common.memory import disable_garbage_collection
from caption_jax.config.builders import get_task_name
from caption_jax.data import shapes, splits
from caption_jax.data.held_out import find_excluded_records, parse_held_out_objects
from caption_jax.data.records import SPLITS, Record
from caption_jax.data.shards.listing import ShardSet, find_shards
from caption_jax.data.shards.survey import Survey, survey_shards
from caption_jax.features import region_files
from caption_jax.features.training_data import TrainingData
from caption_jax.runtime.hosts import HostGroup
from caption_jax.storage.model_directory import ModelDescription
from caption_jax.training.data_preparation import DataSource, describe_data


@dataclass
class StreamedData:
    """The data of a streamed run.

    Attributes:
        survey: The first records of each split.
        is_excluded: Whether a training record mentions a held-out object.
        steps_per_epoch: The nominal length of an epoch. A resumed run keeps its first value.
        batch_size: The number of samples in one host's batch.
    """

    survey: Survey
    is_excluded: Callable[[Record], bool]
    steps_per_epoch: int
    batch_size: int


def find_streamed_shards(
    config: ConfigDict, data_source: DataSource, resumed: ModelDescription | None
) -> ShardSet | None:
    """Decide whether a run streams its data.

    Args:
        config: The run's config.
        data_source: The data set.
        resumed: The run's stored description, if it has a checkpoint.

    Returns:
        The shards to stream, or `None` if the run uses a feature store.
    """
    can_stream = get_task_name(config) == "captioning" and config.encoder != region_files.NAME and config.stream.enabled
    if not can_stream or data_source.data == shapes.NAME or (resumed and "steps_per_epoch" not in resumed.data):
        return None
    return find_shards(data_source.data, data_source.options)


@disable_garbage_collection()
def prepare_streamed_data(
    config: ConfigDict,
    data_source: DataSource,
    shard_set: ShardSet,
    previous_data: TrainingData | None,
    resumed: ModelDescription | None,
    hosts: HostGroup,
) -> tuple[StreamedData, dict[str, Any]]:
    """Survey the shards.

    Args:
        config: The run's config.
        data_source: The data set.
        shard_set: The result of `find_streamed_shards`.
        previous_data: The data of the resumed run, or else that of the `--init` model, if there is one.
        resumed: The run's stored description, if it has a checkpoint.
        hosts: The hosts that divide the shards. All of them must call this function.

    Returns:
        The data, and the field `data` of the run's description.

    Raises:
        UserError: A shard cannot be read, the hosts list different shards, or the train or val split is empty.
    """
    listing = [(shard.name, shard.size) for shard in shard_set.shards]
    hosts.check_agreement(f"shards in {data_source.data}", listing)
    held_out, settings = parse_held_out_objects(config.held_out), config.stream

    def is_excluded(record: Record) -> bool:
        return find_excluded_records(held_out, [record])[0]

    limits = {"train": settings.sample_images, "val": settings.validation_images, "test": settings.validation_images}
    survey = survey_shards(shard_set.shards, limits, is_excluded, settings.max_bad_fraction, hosts)
    if names := [record.image for record in survey.remove_leaks()]:
        console.log_warning(
            f"{len(names)} training images are identical to a validation or test image: {format_names(names)}. "
            "Training without them."
        )
    if empty_splits := [split for split in ("train", "val") if not survey.records[split]]:
        raise UserError(f"The {empty_splits[0]} split has no usable sample. Run `caption-jax inspect` for the cause.")
    _log_survey(survey, shard_set)

    batch_size = -(-config.batch_size // hosts.count)
    steps_per_epoch = resumed.data["steps_per_epoch"] if resumed else survey.count_batches(batch_size)
    keys = {split: [r.embedded_image.key for r in survey.records[split] if r.embedded_image] for split in SPLITS}
    contents = [[keys[split], [record.captions for record in survey.records[split]]] for split in ("train", "val")]
    digest = hash_json([listing, contents])
    metadata = describe_data(data_source, digest, survey.records["train"], keys["train"], previous_data)
    return StreamedData(survey, is_excluded, steps_per_epoch, batch_size), metadata | {
        "steps_per_epoch": steps_per_epoch
    }


def _log_survey(survey: Survey, shard_set: ShardSet) -> None:
    if any(shard.split is None for shard in survey.shards) and not survey.has_labels:
        console.log_warning(
            "Shards whose path names no split are split by a hash of each image's name (about 80% train, 10% val and "
            "10% test). To train on all of their samples, put the shards in directories named train and val."
        )
    elif not survey.has_val_split:
        console.log_warning(splits.DERIVED_VAL_MESSAGE)
    estimate = "about " * ("train" in survey.truncated_splits)
    console.log_info(
        f"Streaming {estimate}{sum(survey.training_counts):,.0f} training samples from {len(survey.shards)} "
        f"{shard_set.format} shards."
    )
    if estimate:
        console.log_info(f"Statistics use the first {len(survey.records['train']):,} (stream.sample_images).")
    if "val" in survey.truncated_splits:
        console.log_info(f"Validation uses the first {len(survey.records['val']):,} (stream.validation_images).")
