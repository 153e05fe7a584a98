"""The commands of `caption-jax`. Each parses its arguments, calls the Python API and prints the result.

The docstring of a command is its `--help` text. Modules that are slow to load are imported inside functions, so that
`--help` is fast.
"""

import atexit
import gc
import json
import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import caption_jax
from caption_jax.cli import bench_command, cache_commands, comparison_commands
from caption_jax.cli.options import (
    DATA_HELP,
    MODEL_HELP,
    AsJson,
    Beam,
    CaptionColumn,
    Coordinator,
    Distributed,
    HostCount,
    HostIndex,
    ImageColumn,
    Images,
    Instances,
    Meteor,
    Metrics,
    MoreSettings,
    Settings,
    Spice,
    SplitColumn,
    check_report_path,
    name_columns,
    parse_overrides,
)
from caption_jax.cli.printing import (
    format_error,
    print_budget,
    print_dataset_summary,
    print_fields,
    print_line,
    print_scores,
)
from caption_jax.common import console, output_kinds
from caption_jax.common.errors import UserError

app = typer.Typer(
    help="Attention-based image captioning in JAX.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(cache_commands.app, name="cache")


@contextmanager
def _connect_hosts(distributed: bool, *host_arguments: Any) -> Iterator[None]:
    """Join the other hosts if a multi-host flag is given, and exit promptly if the body fails."""
    if not distributed and all(flag is None for flag in host_arguments):
        yield
        return
    # The CPU collectives library logs to stdout, which is reserved for the result.
    saved_stdout = os.dup(1)
    os.dup2(2, 1)
    caption_jax.join_hosts(*host_arguments)
    try:
        yield
    except Exception as error:
        message = format_error(error) if isinstance(error, UserError | OSError) else traceback.format_exc()
        console.log_info(message, "red")
        # Give the other hosts time to report the error. Then skip JAX's shutdown barrier, which would wait for
        # minutes if another host continues.
        time.sleep(1)
        os._exit(1)
    os.dup2(saved_stdout, 1)


@app.callback()
def _load_definitions(
    define: Annotated[list[Path] | None, Option(help="A Python file that registers a custom model.")] = None,
) -> None:
    for path in define or ():
        from caption_jax.config.loader import run_python_file

        run_python_file(path)


@app.command("demo")
def run_demo(
    out: Annotated[Path, Option(help="The directory for the run and its report.")] = Path("caption-jax-demo"),
    as_json: AsJson = False,
) -> None:
    """Train on generated data, score the model and write an attention report. Downloads nothing."""
    print_scores(caption_jax.demo(out), as_json)


@app.command("inspect")
def inspect_dataset(
    data: Annotated[str, Argument(help=DATA_HELP)],
    images: Images = None,
    image_column: ImageColumn = None,
    caption_column: CaptionColumn = None,
    split_column: SplitColumn = None,
    records: Annotated[bool, Option("--records", help="Print one JSON line per image instead.")] = False,
    as_json: AsJson = False,
) -> None:
    """Report the contents of a dataset and all of its problems."""
    columns = name_columns(image_column, caption_column, split_column)
    if records:
        from caption_jax.data.formats.columns import ReadOptions
        from caption_jax.data.reading import read_dataset

        for record in read_dataset(data, ReadOptions(**columns)).log_problems().list_assigned_records():
            print_line(json.dumps({"image": record.image, "split": record.split, "captions": record.captions}))
        return
    print_dataset_summary(caption_jax.inspect(data, images, **columns), as_json)


@app.command("train")
def train_model(
    config: Annotated[str, Argument(help="A name such as sat_soft or sat_soft:paper, or a config file.")],
    data: Annotated[str, Option(help=DATA_HELP)],
    out: Annotated[str | None, Option(help="The run directory, or a gs:// URL. Required unless --dry-run.")] = None,
    images: Images = None,
    image_column: ImageColumn = None,
    caption_column: CaptionColumn = None,
    split_column: SplitColumn = None,
    init: Annotated[str | None, Option(help="A model whose best weights initialize the run.")] = None,
    settings: Settings = None,
    distributed: Distributed = False,
    coordinator: Coordinator = None,
    hosts: HostCount = None,
    host_index: HostIndex = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only lower the step, and print the run's budget.")] = False,
    devices: Annotated[int | None, Option(help="With --dry-run: the number of accelerators on all hosts.")] = None,
    as_json: AsJson = False,
    more_settings: MoreSettings = None,
) -> None:
    """Extract features, train, validate and save the best checkpoint. Repeat the command to resume."""
    overrides = parse_overrides(settings, more_settings)
    options = name_columns(image_column, caption_column, split_column)
    options |= {"images": images, "init": init}
    if dry_run:
        options |= {"devices": devices, "hosts": 1 if hosts is None else hosts}
        return print_budget(caption_jax.plan_training(config, data, overrides=overrides, **options), as_json)
    if out is None or devices is not None:
        raise UserError("train needs --out." if out is None else "--devices applies only to --dry-run.")
    with _connect_hosts(distributed, coordinator, hosts, host_index):
        scores = caption_jax.train(config, data, out, overrides=overrides, **options)
    print_scores(scores, as_json)


@app.command("evaluate")
def evaluate_model(
    models: Annotated[
        list[str] | None, Argument(metavar="MODEL...", help=f"{MODEL_HELP} Several form an ensemble.")
    ] = None,
    data: Annotated[str | None, Option(help=f"{DATA_HELP} By default, the model's training data.")] = None,
    images: Images = None,
    image_column: ImageColumn = None,
    caption_column: CaptionColumn = None,
    split_column: SplitColumn = None,
    split: Annotated[str, Option(help="train, val or test.")] = "test",
    beam: Beam = None,
    folds: Annotated[int, Option(help="For camera: rank this many equal parts separately. 5 is COCO's 1K.")] = 1,
    settings: Settings = None,
    out: Annotated[str | None, Option(help="The file for the predictions; by default in the run directory.")] = None,
    meteor: Meteor = True,
    spice: Spice = False,
    metrics: Metrics = "",
    instances: Instances = None,
    distributed: Distributed = False,
    coordinator: Coordinator = None,
    hosts: HostCount = None,
    host_index: HostIndex = None,
    as_json: AsJson = False,
) -> None:
    """Score a model on a split. A captioner's predictions are saved in COCO's results format."""
    overrides = parse_overrides(settings)
    with _connect_hosts(distributed, coordinator, hosts, host_index):
        scores = caption_jax.evaluate(
            models or None,
            data,
            images=images,
            split=split,
            beam=beam,
            folds=folds,
            overrides=overrides,
            out=out,
            meteor=meteor,
            spice=spice,
            metrics=metrics,
            instances=instances,
            **name_columns(image_column, caption_column, split_column),
        )
    print_scores(scores, as_json)


@app.command("caption")
def caption_images(
    sources: Annotated[list[str], Argument(metavar="IMAGE_OR_DIRECTORY...", help="Also .tar or .parquet shards.")],
    model: Annotated[
        list[str] | None, Option(help=f"{MODEL_HELP} Repeat it for an ensemble. By default, pretrained:smolvlm.")
    ] = None,
    beam: Beam = None,
    objects: Annotated[str, Option(metavar="A,B", help="Additional object names for an lstm_p model.")] = "",
    settings: Settings = None,
    report: Annotated[Path | None, Option(help="An HTML file to write, with the attention over each word.")] = None,
    out: Annotated[
        str | None, Option(help="A .jsonl, .csv or COCO .json file to write. Repeat the command to resume.")
    ] = None,
    sidecar: Annotated[bool, Option("--sidecar", help="Write a .txt file beside each image that has none.")] = False,
    as_json: AsJson = False,
) -> None:
    """Caption images."""
    images: list[Any] = [source if "://" in source else Path(source) for source in sources]
    check_report_path(report, output_kinds.ATTENTION_REPORT)
    if report and (out or sidecar):
        raise UserError("--report cannot be combined with --out or --sidecar, which skip the images that are done.")
    pipeline = caption_jax.load(model or None, parse_overrides(settings), beam=beam, objects=objects)
    if out or sidecar:
        console.log_info(f"Captioned {pipeline.write_captions(images, out, sidecar)} images.")
        return
    report_results, failures = [], []
    for result in pipeline.describe(images, attention_maps=report is not None):
        if report:
            report_results.append(result)
        if result.error:
            failures.append(f"  {result.image}: {result.error}")
        elif as_json:
            print_line(json.dumps(result.build_entry()))
        else:
            for text, _ in result.n_best:
                print_fields(result.image, text)
    if report:
        caption_jax.write_report(report_results, report)
        console.log_info(f"Report: {report}")
    if failures:
        raise UserError("\n".join(["These images could not be read. Fix or omit them:", *failures]))


@app.command("search")
def search_images(
    text: Annotated[str, Argument(help="The text query.")],
    model: Annotated[list[str], Option(help="A camera model. Repeat it for an ensemble.")],
    images: Annotated[Path, Option(help="The image directory. Its index is cached and updated.")],
    top: Annotated[int, Option(help="The number of hits to print.")] = 10,
    settings: Settings = None,
    report: Annotated[Path | None, Option(help="An HTML gallery to write, with the regions that matched.")] = None,
    as_json: AsJson = False,
) -> None:
    """Find images by text."""
    check_report_path(report, output_kinds.SEARCH_GALLERY)
    hits = caption_jax.load(model, parse_overrides(settings)).search(text, images, top=top)
    for hit in hits:
        if as_json:
            print_line(json.dumps({"image": str(hit.image), "score": hit.score}))
        else:
            print_fields(f"{hit.score:.4f}", hit.image)
    if report:
        caption_jax.write_gallery(hits, report, text)
        console.log_info(f"Gallery: {report}")


@app.command("score")
def score_predictions(
    predictions: Annotated[Path, Argument(help="A COCO results file, or the output of `caption --json`.")],
    references: Annotated[str, Option(help=DATA_HELP)],
    split: Annotated[str | None, Option(help="The split to score; by default all of the references.")] = None,
    image_column: ImageColumn = None,
    caption_column: CaptionColumn = None,
    split_column: SplitColumn = None,
    held_out: Annotated[str, Option(metavar="A,B", help="Objects to report F1 for.")] = "",
    meteor: Meteor = True,
    spice: Spice = False,
    metrics: Metrics = "",
    instances: Instances = None,
    images: Annotated[Path | None, Option(help="The directory of the images, for siglip_score.")] = None,
    as_json: AsJson = False,
) -> None:
    """Score captions from any system. Needs no image files."""
    options = name_columns(image_column, caption_column, split_column)
    options |= {"metrics": metrics, "instances": instances, "images": images}
    scores = caption_jax.score(predictions, references, split, held_out=held_out, meteor=meteor, spice=spice, **options)
    print_scores(scores, as_json)


@app.command("export")
def export_model(
    run: Annotated[str, Argument(help=MODEL_HELP)],
    out: Annotated[str, Argument(help="A new directory, or a gs:// URL.")],
    half: Annotated[bool, Option("--half", help="Store matrices in float16, at half the size.")] = False,
) -> None:
    """Write a small, self-contained model directory."""
    caption_jax.export(run, out, half=half)


@app.command("summarize")
def summarize_run(
    run: Annotated[str, Argument(help="The run directory.")],
    out: Annotated[Path | None, Option(help="The HTML file; by default summary.html in the run.")] = None,
    data: Annotated[str | None, Option(help="The run's data, if it has moved.")] = None,
    images: Images = None,
    image_column: ImageColumn = None,
    caption_column: CaptionColumn = None,
    split_column: SplitColumn = None,
) -> None:
    """Write a run's report: curves, scores, and its best and worst examples."""
    check_report_path(out, output_kinds.RUN_SUMMARY, "--out")
    columns = name_columns(image_column, caption_column, split_column)
    console.log_info(f"Report: {caption_jax.summarize(run, out, data=data, images=images, **columns)}")


app.command("compare")(comparison_commands.compare_systems)
app.command("sweep")(comparison_commands.sweep_settings)
app.command("bench")(bench_command.run_benchmark)


def main() -> None:
    """Run the command line. Expected errors are printed without a traceback, with exit code 1."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # The interpreter's final collections would traverse all of JAX's objects, just before the process ends.
    atexit.register(gc.freeze)
    try:
        app(prog_name="caption-jax")
    except (UserError, OSError) as error:
        console.log_info(format_error(error), "red")
        sys.exit(1)
