"""`summarize` and `metrics`: report on the training of a run."""

from pathlib import Path
from typing import Any

from caption_jax.api.load import load
from caption_jax.common import console
from caption_jax.common.errors import UserError
from caption_jax.common.files import PathLike, is_url
from caption_jax.common.output_kinds import RUN_SUMMARY
from caption_jax.common.outputs import check_output
from caption_jax.common.paths import read_stored_json
from caption_jax.config.items import flatten_config, serialize_config
from caption_jax.data.formats.columns import ReadOptions
from caption_jax.data.image_resolution import resolve_images
from caption_jax.data.reading import Selection
from caption_jax.evaluation.scores import compute_image_scores
from caption_jax.features import region_files
from caption_jax.inference.retrieval_pipeline import RetrievalPipeline
from caption_jax.report.run_page import Example, write_run_page
from caption_jax.storage.checkpoints import Checkpoints
from caption_jax.storage.run_directory import RunDirectory
from caption_jax.training.logs import read_metrics


def _open_run(run: PathLike) -> RunDirectory:
    run_directory = RunDirectory(run)
    run_directory.read_description()
    if run_directory.is_export:
        raise UserError(f"{run_directory.path} is an export, which has no training logs. Pass the run directory.")
    return run_directory


def metrics(run: PathLike) -> list[dict[str, Any]]:
    """Read the metrics that a run has logged so far.

    Args:
        run: The run directory.

    Returns:
        The log entries in order. Each has `step`, `split` (`train` or `val`) and the metrics of that step.

    Raises:
        UserError: If `run` is not a run directory.
    """
    return read_metrics(_open_run(run))


def summarize(
    run: PathLike,
    out: PathLike | None = None,
    *,
    data: PathLike | None = None,
    images: PathLike | None = None,
    image_column: str | None = None,
    caption_column: str | None = None,
    split_column: str | None = None,
) -> Path:
    """Write an HTML page with the curves, scores and validation examples of a finished or unfinished run.

    Args:
        run: The run directory.
        out: A local file. The default is `summary.html` in the run, or in the working directory for a run in a bucket.
        data: The run's dataset, if it has moved.
        images: The directory of the images or region features, if they are not next to the captions.
        image_column: The name or number of a table's image column, if it is unclear. The default is the run's.
        caption_column: Likewise, its caption column.
        split_column: Likewise, its split column.

    Returns:
        The path of the page.

    Raises:
        UserError: If `run` is not a run with a best checkpoint, `out` cannot be written, or the given `data` or
            `images` cannot be read.
    """
    run_directory = _open_run(run)
    if out and is_url(out):
        raise UserError(f"out ({out}) must be a local path, not a URL.")
    path = (
        Path(out).expanduser()
        if out
        else Path("" if is_url(run_directory.path) else run_directory.path) / "summary.html"
    )
    check_output(path, RUN_SUMMARY)
    pipeline = load(run_directory.path)
    best = Checkpoints(run_directory.best).read_metadata()
    config = pipeline.models[0].config
    try:
        options = ReadOptions(image_column, caption_column, split_column)
        examples = _build_examples(pipeline, data, images, options)
    except UserError as error:
        if data or images or options.columns:
            raise
        console.log_warning(f"The page has no examples. If the data has moved, give --data. {error}")
        examples = []
    result = read_stored_json(run_directory.result) if run_directory.result.exists() else {}
    write_run_page(
        path,
        read_metrics(run_directory),
        examples,
        name=run_directory.path.name,
        model=config.model.name,
        encoder=config.encoder,
        best=best,
        scores=(result if result.get("step") == best["step"] else best)["scores"],
        settings=flatten_config(serialize_config(config)),
    )
    return path


def _build_examples(
    pipeline: Any, data: PathLike | None, images: PathLike | None, options: ReadOptions
) -> list[Example]:
    model = pipeline.models[0]
    selection = Selection("val", model.config.get("stream", {}).get("validation_images", 0))
    dataset, image_directory = model.training_data.locate_dataset(data, images, options, selection)
    records = [
        record for record in dataset.log_problems().select_split("val") if not model.training_data.is_skipped(record)
    ]
    features = [model.load_features(records, image_directory)]
    if isinstance(pipeline, RetrievalPipeline):
        ranks = pipeline.compute_ranks(records, features).image_ranks
        captions = [""] * len(records)
        scores = (-ranks).tolist()
        labels = [f"Its own caption ranks {rank + 1}" for rank in ranks]
    else:
        decoder = pipeline.get_decoder(pipeline.build_options())
        captions = decoder.decode_captions([model.all_variables], features, pipeline.vocabulary)
        metric, scores = compute_image_scores(captions, [record.captions for record in records])
        labels = [f"{metric} {score:.0f}" for score in scores]
    has_images = model.config.encoder != region_files.NAME
    paths = resolve_images(records, image_directory) if has_images else [None] * len(records)
    return [Example(*fields) for fields in zip(records, paths, captions, scores, labels, strict=True)]
