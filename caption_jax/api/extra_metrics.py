"""The optional metrics of `evaluate` and `score`, which `--metrics` selects."""

from collections.abc import Callable, Sequence
from pathlib import Path

from caption_jax.common import console
from caption_jax.common.errors import UserError, format_names, parse_name_list
from caption_jax.common.files import PathLike
from caption_jax.data.records import Dataset, Record
from caption_jax.evaluation.chair import ChairScorer
from caption_jax.evaluation.diversity import compute_diversity
from caption_jax.evaluation.scores import Scores

_NAMES = ("chair", "siglip_score", "diversity")


class ExtraMetrics:
    """The requested metrics. Their inputs are checked before any caption is decoded.

    Args:
        names: The metrics, as a list or a comma-separated string.
        instances: The COCO instance annotation files for `chair`. The default is those beside the captions.

    Raises:
        UserError: A name is unknown, or `instances` is given without `chair`.
    """

    def __init__(self, names: str | Sequence[str], instances: PathLike | Sequence[PathLike] | None) -> None:
        self.names = [name.lower() for name in parse_name_list(names)]
        if unknown := [name for name in self.names if name not in _NAMES]:
            raise UserError(f"--metrics has no {format_names(unknown)}. Choose from {format_names(_NAMES)}.")
        if instances and "chair" not in self.names:
            raise UserError("--instances applies only to CHAIR. Add --metrics chair.")
        paths = instances if isinstance(instances, list | tuple) else [instances] if instances else []
        self._instance_paths = [Path(path).expanduser() for path in paths]  # type: ignore[arg-type]

    def prepare_scorer(
        self, records: Sequence[Record], root: Path, image_directory: Path, read_training_data: Callable[[], Dataset]
    ) -> Callable[[Sequence[str]], Scores]:
        """Read the annotations that the metrics need.

        Args:
            records: The images to score.
            root: The data set's directory.
            image_directory: The directory of the images.
            read_training_data: Returns the data set whose train split defines which captions are novel.

        Returns:
            A function from one caption per record to the scores.

        Raises:
            UserError: CHAIR's annotations are missing or invalid.
        """
        chair = None
        if "chair" in self.names:
            paths = self._instance_paths or sorted([*root.glob("instances_*.json"), *root.glob("*/instances_*.json")])
            if not paths:
                raise UserError("CHAIR needs COCO's instance annotations. Pass instances_val2014.json as --instances.")
            chair = ChairScorer(records, paths)

        def compute_scores(captions: Sequence[str]) -> Scores:
            scores: Scores = dict(chair.compute_scores(captions)) if chair else {}
            if "siglip_score" in self.names:
                # Only this metric needs JAX.
                from caption_jax.inference.siglip_score import compute_siglip_score

                scores["SigLIPScore"] = compute_siglip_score(captions, records, image_directory)
            if "diversity" in self.names:
                scores |= compute_diversity(captions, _read_training_captions(read_training_data))
            return scores

        return compute_scores


def _read_training_captions(read_training_data: Callable[[], Dataset]) -> list[str] | None:
    try:
        return [caption for record in read_training_data().select_split("train") for caption in record.captions]
    except UserError as error:
        console.log_warning(f"novel_captions is unavailable, because the training captions are. {error}")
        return None
