"""The result types of captioning and search."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from caption_jax.data.images import ImageLike
from caption_jax.report.page import render_notebook_html


@dataclass
class CaptionResult:
    """The result of `CaptionPipeline.describe` for one image. A notebook displays it with its attention maps.

    Attributes:
        image: The input image.
        caption: The best caption.
        words: The words of `caption`.
        n_best: (caption, score) pairs, starting with `caption`.
        attention: The region weights for each word, `[word, region]`. An ensemble returns those of its first model.
        channel_attention: SCA-CNN's channel weights for each word, `[word, channel]`.
        boxes: Each region's (left, top, right, bottom) from 0 to 1, `[region, 4]`, or `None` for a square grid.
        error: The reason why the image could not be read, or `None`.
        pointer: The weight of LSTM-P's copying layer for each word, `[word]`.
        copied: For each word, whether copying contributed more than half of its probability.
    """

    image: ImageLike
    caption: str = ""
    words: list[str] = field(default_factory=list)
    n_best: list[tuple[str, float]] = field(default_factory=list)
    attention: Float[np.ndarray, "word region"] | None = None
    channel_attention: Float[np.ndarray, "word channel"] | None = None
    boxes: Float[np.ndarray, "region 4"] | None = None
    error: str | None = None
    pointer: Float[np.ndarray, " word"] | None = None
    copied: list[bool] | None = None

    def build_entry(self) -> dict[str, Any]:
        """Return a line of `caption --json`: `image`, `caption`, and `n_best` if there are several candidates."""
        entry: dict[str, Any] = {"image": str(self.image), "caption": self.caption}
        if len(self.n_best) > 1:
            entry["n_best"] = [{"caption": text, "score": score} for text, score in self.n_best]
        return entry

    def _repr_html_(self) -> str:
        return render_notebook_html("captions", [self])


@dataclass
class Hit:
    """One result of `RetrievalPipeline.search`.

    Attributes:
        image: The path of the image.
        score: The similarity of the text and the image's best view, averaged over an ensemble.
        view: The index of the best view. An ensemble returns that of its first model.
        attention: That view's region weights, `[region]`.
        boxes: The regions' boxes, as in `CaptionResult`.
    """

    image: Path
    score: float
    view: int
    attention: Float[np.ndarray, " region"]
    boxes: Float[np.ndarray, "region 4"] | None

    def _repr_html_(self) -> str:
        return render_notebook_html("hits", [self])


class Hits(list[Hit]):
    """A list of search results, which a notebook displays as a gallery."""

    def _repr_html_(self) -> str:
        return render_notebook_html("hits", self)
