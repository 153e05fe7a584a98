"""Formats the results and errors of commands for the terminal."""

import json
from collections.abc import Mapping
from typing import Any

from caption_jax.common import console
from caption_jax.common.files import describe_os_error

_SEPARATOR_ESCAPES = {ord(character): ascii(character)[1:-1] for character in "\t\n\u2028\u2029"}


def format_error(error: Exception) -> str:
    """Format an expected error for the terminal.

    Args:
        error: A `UserError` or an `OSError`.

    Returns:
        The message, without a traceback or an error number.
    """
    if not isinstance(error, OSError):
        return f"Error: {error}"
    location = f"cannot access {error.filename}: " if error.filename else ""
    return f"Error: {location}{describe_os_error(error)}"


def print_line(text: str) -> None:
    """Print to stdout with control characters escaped, and flush.

    Args:
        text: The text, which may contain untrusted file names or captions.
    """
    print(console.escape_control_characters(text), flush=True)


def print_fields(*fields: object) -> None:
    """Print one line of tab-separated fields. A tab or a line break inside a field is escaped.

    Args:
        *fields: The values, which may be untrusted file names or captions.
    """
    print_line("\t".join(str(field).translate(_SEPARATOR_ESCAPES) for field in fields))


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return " to ".join(map(_format_value, value))
    return f"{value:.2f}" if isinstance(value, float) else str(value)


def print_scores(scores: Mapping[str, Any], as_json: bool) -> None:
    """Print scores as a table or as JSON.

    Args:
        scores: The scores by metric name. The table omits those that are None.
        as_json: Whether to print one JSON object.
    """
    if as_json:
        return print_line(json.dumps(scores))
    for name, value in scores.items():
        if name == "objects":
            for object_name, object_scores in value.items():
                f1, interval = _format_value(object_scores["F1"]), _format_value(object_scores["interval"])
                print_line(f"  {object_name:<18}{f1} ({interval}), {object_scores['images']} images")
        elif value is not None:
            print_line(f"{name:<20}{_format_value(value)}")


def print_budget(budget: Mapping[str, Any], as_json: bool) -> None:
    """Print the result of `caption_jax.plan_training` as a table with sizes in MB, or as JSON."""
    if as_json:
        return print_line(json.dumps(budget))
    for name, value in budget.items():
        text = f"{value / 1e6:,.1f} MB" if "_bytes" in name else f"{value:,}" if type(value) is int else str(value)
        print_line(f"{name.replace('_', ' '):<28}{text:>16}")


def print_dataset_summary(summary: Mapping[str, Any], as_json: bool) -> None:
    """Print the format, splits and problems of a dataset.

    Args:
        summary: The result of `caption_jax.inspect`.
        as_json: Whether to print one JSON object.
    """
    if as_json:
        return print_line(json.dumps(summary))
    print_line(f"Format: {summary['format']}. Vocabulary: {summary['vocabulary']} words.")
    for name, split in summary["splits"].items():
        print_line(
            f"{name:<6}{split['images']:>8} images{split['captions']:>9} captions"
            f"{split['unknown_word_rate']:>8.1%} unknown words"
        )
    for line in [f"Problem: {problem}" for problem in summary["problems"]] or ["No problems."]:
        print_fields(line)
