"""Renders the result of `compare` as a table or a plot. It imports Matplotlib only for the plot."""

import csv
import io
import json
import re
from collections.abc import Mapping
from typing import Any

from caption_jax.common import console
from caption_jax.common.errors import UserError, format_names
from caption_jax.common.files import PathLike
from caption_jax.common.output_kinds import COMPARISON_CREATOR, COMPARISON_PLOT, check_plot_suffix
from caption_jax.common.outputs import open_output
from caption_jax.common.spreadsheet_text import escape_formula

TABLE_FORMATS = ("table", "markdown", "latex", "csv", "json")
_HEADER = ("Metric", "System", "Seeds", "Mean", "95% interval", "Difference", "95% interval", "p")
_LATEX_COMMANDS = {"\\": "textbackslash", "~": "textasciitilde", "^": "textasciicircum"}
_LATEX_COMMANDS |= {"<": "textless", ">": "textgreater", "|": "textbar"}
_PLOTTED_METRICS = ("BLEU-4", "CIDEr", "F1", "i2t_R@1", "t2i_R@1")

Comparison = Mapping[str, Any]


def _list_rows(result: Comparison) -> list[list[Any]]:
    """Return the metric, system, seeds, mean, its bounds, the difference, its bounds and the p-value, or `None`s."""
    tests = {(row["system"], row["metric"]): row for row in result["comparisons"]}
    return [
        [
            *(metric, system["name"], system["seeds"], system[metric], *system["intervals"].get(metric, (None, None))),
            *map(tests.get((system["name"], metric), {}).get, ("difference", "ci_low", "ci_high", "p_value")),
        ]
        for metric in (*result["metrics"], "METEOR")
        for system in result["systems"]
        if metric in system
    ]


def _format_cells(row: list[Any]) -> list[str]:
    metric, name, seed_count, mean, low, high, difference, difference_low, difference_high, p_value = row
    cells = [metric, " ".join(console.escape_control_characters(name).split()), str(seed_count), f"{mean:.1f}"]
    cells.append("" if low is None else f"{low:.1f} to {high:.1f}")
    if difference is None:
        return [*cells, "", "", ""]
    p_text = "<0.001" if p_value < 0.001 else f"{p_value:.3f}"
    return [*cells, f"{difference:+.1f}", f"{difference_low:+.1f} to {difference_high:+.1f}", p_text]


def _escape_latex(text: str) -> str:
    def escape_character(match: re.Match[str]) -> str:
        return rf"\{_LATEX_COMMANDS[match[0]]}{{}}" if match[0] in _LATEX_COMMANDS else rf"\{match[0]}"

    return re.sub(r"[\\~^<>|&%$#_{}]", escape_character, text)


def check_table_format(table_format: str) -> None:
    """Raise `UserError` unless `table_format` is one of `TABLE_FORMATS`."""
    if table_format not in TABLE_FORMATS:
        raise UserError(f"--format must be one of {format_names(TABLE_FORMATS)}, not {table_format}.")


def format_comparison(result: Comparison, table_format: str = "table") -> str:
    """Format a comparison, with one row per metric and system.

    Args:
        result: The result of `compare` or `sweep`.
        table_format: `table`, `markdown`, `latex` (which needs the package booktabs), `csv` or `json`.

    Returns:
        The text, without a final line break.

    Raises:
        UserError: `table_format` is unknown.
    """
    check_table_format(table_format)
    if table_format == "json":
        return json.dumps(result)
    if table_format == "csv":
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        writer.writerow("metric system seeds mean mean_low mean_high difference ci_low ci_high p_value".split())  # noqa: SIM905
        writer.writerows([metric, escape_formula(name), *values] for metric, name, *values in _list_rows(result))
        return text.getvalue().removesuffix("\n")
    rows = [list(_HEADER), *map(_format_cells, _list_rows(result))]
    if table_format == "markdown":
        lines = [" | ".join(re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", cell) for cell in row) for row in rows]
        return "\n".join(f"| {line} |" for line in (lines[0], " | ".join(["---"] * 2 + ["---:"] * 6), *lines[1:]))
    if table_format == "latex":
        header, *lines = (" & ".join(map(_escape_latex, row)) + r" \\" for row in rows)
        return "\n".join(
            [r"\begin{tabular}{llrrrrrr}", r"\toprule", header, r"\midrule", *lines, r"\bottomrule", r"\end{tabular}"]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligned = (
        [(str.ljust if index < 2 else str.rjust)(cell, widths[index]) for index, cell in enumerate(row)] for row in rows
    )
    return "\n".join("  ".join(row).rstrip() for row in aligned)


def plot_comparison(result: Comparison, path: PathLike | None = None) -> Any:
    """Plot each system's difference from the first with its interval, or the means if there is one system.

    Args:
        result: The result of `compare` or `sweep`.
        path: If given, the figure is also saved there, in the format of the suffix: `.png`, `.svg` or `.pdf`.

    Returns:
        The Matplotlib figure, with a panel for each of BLEU-4, CIDEr, F1 and R@1 that `result` has.

    Raises:
        UserError: If `path` has another suffix, or is an existing file that is not a comparison plot.
    """
    from caption_jax.report.figures import NotebookFigure, build_text_options

    suffix = check_plot_suffix(path) if path else ""
    metrics, names = [m for m in _PLOTTED_METRICS if m in result["metrics"]], [s["name"] for s in result["systems"]]
    width = 3 * len(metrics) + 0.08 * min(max(map(len, names)), 100)
    figure = NotebookFigure(figsize=(width, 1.3 + 0.35 * len(names)), layout="constrained")
    for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False, sharey=True)[0], metrics, strict=True):
        for position, row in enumerate(row for row in _list_rows(result) if row[0] == metric):
            value, low, high = row[3:6] if len(names) == 1 else row[6:9] if position else (0, 0, 0)
            axes.errorbar(value, position, xerr=[[value - low], [high - value]], fmt="o", color="C0", capsize=3)
        if len(names) > 1:
            axes.axvline(0, color="grey", linestyle="--", linewidth=1)
        axes.set_xlabel(f"{metric}{', difference' * (len(names) > 1)}")
        axes.set_yticks(range(len(names)), [console.escape_control_characters(name)[-100:] for name in names])
        axes.set_ylim(len(names) - 0.5, -0.5)
        for label in axes.get_yticklabels():
            label.set(**build_text_options(label.get_text()))
    if path:
        with open_output(path, COMPARISON_PLOT) as file:
            figure.savefig(file, format=suffix[1:], dpi=150, metadata={"Creator": COMPARISON_CREATOR})
    return figure
