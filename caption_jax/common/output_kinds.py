"""The kinds of output file, and how each is recognized by its content, including files of version 0.1.0."""

import json
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from PIL import Image, ImageColor

from caption_jax.common.errors import UserError
from caption_jax.common.files import PathLike, encode_json

# These also identify a benchmark plot, so keep recognizing them if the plot's colors change.
FASTER_BAR_COLOR, SLOWER_BAR_COLOR = _BAR_COLORS = "#2a7ab0", "#d1603d"

COMPARISON_CREATOR = "caption-jax compare"

_MAX_SNIFFED_BYTES = 4 * 1024**2
_MIN_BAR_PIXELS = 100


@dataclass(frozen=True)
class OutputKind:
    """A kind of output file.

    Attributes:
        description: A noun phrase with its article, for error messages.
        match_content: Whether a binary file at offset 0 is of this kind. It may raise on malformed content.
    """

    description: str
    match_content: Callable[[Any], bool]

    def recognize_file(self, file: IO[bytes] | Any) -> bool:
        """Test whether a file is of this kind.

        Args:
            file: A seekable binary file.

        Returns:
            False if the content is of another kind or cannot be parsed.
        """
        file.seek(0)
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError, Image.DecompressionBombError):
            return self.match_content(file)
        return False


def _match_predictions(file: IO[bytes]) -> bool:
    # References and other systems' results can have the same schema, so the serialization must match too.
    prefix = b'[\n {\n  "image_id": '
    if file.read(len(prefix)) != prefix:
        return False
    content = prefix + file.read()
    captions = {entry["image_id"]: entry["caption"] for entry in json.loads(content)}
    return content == encode_json([{"image_id": image_id, "caption": text} for image_id, text in captions.items()])


def _match_page(title_prefix: bytes, file: IO[bytes]) -> bool:
    content = file.read(_MAX_SNIFFED_BYTES)
    heading = b'<body class="caption-jax">\n<h1 dir="auto">' + title_prefix
    return content.startswith(b"<!doctype html>") and heading in content


def _match_benchmark_plot(file: IO[bytes]) -> bool:
    content = file.read(_MAX_SNIFFED_BYTES)
    rgb_colors = [ImageColor.getrgb(color) for color in _BAR_COLORS]
    if b"Matplotlib" not in content:
        return False
    if content.startswith(b"<?xml"):
        return any(f"fill: {color}".encode() in content for color in _BAR_COLORS)
    if content.startswith(b"%PDF"):
        return not _read_pdf_fill_colors(content).isdisjoint(rgb_colors)
    with Image.open(file) as image:
        histogram = image.convert("RGB").getcolors(image.width * image.height) or []
    return any(color in rgb_colors and count >= _MIN_BAR_PIXELS for count, color in histogram)


def _match_comparison_plot(file: IO[bytes]) -> bool:
    content = file.read(_MAX_SNIFFED_BYTES)
    markers = {b"\x89PNG": b"Creator\0%s", b"%PDF": b"/Creator (%s)", b"<?xml": b"<dc:title>%s</dc:title>"}
    return any(
        content.startswith(start) and marker % COMPARISON_CREATOR.encode() in content
        for start, marker in markers.items()
    )


def _read_pdf_fill_colors(content: bytes) -> set[tuple[int, ...]]:
    colors = set()
    for stream in re.findall(rb"(?s)\bstream\n(.*?)\nendstream", content):
        with suppress(zlib.error):
            stream = zlib.decompressobj().decompress(stream, _MAX_SNIFFED_BYTES)
        for channels in re.findall(rb"\b([\d.]+)\s([\d.]+)\s([\d.]+)\srg\b", stream):
            colors.add(tuple(round(255 * float(channel)) for channel in channels))
    return colors


PREDICTIONS = OutputKind("a predictions file", _match_predictions)
ATTENTION_REPORT = OutputKind("an attention report", partial(_match_page, b"Captions and attention<"))
SEARCH_GALLERY = OutputKind("a search gallery", partial(_match_page, b"Photos of: "))
RUN_SUMMARY = OutputKind("a run summary", partial(_match_page, b"The run "))
COMPARISON_PLOT = OutputKind("a comparison plot", _match_comparison_plot)
BENCHMARK_PLOT = OutputKind("a benchmark plot", _match_benchmark_plot)


def check_plot_suffix(path: PathLike) -> str:
    """Raise `UserError` unless a plot's file has an image extension, and return that extension in lower case."""
    if (suffix := Path(path).suffix.lower()) not in (".png", ".svg", ".pdf"):
        raise UserError(f"A plot must be a .png, .svg or .pdf file, not {path}.")
    return suffix
