"""Matplotlib figures of attention and of training metrics."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from caption_jax.common import console
from caption_jax.common.errors import UserError
from caption_jax.data.images import load_image
from caption_jax.report.fonts import select_font_families
from caption_jax.report.page import reshape_to_grid, select_top_boxes
from caption_jax.report.protocols import CaptionLike

_TILE_INCHES = 1.7
_TILE_PIXELS = 360
_MAX_OVERLAY_OPACITY = 0.85


class NotebookFigure(Figure):
    """A Matplotlib figure that renders itself in a notebook without pyplot."""

    def _repr_png_(self) -> bytes:
        self.savefig(content := io.BytesIO(), format="png")
        return content.getvalue()


def build_text_options(text: str) -> dict[str, Any]:
    """Return the properties that display `text` literally, without mathtext or TeX."""
    return {"parse_math": False, "usetex": False, "fontfamily": select_font_families(text)}


def _build_title_options(text: str) -> dict[str, Any]:
    label = console.escape_control_characters(text)
    return {"label": label, **build_text_options(label)}


def plot_attention(result: CaptionLike, columns: int = 6) -> Figure:
    """Plot an image, followed by one tile per word that shows the attention weights.

    Args:
        result: A result of a loaded model's `describe`.
        columns: The maximum number of tiles in a row.

    Returns:
        The figure.

    Raises:
        UserError: The result has no attention weights, or its image cannot be loaded.
    """
    if result.attention is None:
        raise UserError(
            f"This result has no attention to plot: {result.error or 'its model has no spatial attention'}."
        )
    image = load_image(result.image)
    tile_count = len(result.words) + 1
    image.thumbnail((_TILE_PIXELS, _TILE_PIXELS))
    columns = min(columns, tile_count)
    aspect = min(image.height / image.width, 2)
    row_count = -(-tile_count // columns)
    figure = NotebookFigure(
        figsize=(_TILE_INCHES * columns, (_TILE_INCHES * aspect + 0.3) * row_count), layout="constrained"
    )
    image_options: dict[str, Any] = {"extent": (0, 1, 1, 0), "aspect": aspect}
    for tile_index in range(tile_count):
        axes = figure.add_subplot(row_count, columns, tile_index + 1)
        axes.imshow(image, **image_options)
        axes.set_axis_off()
        if tile_index == 0:
            continue
        weights = result.attention[tile_index - 1]
        axes.set_title(**_build_title_options(result.words[tile_index - 1]))
        if result.boxes is None:
            opacity = _MAX_OVERLAY_OPACITY * (1 - reshape_to_grid(weights / weights.max()))
            axes.imshow(np.dstack([np.zeros((*opacity.shape, 3)), opacity]), interpolation="bicubic", **image_options)
        else:
            for box, alpha in select_top_boxes(weights, result.boxes):
                axes.add_patch(Rectangle(tuple(box[:2]), *(box[2:] - box[:2]), fill=False, color="gold", alpha=alpha))
    return figure


def plot_metrics(runs: Mapping[str, Sequence[Mapping[str, Any]]], names: Sequence[str]) -> Figure:
    """Plot metrics against the training step.

    Args:
        runs: A mapping from legend label to the result of `caption_jax.metrics`.
        names: The metrics to plot.

    Returns:
        A figure with one panel per metric, and in it one line for each run that logged the metric.
    """
    figure = NotebookFigure(figsize=(3.2 * len(names), 2.8), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        axes.set_title(**_build_title_options(name))
        axes.set_xlabel("step")
        labels = []
        for run_index, (label, entries) in enumerate(runs.items()):
            points = [(entry["step"], entry[name]) for entry in entries if isinstance(entry.get(name), int | float)]
            if points:
                axes.plot(*zip(*points, strict=True), color=f"C{run_index}", marker="." if len(points) < 40 else "")
                labels.append(console.escape_control_characters(label))
        for text in axes.legend(axes.lines, labels).texts if labels else ():
            text.set_parse_math(False)
            text.set_fontfamily(select_font_families(text.get_text()))
    return figure
