"""`compare`: scores several systems on the same images, and tests each against the first."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from caption_jax.api.score import read_references
from caption_jax.common.errors import UserError, parse_name_list
from caption_jax.common.files import PathLike
from caption_jax.data.formats.caption_files import TABLE_SUFFIXES
from caption_jax.data.formats.columns import ReadOptions
from caption_jax.data.held_out import parse_held_out_objects
from caption_jax.evaluation.additive_metrics import collect_caption_metrics, collect_recall_metrics
from caption_jax.evaluation.predictions import align_predictions, read_predictions
from caption_jax.evaluation.scores import compute_record_scores, mark_derived_split
from caption_jax.evaluation.significance import compare_systems

MIN_RESAMPLE_COUNT, MAX_RESAMPLE_COUNT = 100, 100_000


def compare(
    systems: Sequence[PathLike] | Mapping[str, Sequence[PathLike]],
    references: PathLike | None = None,
    split: str | None = None,
    *,
    images: PathLike | None = None,
    held_out: str | Sequence[str] = (),
    resamples: int = 1000,
    meteor: bool = False,
    image_column: str | None = None,
    caption_column: str | None = None,
    split_column: str | None = None,
) -> dict[str, Any]:
    """Compute means, 95% confidence intervals and paired bootstrap tests.

    Args:
        systems: Models or prediction files. Runs that differ only in their seed form one system. Alternatively, a
            mapping from each system's name to its runs or files.
        references: The data set. The default is the training data of the first model.
        split: The split to score. The default is `test` for models, and all of `references` for files alone.
        images: The directory of the images or region features, if they are not next to the captions.
        held_out: The objects to report F1 for. The default is that of the first model.
        resamples: The number of bootstrap resamples, from 100 to 100,000.
        meteor: Whether to add each system's mean METEOR, which needs Java and has no interval.
        image_column: The name or number of a table's image column, if it is unclear.
        caption_column: Likewise, its caption column.
        split_column: Likewise, its split column.

    Returns:
        `systems`, each with its `name`, `runs`, number of `seeds`, the mean of each metric, and their `intervals`; and
        `comparisons`, each with `baseline`, `system`, `metric`, `difference` (system minus baseline), `ci_low`,
        `ci_high` and `p_value`. It also has the list of `metrics`, and the numbers of `images` and `resamples`.

    Raises:
        UserError: If a system or the data cannot be read, or the systems cannot be scored on the same images.
    """
    check_resample_count(resamples)
    if isinstance(systems, str | os.PathLike) or not systems or not all(map(bool, _list_groups(systems))):
        raise UserError("compare needs a list of runs or prediction files.")
    sources = [os.fspath(source) for group in _list_groups(systems) for source in group]
    files = {source: read_predictions(source) for source in sources if _is_prediction_file(source)}
    options, models = ReadOptions(image_column, caption_column, split_column), None
    if model_paths := [source for source in dict.fromkeys(sources) if source not in files]:
        # Only models need JAX.
        from caption_jax.api.model_outputs import ModelSet

        models = ModelSet(model_paths, references, images, options, split or "test")
        records, held_out = models.records, held_out or models.held_out
        if files and not models.are_captioners:
            raise UserError("A camera model cannot be compared with a file of captions.")
    elif references is None:
        raise UserError("Prediction files need --references.")
    else:
        dataset = read_references(references, split, options, [Path(source).expanduser() for source in files])
        records = dataset.log_problems().select_split(split)
    if len(records) < 2:
        raise UserError("A comparison needs at least two images.")

    objects, metrics, meteor_scores = parse_held_out_objects(parse_name_list(held_out)), {}, {}
    captions = {source: align_predictions(pairs, records) for source, pairs in files.items()}
    for source in dict.fromkeys(sources):
        if models and not models.are_captioners:
            metrics[source] = collect_recall_metrics(*models.compute_ranks(source), [len(r.captions) for r in records])
            continue
        texts = models.decode_captions(source) if models and source not in files else captions[source]
        metrics[source] = collect_caption_metrics(texts, records, objects)
        meteor_scores[source] = compute_record_scores(texts, records, (), meteor=True)["METEOR"] if meteor else None

    if isinstance(systems, Mapping):
        groups = {name: [os.fspath(source) for source in group] for name, group in systems.items()}
    else:
        groups = _group_sources(sources, models.recipes if models else {})
    result = compare_systems({name: [metrics[source] for source in group] for name, group in groups.items()}, resamples)
    for entry, group in zip(result["systems"], groups.values(), strict=True):
        entry["runs"] = group
        if None not in (values := [meteor_scores.get(source) for source in group]):
            entry["METEOR"] = sum(filter(None, values)) / len(values)
    return mark_derived_split(result, records)


def check_resample_count(resample_count: int) -> None:
    """Raise `UserError` unless the count is within the limits."""
    if not MIN_RESAMPLE_COUNT <= resample_count <= MAX_RESAMPLE_COUNT:
        raise UserError(
            f"--resamples must be from {MIN_RESAMPLE_COUNT} to {MAX_RESAMPLE_COUNT:,}, not {resample_count}."
        )


def _list_groups(systems: Any) -> Sequence[Sequence[PathLike]]:
    return list(systems.values()) if isinstance(systems, Mapping) else [systems]


def _is_prediction_file(source: str) -> bool:
    path = Path(source).expanduser()
    return path.is_file() or (not path.exists() and path.suffix.lower() in TABLE_SUFFIXES)


def _group_sources(sources: Sequence[str], recipes: Mapping[str, tuple[str, int]]) -> dict[str, list[str]]:
    """Group runs with equal recipes and different seeds. A group is named after its first member."""
    groups: dict[str, list[str]] = {}
    for position, source in enumerate(sources, 1):
        for members in groups.values() if source in recipes else ():
            recipe, seed = recipes[source]
            if all(
                member in recipes and recipes[member][0] == recipe and recipes[member][1] != seed for member in members
            ):
                members.append(source)
                break
        else:
            groups[f"{source} ({position})" if source in groups else source] = [source]
    return groups
