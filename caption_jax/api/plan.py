"""`plan_training`: the budget of a run, without running it."""

import math
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from ml_collections import ConfigDict

from caption_jax.common.errors import UserError
from caption_jax.common.files import CACHE_VARIABLE, PathLike
from caption_jax.config.builders import build_model
from caption_jax.config.loader import load_config
from caption_jax.data.formats.columns import ReadOptions
from caption_jax.data.held_out import find_excluded_records, parse_held_out_objects
from caption_jax.data.images import BadImageError
from caption_jax.data.reading import locate_dataset
from caption_jax.data.records import Record
from caption_jax.features.extraction import FeatureSource, ImageFeatureSource
from caption_jax.features.factory import create_feature_source
from caption_jax.runtime.hosts import SINGLE_HOST
from caption_jax.runtime.precision import resolve_precision
from caption_jax.storage.model_directory import find_model
from caption_jax.training.abstract_step import build_abstract_step, use_zero_weights
from caption_jax.training.budget import compute_device_budget, count_bytes
from caption_jax.training.data_preparation import DataSource, check_encoder_outputs
from caption_jax.training.inheritance import resolve_run_config
from caption_jax.training.initialization import InitializationSource
from caption_jax.training.stream_preparation import find_streamed_shards, prepare_streamed_data
from caption_jax.training.timeline import Timeline

MAX_DEVICE_COUNT = 65_536


def plan_training(
    config: PathLike | ConfigDict,
    data: PathLike,
    *,
    devices: int | None = None,
    hosts: int = 1,
    images: PathLike | None = None,
    init: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    image_column: str | None = None,
    caption_column: str | None = None,
    split_column: str | None = None,
) -> dict[str, Any]:
    """Read the captions, lower the training step and estimate its memory. It needs no accelerator and writes nothing.

    Args:
        config: As for `train`.
        data: As for `train`.
        devices: The number of accelerators on all hosts, for which `precision=auto` is bfloat16. The default is this
            machine's devices.
        hosts: The number of hosts. It must divide `devices`.
        images: As for `train`.
        init: As for `train`.
        overrides: As for `train`.
        image_column: As for `train`.
        caption_column: As for `train`.
        split_column: As for `train`.

    Returns:
        `parameters`, `state_bytes_per_device` and the other keys that docs/scaling.md describes.

    Raises:
        UserError: If the config, the data or a count is invalid.
    """
    device_count = hosts * jax.local_device_count() if devices is None else devices
    if not 1 <= hosts <= device_count <= MAX_DEVICE_COUNT or device_count % hosts:
        raise UserError(
            f"--devices ({device_count}) must be a multiple of --hosts ({hosts}), from 1 to {MAX_DEVICE_COUNT}."
        )
    parent = None if init is None else find_model(init).read_description()
    settings = resolve_run_config(config, dict(overrides or {}), data, parent, is_resumed=False)
    if devices and settings.precision == "auto":
        settings = load_config(settings, {"precision": "bfloat16"})
    source = create_feature_source(settings)
    if encoder := source.encoder if isinstance(source, ImageFeatureSource) else None:
        use_zero_weights(encoder)
    check_encoder_outputs(settings, source)
    data_source = DataSource(data, images, ReadOptions(image_column, caption_column, split_column))
    with _use_temporary_cache():
        if shard_set := find_streamed_shards(settings, data_source, None):
            survey = prepare_streamed_data(settings, data_source, shard_set, None, None, SINGLE_HOST)[0].survey
            records, directory = survey.records["train"], Path()
            stream_length = settings.vocabulary.max_words if "train" in survey.truncated_splits else 0
        else:
            dataset, directory = locate_dataset(*data_source)
            records, stream_length = dataset.log_problems().select_split("train"), None
            is_excluded = find_excluded_records(parse_held_out_objects(settings.get("held_out", ())), records)
            records = [record for record, excluded in zip(records, is_excluded, strict=True) if not excluded] or records
        features = _describe_features(source, build_model(settings).feature_names, records, directory)
        step = build_abstract_step(
            settings, records, features, encoder, stream_length, InitializationSource(parent=parent)
        )

    if shard_set:
        image_count = row_count = round(sum(survey.training_counts))
        data_bytes = survey.count_host_bytes(hosts)
        batch_size = hosts * math.ceil(settings.batch_size / hosts)
    else:
        image_count, row_count = len(records), step.row_count
        image_bytes = count_bytes([array for name, array in features.items() if name != "mask"])
        data_bytes = (image_count + len(dataset.select_split("val"))) * image_bytes // hosts
        batch_size = min(settings.batch_size, row_count)
    steps_per_epoch = math.ceil(row_count / batch_size)
    return compute_device_budget(settings, step, device_count, batch_size) | {
        "devices": device_count,
        "hosts": hosts,
        "precision": resolve_precision(settings.precision).name,
        "streamed": bool(shard_set),
        "training_images": image_count,
        "images_per_host": math.ceil(image_count / hosts),
        "data_bytes_per_host": data_bytes,
        "steps_per_epoch": steps_per_epoch,
        "total_steps": Timeline.from_config(settings, steps_per_epoch, warm_epochs=0).total_steps,
    }


@contextmanager
def _use_temporary_cache() -> Iterator[None]:
    """Redirect what the readers cache, such as generated scenes and the index of a feature file."""
    with tempfile.TemporaryDirectory() as directory, mock.patch.dict(os.environ, {CACHE_VARIABLE: directory}):
        yield


def _describe_features(
    source: FeatureSource, names: Sequence[str], records: Sequence[Record], directory: Path
) -> dict[str, Any]:
    """Return the shapes of one image's arrays. Precomputed features have those of the first record."""
    if isinstance(source, ImageFeatureSource):
        arrays = {
            name: array.update(shape=array.shape[1:]) for name, array in source.encoder.get_feature_shapes().items()
        }
    elif isinstance(
        first := next(source.compute_features(source.locate_inputs(records[:1], directory))), BadImageError
    ):
        raise UserError(f"The features of {records[0].image} cannot be used: {first}.")
    else:
        arrays = jax.eval_shape(lambda: first)
    mask = jax.ShapeDtypeStruct(arrays["regions"].shape[:1], np.bool_)
    return {name: arrays[name] for name in names if name in arrays} | {"mask": mask}
