"""`evaluate`: scores a model on a split, and saves a captioner's predictions."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from caption_jax.api.extra_metrics import ExtraMetrics
from caption_jax.api.load import load
from caption_jax.common import console
from caption_jax.common.errors import UserError, format_names
from caption_jax.common.files import PathLike, encode_json, get_cache_directory, hash_json
from caption_jax.common.output_kinds import PREDICTIONS
from caption_jax.common.outputs import check_output, check_output_directory, open_output
from caption_jax.common.paths import resolve_path
from caption_jax.data.formats.columns import ReadOptions
from caption_jax.data.held_out import parse_held_out_objects
from caption_jax.data.reading import Selection
from caption_jax.data.records import Record
from caption_jax.data.shards import tfds
from caption_jax.evaluation.java_scores import announce_spice
from caption_jax.evaluation.scores import Scores, compute_record_scores, mark_derived_split
from caption_jax.features.inputs import InputLocator, identify_inputs
from caption_jax.features.training_data import TrainingData
from caption_jax.inference.retrieval_pipeline import RetrievalPipeline
from caption_jax.runtime.hosts import HostGroup, open_host_group


def evaluate(
    model: PathLike | Sequence[PathLike] | None = None,
    data: PathLike | None = None,
    *,
    images: PathLike | None = None,
    split: str = "test",
    beam: int | None = None,
    folds: int = 1,
    overrides: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    meteor: bool = True,
    spice: bool = False,
    metrics: str | Sequence[str] = (),
    instances: PathLike | Sequence[PathLike] | None = None,
    image_column: str | None = None,
    caption_column: str | None = None,
    split_column: str | None = None,
) -> Scores:
    """Score a model or an ensemble on a split.

    A test image that a model is known to have been trained on is left out, with a warning.

    Args:
        model: A model or a list of models, as for `load`.
        data: A directory, a caption file, shards, `tfds:NAME` or `shapes`. The default is the first model's data.
        images: The directory of the images or region features, if they are not next to the captions.
        split: `train`, `val` or `test`.
        beam: The beam size. The default is the config's.
        folds: For CAMERA, the number of equal parts to rank separately and average. 5 is COCO's 1K protocol.
        overrides: Other config overrides, as for `load`.
        out: The file for the predictions, in COCO's results format. The default is in the run's `predictions`
            directory, or in the cache for an export. An existing file is replaced only if it contains predictions.
        meteor: Whether to compute METEOR, which needs Java and takes several seconds.
        spice: Whether to compute SPICE, which needs Java and a download.
        metrics: More metrics, as a list or a comma-separated string: `chair`, `siglip_score` or `diversity`.
        instances: COCO's instance annotation files, for `chair`. The default is those beside the captions.
        image_column: The name or number of a table's image column, if it is unclear. The default is the run's.
        caption_column: Likewise, its caption column.
        split_column: Likewise, its split column.

    Returns:
        Caption scores, or for CAMERA retrieval scores, by metric name. A test split can add `excluded_images`, the
        number that were left out, and `derived_split`, which is true if the data set does not state that split.

    Raises:
        UserError: If the model, data or an image cannot be read, `out` cannot be written, or an option does not apply
            to the model.
    """
    extra_metrics = ExtraMetrics(metrics, instances)
    if spice:
        announce_spice()
    pipeline = load(model, overrides, beam=beam)
    first_model = pipeline.models[0]
    if isinstance(pipeline, RetrievalPipeline) and (out or spice or extra_metrics.names):
        raise UserError("A camera model writes no captions, so --out, --spice and --metrics do not apply. Omit them.")
    if folds != 1 and not isinstance(pipeline, RetrievalPipeline):
        raise UserError(f"--folds ({folds}) applies only to camera models. Omit it.")
    if len(pipeline.models) > 1:
        console.log_info(
            f"Scoring these {len(pipeline.models)} models as one ensemble. To score each, use `caption-jax compare`."
        )
    # An export can be inside the installed package or the Hugging Face cache, which must not be modified.
    parent_directory = get_cache_directory() if first_model.directory.is_export else first_model.directory.path
    default_directory = parent_directory / "predictions"
    with open_host_group() as hosts:
        if out:
            hosts.run_on_primary(lambda: check_output(out, PREDICTIONS))
        elif not isinstance(pipeline, RetrievalPipeline):
            hosts.run_on_primary(lambda: check_output_directory(default_directory, "Choose a file with --out."))
        read_options = ReadOptions(image_column, caption_column, split_column)
        dataset, image_directory = first_model.training_data.locate_dataset(
            data, images, read_options, Selection(split)
        )
        all_records = dataset.log_problems().select_split(split)
        if folds > 1 and tfds.is_coco_record(all_records[0]):
            all_records = tfds.sort_as_karpathy(all_records)
        histories = [(loaded_model.source, loaded_model.training_data) for loaded_model in pipeline.models]
        records = exclude_training_images(histories, all_records, image_directory, hosts)
        compute_extra_scores = extra_metrics.prepare_scorer(
            records,
            dataset.root,
            image_directory,
            lambda: first_model.training_data.locate_dataset(None, None, ReadOptions(), Selection("train"))[0],
        )
        excluded_count = len(all_records) - len(records)
        notes = mark_derived_split({"excluded_images": excluded_count} if excluded_count else {}, records)
        features = [loaded_model.load_features(records, image_directory, hosts) for loaded_model in pipeline.models]
        if isinstance(pipeline, RetrievalPipeline):
            return pipeline.compute_recall(records, features, folds, hosts) | notes
        variables, options = [loaded_model.all_variables for loaded_model in pipeline.models], pipeline.build_options()
        captions = pipeline.get_decoder(options).decode_captions(variables, features, pipeline.vocabulary)
        model_paths = [str(loaded_model.directory.path) for loaded_model in pipeline.models]
        file_name = f"{split}-{hash_json([model_paths, dataclasses.asdict(options), features[0].keys])[:8]}.json"
        path = resolve_path(out or default_directory / file_name)
        hosts.run_on_primary(lambda: _save_predictions(path, records, captions))
        held_out = parse_held_out_objects(first_model.config.held_out)
        scores = hosts.run_on_primary(lambda: compute_record_scores(captions, records, held_out, meteor, spice))
        return scores | hosts.run_on_primary(lambda: compute_extra_scores(captions)) | notes


def _find_training_images(data: TrainingData, records: Sequence[Record], digests: Sequence[str]) -> list[bool]:
    return data.load_fingerprints().find_members(records, digests)


def exclude_training_images(
    histories: Sequence[tuple[InputLocator, TrainingData]], records: list[Record], directory: Path, hosts: HostGroup
) -> list[Record]:
    """Remove the test records that any model was trained on, given each model's input reader and training data."""
    split = records[0].split
    if split == "train":
        return records
    is_seen = np.zeros(len(records), bool)
    for locator, training_data in histories:
        digests = identify_inputs(locator, records, directory, hosts).digests
        is_seen |= hosts.run_on_primary(partial(_find_training_images, training_data, records, digests))
    if not is_seen.any():
        return records
    names = format_names(records[index].image for index in np.flatnonzero(is_seen))
    message = f"The model was trained on {is_seen.sum()} of the {len(records)} {split} images: {names}."
    # The validation score must stay equal to the one that selected the checkpoint.
    if split == "val":
        console.log_warning(f"{message} This score is therefore too high.")
        return records
    if is_seen.all():
        raise UserError(f"{message} Evaluate on other images, or on the data set's official test split.")
    console.log_warning(f"{message} Scoring only the other {len(records) - is_seen.sum()}.")
    return [records[index] for index in np.flatnonzero(~is_seen)]


def _save_predictions(path: PathLike, records: Sequence[Record], captions: Sequence[str]) -> None:
    entries = [{"image_id": record.id, "caption": text} for record, text in zip(records, captions, strict=True)]
    with open_output(path, PREDICTIONS) as file:
        file.write(encode_json(entries))
    console.log_info(f"Predictions: {path}")
