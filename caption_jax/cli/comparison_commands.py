"""The `compare` and `sweep` commands."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import caption_jax
from caption_jax.cli.options import (
    DATA_HELP,
    AsJson,
    CaptionColumn,
    ImageColumn,
    Images,
    MoreSettings,
    Settings,
    SplitColumn,
    check_plot_path,
    name_columns,
    parse_overrides,
)
from caption_jax.cli.printing import print_line
from caption_jax.common import console, output_kinds
from caption_jax.common.errors import UserError, format_names

TableFormat = Annotated[str, Option("--format", help="table, markdown, latex, csv or json.")]
Plot = Annotated[Path | None, Option(help="A .png, .svg or .pdf file for a plot of the differences.")]
Resamples = Annotated[int, Option(help="The number of bootstrap resamples.")]


def _check_output_options(table_format: str, plot: Path | None) -> None:
    from caption_jax.report.comparison import check_table_format

    check_table_format(table_format)
    check_plot_path(plot, output_kinds.COMPARISON_PLOT)


def _print_comparison(result: dict[str, Any], table_format: str, plot: Path | None) -> None:
    print_line(caption_jax.format_comparison(result, table_format))
    if any(system["seeds"] == 1 for system in result["systems"]):
        console.log_info("One run per system shows only the variation between images, not that between seeds.")
    if plot:
        caption_jax.plot_comparison(result, plot)
        console.log_info(f"Plot: {plot}")


def compare_systems(
    systems: Annotated[list[str], Argument(metavar="RUN_OR_FILE...", help="Models or prediction files.")],
    references: Annotated[str | None, Option(help=f"{DATA_HELP} By default, the first model's data.")] = None,
    split: Annotated[str | None, Option(help="By default, test for models and all references for files.")] = None,
    images: Images = None,
    image_column: ImageColumn = None,
    caption_column: CaptionColumn = None,
    split_column: SplitColumn = None,
    held_out: Annotated[str, Option(metavar="A,B", help="Objects to report F1 for.")] = "",
    resamples: Resamples = 1000,
    meteor: Annotated[bool, Option(help="Add the mean METEOR, which needs Java.")] = False,
    table_format: TableFormat = "table",
    plot: Plot = None,
    as_json: AsJson = False,
) -> None:
    """Test each system against the first. Runs that differ only in their seed are averaged."""
    _check_output_options(table_format, plot)
    options = name_columns(image_column, caption_column, split_column)
    options |= {"images": images, "held_out": held_out}
    result = caption_jax.compare(systems, references, split, resamples=resamples, meteor=meteor, **options)
    _print_comparison(result, "json" if as_json else table_format, plot)


def sweep_settings(
    config: Annotated[str, Argument(help="A name such as sat_soft, or a config file.")],
    data: Annotated[str, Option(help=DATA_HELP)],
    out: Annotated[str, Option(help="The directory for the runs.")],
    grid: Annotated[list[str] | None, Option(metavar="KEY=A,B", help="The values of one key. Repeatable.")] = None,
    seeds: Annotated[int, Option(help="The number of seeds of each setting.")] = 3,
    split: Annotated[str, Option(help="The split to compare on. Use val to choose hyperparameters.")] = "test",
    images: Images = None,
    image_column: ImageColumn = None,
    caption_column: CaptionColumn = None,
    split_column: SplitColumn = None,
    init: Annotated[str | None, Option(help="A model whose best weights initialize every run.")] = None,
    settings: Settings = None,
    resamples: Resamples = 1000,
    table_format: TableFormat = "table",
    plot: Plot = None,
    as_json: AsJson = False,
    more_settings: MoreSettings = None,
) -> None:
    """Train a grid of settings with several seeds, and compare them. Repeat the command to resume."""
    _check_output_options(table_format, plot)
    keys = [text.partition("=")[0].strip() for text in grid or ()]
    if any("=" not in text for text in grid or ()) or len(set(keys)) < len(keys):
        raise UserError(f"Write --grid KEY=A,B once for each key, not {format_names(grid or ())}.")
    values = {key: [value.strip() for value in text.split(",")] for key, text in parse_overrides(grid).items()}
    options = name_columns(image_column, caption_column, split_column)
    options |= {"images": images, "init": init}
    options |= {"overrides": parse_overrides(settings, more_settings), "resamples": resamples}
    result = caption_jax.sweep(config, data, out, values, seeds=seeds, split=split, **options)
    _print_comparison(result, "json" if as_json else table_format, plot)
