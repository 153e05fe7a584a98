"""The `bench` command, which prints each row as it is measured."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import caption_jax
from caption_jax.cli.options import AsJson, check_plot_path
from caption_jax.cli.printing import print_line
from caption_jax.common import console, output_kinds
from caption_jax.common.errors import UserError


def run_benchmark(
    model: Annotated[list[str] | None, Option(help="A config, resnet50 or siglip. Repeatable.")] = None,
    task: Annotated[list[str] | None, Option(help="train, greedy, beam, scst, retrieve or encode. Repeatable.")] = None,
    shape: Annotated[
        list[str] | None, Option(help="small, large, or xlarge (128 images per batch). Repeatable.")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="The small shape, few rounds, and no torch.compile.")] = False,
    full: Annotated[bool, Option("--full", help="Every row, in float32 and bfloat16. Resumable.")] = False,
    commands: Annotated[
        bool, Option("--commands", help="Time whole train and caption commands instead. Needs no PyTorch.")
    ] = False,
    plot: Annotated[Path | None, Option(help="A .png, .svg or .pdf file for a plot of the ratios.")] = None,
    profile: Annotated[
        Path | None, Option(metavar="DIR", help="A new directory for JAX and PyTorch traces of each row.")
    ] = None,
    jobs: Annotated[int, Option(help="The number of rows to compile in parallel. Rows are timed one at a time.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Time XLA against PyTorch on this device. Needs the extra `bench`."""
    if commands:
        if task or full or plot or profile:
            raise UserError("--commands takes only --model, --shape and --json.")
        _print_command_rows(model or ["sat_soft"], shape or ["small"], as_json)
        return
    from caption_jax.bench import output

    if quick and full:
        raise UserError("Choose one of --quick and --full.")
    check_plot_path(plot, output_kinds.BENCHMARK_PLOT)
    rows: list[dict[str, Any]] = []
    depth = "quick" if quick else "full" if full else "default"
    for row in caption_jax.benchmark(model, task, depth, shapes=shape, jobs=jobs, profile=profile):
        if not rows and not as_json:
            print_line(f"{row['device']}. Pairs are JAX/PyTorch.\n{output.HEADER}")
        rows.append(row)
        print_line(json.dumps(row) if as_json else output.format_row(row))
    if plot:
        caption_jax.plot_benchmark(rows, plot)
        console.log_info(f"Plot: {plot}")


def _print_command_rows(models: list[str], shapes: list[str], as_json: bool) -> None:
    from caption_jax.bench import commands

    rows = (row for model in models for shape in shapes for row in commands.benchmark_commands(model, shape))
    for index, row in enumerate(rows):
        if not index and not as_json:
            print_line(commands.HEADER)
        print_line(json.dumps(row) if as_json else commands.format_row(row))
