"""`score` and `score_images`: score captions from any system."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from caption_jax.api.extra_metrics import ExtraMetrics
from caption_jax.common.errors import UserError, parse_name_list
from caption_jax.common.files import PathLike
from caption_jax.common.memory import disable_garbage_collection
from caption_jax.data.formats.columns import ReadOptions
from caption_jax.data.held_out import parse_held_out_objects
from caption_jax.data.image_resolution import resolve_image_directory
from caption_jax.data.reading import Selection, read_dataset
from caption_jax.data.records import Dataset, Record
from caption_jax.evaluation.additive_metrics import collect_caption_metrics
from caption_jax.evaluation.java_scores import announce_spice
from caption_jax.evaluation.predictions import Predictions, align_predictions, read_predictions
from caption_jax.evaluation.scores import Scores, compute_record_scores, mark_derived_split


@disable_garbage_collection()
def score(
    predictions: Predictions,
    references: str | os.PathLike,
    split: str | None = None,
    *,
    held_out: str | Sequence[str] = (),
    meteor: bool = True,
    spice: bool = False,
    metrics: str | Sequence[str] = (),
    instances: PathLike | Sequence[PathLike] | None = None,
    images: PathLike | None = None,
    image_column: str | None = None,
    caption_column: str | None = None,
    split_column: str | None = None,
) -> Scores:
    """Score captions from any system. No image files are needed.

    Args:
        predictions: A COCO results file, the output of `caption --json`, a list of their entries, or a mapping from
            image id or name to caption.
        references: A directory or a caption file.
        split: The split to score. The default is all of `references`.
        held_out: The objects to report F1 for, in the syntax of the config key `held_out`.
        meteor: Whether to compute METEOR, which needs Java and takes several seconds.
        spice: Whether to compute SPICE, which needs Java and a download.
        metrics: More metrics, as a list or a comma-separated string: `chair`, `siglip_score` or `diversity`.
        instances: COCO's instance annotation files, for `chair`. The default is those beside the captions.
        images: The directory of the images, which only `siglip_score` reads.
        image_column: The name or number of a table's image column, if it is unclear. It applies to `references`.
        caption_column: Likewise, its caption column.
        split_column: Likewise, its split column.

    Returns:
        The scores by metric name. `derived_split` is added if the test split is not one that the data set states.

    Raises:
        UserError: If a file cannot be read, or the predictions do not match the references.
    """
    objects, extra_metrics = parse_held_out_objects(parse_name_list(held_out)), ExtraMetrics(metrics, instances)
    if spice:
        announce_spice()
    options = ReadOptions(image_column, caption_column, split_column)
    dataset, records, captions = _read_inputs(predictions, references, split, options)
    compute_extra_scores = extra_metrics.prepare_scorer(
        records,
        dataset.root,
        resolve_image_directory(dataset.root, images),
        lambda: _read_references(predictions, references, "train", options) if split else dataset,
    )
    scores = compute_record_scores(captions, records, objects, meteor, spice)
    return mark_derived_split(scores | compute_extra_scores(captions), records)


@disable_garbage_collection()
def score_images(
    predictions: Predictions,
    references: str | os.PathLike,
    split: str | None = None,
    *,
    image_column: str | None = None,
    caption_column: str | None = None,
    split_column: str | None = None,
) -> list[dict[str, Any]]:
    """Score each image's caption. The corpus's ROUGE-L and CIDEr are the means of these, but its BLEU is not.

    Args:
        predictions: As for `score`.
        references: As for `score`.
        split: As for `score`.
        image_column: As for `score`.
        caption_column: As for `score`.
        split_column: As for `score`.

    Returns:
        For each image, its `image_id`, `caption`, `BLEU-1` to `BLEU-4`, `ROUGE-L` and `CIDEr`.

    Raises:
        UserError: If a file cannot be read, or the predictions do not match the references.
    """
    options = ReadOptions(image_column, caption_column, split_column)
    _, records, captions = _read_inputs(predictions, references, split, options)
    metrics = collect_caption_metrics(captions, records, ())
    columns = {"image_id": [record.id for record in records], "caption": captions}
    columns |= {name: metric.compute_score(metric.statistics).tolist() for name, metric in metrics.items()}
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _read_references(
    predictions: Predictions, references: PathLike, split: str | None, options: ReadOptions
) -> Dataset:
    paths = [Path(predictions).expanduser()] if isinstance(predictions, str | os.PathLike) else []
    return read_references(references, split, options, paths)


def read_references(
    references: PathLike, split: str | None, options: ReadOptions, prediction_paths: Sequence[Path]
) -> Dataset:
    """Read the data set that predictions are scored against, which must not be one of `prediction_paths`."""
    if (path := Path(references).expanduser()).exists() and any(map(path.samefile, prediction_paths)):
        raise UserError(
            f"{references} is both the predictions and the references. Pass the annotations as --references."
        )
    return read_dataset(
        references,
        options,
        derive_splits=split is not None,
        excluded_paths=prediction_paths,
        selection=Selection(split),
    )


def _read_inputs(
    predictions: Predictions, references: PathLike, split: str | None, options: ReadOptions
) -> tuple[Dataset, list[Record], list[str]]:
    pairs = read_predictions(predictions)
    dataset = _read_references(predictions, references, split, options)
    records = dataset.log_problems().select_split(split)
    return dataset, records, align_predictions(pairs, records)
