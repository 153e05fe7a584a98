"""The benchmark's cases, and their synthetic data."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from caption_jax.common.errors import UserError, format_names

_CAPTIONING_TASKS = ("train", "greedy", "beam", "scst")
ENCODERS = ("resnet50", "siglip")
MODELS = {
    **dict.fromkeys(("sat_soft", "sat_hard", "sca_cnn", "up_down", "aoanet", "lstm_p"), _CAPTIONING_TASKS),
    **dict.fromkeys(("transformer", "smolvlm"), _CAPTIONING_TASKS),
    "camera": ("train", "retrieve"),
    **dict.fromkeys(ENCODERS, ("encode",)),
}
SHAPES = ("small", "large", "xlarge")
TASKS = (*_CAPTIONING_TASKS, "retrieve", "encode")
_DEPTHS = ("quick", "default", "full")

# Without a filter, the depths `quick` and `default` run only these rows, to limit their duration.
_QUICK_ROWS = [(model, "train", "small") for model in ("sat_soft", "up_down", "aoanet", "lstm_p", "camera")]
_DEFAULT_ROWS = [
    *((model, tasks[0], "small") for model, tasks in MODELS.items()),
    ("sat_soft", "train", "large"),
    ("sat_soft", "beam", "large"),
    ("up_down", "greedy", "small"),
    ("aoanet", "scst", "small"),
    ("camera", "retrieve", "small"),
]

# Untrained models do not generate the end token, so both frameworks decode this many steps.
DECODING_STEPS = 16

_TUTORIAL_SIZES = {
    "batch_size": 16,
    "model.feature_width": 0,
    "model.word_width": 512,
    "model.state_width": 512,
    "model.attention_width": 512,
}


def generate_random_features(*shape: int) -> np.ndarray:
    """Generate features that resemble the output of a ReLU.

    Args:
        *shape: The shape of the array, which is also the random seed.

    Returns:
        A non-negative float16 array.
    """
    return np.maximum(np.random.default_rng(shape).standard_normal(shape, np.float32), 0).astype(np.float16)


@dataclass(frozen=True)
class Case:
    """The workload of one benchmark row.

    Attributes:
        model: A key of `MODELS`.
        task: One of the model's tasks.
        shape: `small` is the default config. `large` has the paper's sizes, or for Show, Attend and Tell those of the
            public PyTorch tutorial. `xlarge` is `large` with 128 images in a training batch.
        precision: `auto`, `float32` or `bfloat16`.
        quick: Whether to use one batch per round and omit `torch.compile`.
    """

    model: str
    task: str
    shape: str
    precision: str
    quick: bool = False

    @property
    def _uses_paper_config(self) -> bool:
        return self.shape != "small" and not self.model.startswith("sat_")

    @property
    def config_arguments(self) -> tuple[str, dict[str, Any]]:
        """The name and overrides for `load_config`. They select Adam, norm clipping and leave-one-out SCST."""
        overrides: dict[str, Any] = {
            "precision": self.precision,
            "length_buckets": 1 if self.quick else 4,
            "optimizer.name": "adam",
            "optimizer.learning_rate": 1e-5,
            "optimizer.clip_norm": 1.0,
            "optimizer.clip_value": 0.0,
            "optimizer.l2": 0.0,
        }
        if self.model != "camera":
            overrides |= {
                "stage": "scst" if self.task == "scst" else "xe",
                "loss.sampling_increase": 0.0,
                "scst.baseline": "leave_one_out",
                "decode.beam": 5 if self.task == "beam" else 1,
                "decode.max_length": DECODING_STEPS,
            }
        if self.model == "lstm_p":
            overrides["frozen"] = ("learner",)
        if self.shape != "small" and not self._uses_paper_config:
            overrides |= _TUTORIAL_SIZES
        if self.shape == "xlarge":
            overrides["batch_size"] = 128
        return f"{self.model}:paper" if self._uses_paper_config else self.model, overrides

    @property
    def vocab_size(self) -> int:
        """The number of token ids."""
        if self.model == "smolvlm":
            return 49280
        return 3000 if self.shape == "small" else 9500

    @property
    def language_model_sizes(self) -> tuple[int, int, int, int, int]:
        """SmolVLM-256M's layer count, width, key width, head depth and feed-forward width."""
        return 30, 576, 192, 64, 1536

    @property
    def batch_count(self) -> int:
        """The number of batches in a round."""
        if self.quick or self.task != "train":
            return 1
        if self.model in ("sca_cnn", "smolvlm", "camera"):
            return 2
        return 8 if self.shape == "small" else 4

    @property
    def gallery_size(self) -> int:
        """The number of images that `retrieve` ranks. There are five texts per image."""
        return 1000 if self.shape == "small" else 512

    def generate_features(self, image_count: int, names: tuple[str, ...]) -> dict[str, np.ndarray]:
        """Generate random features with the shapes that the config's encoder produces.

        Args:
            image_count: The number of images.
            names: The names of the features that the model reads.

        Returns:
            The float16 features by name, each `[image, ...]`, and a `mask` of ones, `[image, region]`.
        """
        shapes: dict[str, tuple[int, ...]] = {"regions": (49, 2048), "shortcut": (49, 2048), "inner1": (49, 512)}
        if self.model in ("lstm_p", "camera") and not self._uses_paper_config:
            shapes = {"regions": (49, 768), "pooled": (768,)}
        elif self.model == "smolvlm":
            shapes = {"regions": (64, self.language_model_sizes[1])}
        elif self.model == "lstm_p":
            shapes = {"regions": (196, 512)}
        elif self._uses_paper_config and self.model != "sca_cnn":
            shapes = {"regions": (36, 2048)}
        arrays = {
            name: generate_random_features(image_count, *shape) for name, shape in shapes.items() if name in names
        }
        return arrays | {"mask": np.ones((image_count, shapes["regions"][0]), bool)}

    def generate_language_model(self, matrix_dtype: Any) -> dict[str, Any]:
        """Generate random weights in the layout of `LanguageModel.variables`, with as many template tokens.

        Args:
            matrix_dtype: The dtype in which the layers' matrices are stored.

        Returns:
            The contents of the collection `base`.
        """
        layer_count, width, key_width, depth, hidden_width = self.language_model_sizes
        generator = np.random.default_rng(0)

        def generate_matrices(*shape: int) -> np.ndarray:
            return (generator.random(shape, np.float32) - 0.5) * 2 * shape[-1] ** -0.5

        shapes = {"projections": (width + 2 * key_width, width), "output": (width, width)}
        shapes |= {"expand": (2 * hidden_width, width), "contract": (width, hidden_width)}
        layers = {name: generate_matrices(layer_count, *shape).astype(matrix_dtype) for name, shape in shapes.items()}
        norms = np.ones((layer_count, width), np.float32)
        return {
            "embeddings": generator.standard_normal((self.vocab_size, width), np.float32).astype(matrix_dtype),
            "layers": layers | {"attention_norm": norms, "feed_forward_norm": norms},
            "norm": norms[0],
            "logits": 4 * generate_matrices(self.vocab_size, width),
            "frequencies": (1e5 ** -(np.arange(0, depth, 2) / depth)).astype(np.float32),
            "epsilon": np.float32(1e-5),
            "before_image": np.arange(2, 7, dtype=np.int32),
            "after_image": np.arange(7, 20, dtype=np.int32),
        }

    def generate_captions(self, image_count: int = 4000) -> list[list[list[int]]]:
        """Generate random captions with Zipfian word frequencies and COCO's mean length of 10.5 words.

        Args:
            image_count: The number of images, each of which has five captions.

        Returns:
            Token ids as `captions[image][caption]`, without the end token.
        """
        generator = np.random.default_rng(0)
        lengths = np.minimum(7 + generator.negative_binomial(5, 0.59, 5 * image_count), 20)
        words = np.exp(generator.uniform(np.log(2), np.log(self.vocab_size), lengths.sum())).astype(int)
        captions = [caption.tolist() for caption in np.split(words, np.cumsum(lengths)[:-1])]
        return [captions[start : start + 5] for start in range(0, len(captions), 5)]


def _list_shapes(model: str, task: str) -> Sequence[str]:
    if task == "encode" or model == "smolvlm":
        return SHAPES[:1]
    # CAMERA's published batch size is already 128, and the decoders do not use `batch_size`.
    return SHAPES if task in ("train", "scst") and model != "camera" else SHAPES[:2]


def _check_choices(parameter: str, values: Sequence[str] | None, choices: Collection[str]) -> None:
    if unknown := set(values or ()) - set(choices):
        raise UserError(
            f"The benchmark has no {parameter} {format_names(unknown)}. Choose from {format_names(choices)}."
        )


def plan_cases(
    models: Sequence[str] | None, tasks: Sequence[str] | None, depth: str, shapes: Sequence[str] | None = None
) -> list[Case]:
    """List the cases to run. If no filter is given, `quick` and `default` select a representative subset.

    Args:
        models: Keys of `MODELS`, or `None` for all.
        tasks: Elements of `TASKS`, or `None` for all.
        depth: `quick`, `default` or `full`. Only `full` runs both float32 and bfloat16.
        shapes: Elements of `SHAPES`. The default is `small` for `quick`, and otherwise `small` and `large`.

    Returns:
        The valid combinations, without duplicates, ordered by model, task, shape and precision.

    Raises:
        UserError: If a name is unknown, or if no combination is valid.
    """
    _check_choices("model", models, MODELS)
    _check_choices("task", tasks, TASKS)
    _check_choices("shape", shapes, SHAPES)
    _check_choices("depth", [depth], _DEPTHS)
    is_filtered = bool(models or tasks or shapes)
    shapes = shapes or (("small",) if depth == "quick" else ("small", "large"))
    rows = [
        (model, task, shape)
        for model, task, shape in itertools.product(
            dict.fromkeys(models or MODELS), dict.fromkeys(tasks or TASKS), dict.fromkeys(shapes)
        )
        if task in MODELS[model] and shape in _list_shapes(model, task)
    ]
    if not rows:
        raise UserError(
            f"The benchmark has no row for model {format_names(models or MODELS)} with task "
            f"{format_names(tasks or TASKS)} and shape {format_names(shapes)}. Omit --task or --shape."
        )
    if depth != "full" and not is_filtered:
        rows = [row for row in rows if row in (_QUICK_ROWS if depth == "quick" else _DEFAULT_ROWS)]
    precisions = ("float32", "bfloat16") if depth == "full" else ("auto",)
    return [
        Case(model, task, shape, precision, depth == "quick")
        for (model, task, shape), precision in itertools.product(rows, precisions)
        if (task, precision) != ("retrieve", "bfloat16")
    ]
