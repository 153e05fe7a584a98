"""The PyTorch runner of each task, and its comparison with the results from JAX."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from caption_jax.bench.baselines.cached_models import SmolVLM, Transformer
from caption_jax.bench.baselines.camera import CAMERA
from caption_jax.bench.baselines.decoding import Decoder
from caption_jax.bench.baselines.deep_output import SCACNN, ShowAttendTell
from caption_jax.bench.baselines.encoders import ResNet50, SigLIP
from caption_jax.bench.baselines.layers import Tensors
from caption_jax.bench.baselines.lstm_p import LSTMP
from caption_jax.bench.baselines.objectives import CrossEntropy, Objective, Ranking, SelfCritical
from caption_jax.bench.baselines.region_models import AoANet, UpDown
from caption_jax.bench.baselines.retrieval import compute_ranks
from caption_jax.bench.baselines.reward import CiderReward
from caption_jax.bench.baselines.runner import Step, TorchRunner
from caption_jax.bench.cases import Case
from caption_jax.common.errors import UserError

_RELATIVE_TOLERANCE = 2e-3
# Rounding can change the order of two near-equal scores in an untrained model, and so the rest of that caption.
_MIN_MATCH_FRACTION = 0.9

_MODEL_CLASSES = {
    "show_attend_tell": ShowAttendTell,
    "sca_cnn": SCACNN,
    "up_down": UpDown,
    "aoanet": AoANet,
    "transformer": Transformer,
    "smolvlm": SmolVLM,
    "lstm_p": LSTMP,
    "camera": CAMERA,
}
_ENCODER_CLASSES = {"resnet50": ResNet50, "siglip": SigLIP}


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


def _describe_excess_errors(errors: dict[str, float]) -> str | None:
    if all(error < _RELATIVE_TOLERANCE for error in errors.values()):
        return None
    return f"the relative errors are {errors}, and must be below {_RELATIVE_TOLERANCE}"


def _describe_missing_matches(is_equal: Tensor, item_name: str) -> str | None:
    fraction = is_equal.float().mean()
    if fraction >= _MIN_MATCH_FRACTION:
        return None
    return f"{fraction:.0%} of the {item_name} are equal, and at least {_MIN_MATCH_FRACTION:.0%} must be"


class _ModelRunner(TorchRunner):
    def __init__(self, case: Case, input_directory: Path) -> None:
        super().__init__(case, input_directory)
        model_class = _MODEL_CLASSES[self.settings["model"]["name"]]
        self.model: Any = model_class(self.settings["model"] | self.settings.get("decode", {}))
        self.model.training = case.task in ("train", "scst")

    def _cast_arrays(self, arrays: Tensors) -> Tensors:
        return {
            name: tensor.to(self.dtype) if tensor.is_floating_point() else tensor.long()
            for name, tensor in arrays.items()
        }

    def set_dtype(self, dtype: torch.dtype) -> None:
        super().set_dtype(dtype)
        self.features = self._cast_arrays(self._select_arrays("features/"))
        with torch.set_grad_enabled(self.model.training):
            self.model.load_variables(self.variables, dtype)


class _DecodingRunner(_ModelRunner):
    def __init__(self, case: Case, input_directory: Path) -> None:
        super().__init__(case, input_directory)
        self.decoder = Decoder(self.model, self.settings["decode"]["max_length"], self.device)

    @torch.no_grad()
    def _decode_batch(self) -> Tensor:
        options = self.settings["decode"]
        memory, state = self.model.encode(self.features)
        if options["beam"] == 1:
            return self.decoder.sample_captions(memory, state, 1)[0][:, 0]
        return self.decoder.search_beams(memory, state, options["beam"], options["length_penalty"])

    def find_mismatch(self) -> str | None:
        return _describe_missing_matches((self._decode_batch() == self.expected["tokens"]).all(1), "captions")

    def list_compile_targets(self) -> list[tuple[Any, str]]:
        steps = ("extend_captions", "extend_beams") if self.model.compiles_decoder else ()
        return [
            *((self.model, name) for name in self.model.list_compiled_methods()),
            *((self.decoder, name) for name in steps),
        ]

    def list_steps(self) -> list[Step]:
        return [self._decode_batch]


class _TrainingRunner(_ModelRunner):
    def __init__(self, case: Case, input_directory: Path) -> None:
        super().__init__(case, input_directory)
        self.trainable_params = {
            path: tensor.requires_grad_()
            for path, tensor in self.variables.items()
            if path.startswith("params/") and path.split("/")[1] not in self.settings["frozen"]
        }
        self.optimizer = torch.optim.AdamW(
            self.trainable_params.values(),
            self.settings["optimizer"]["learning_rate"],
            weight_decay=self.settings["optimizer"]["weight_decay"],
            fused=True,
            capturable=self.on_gpu,
        )
        self.objective = self._build_objective()

    def _build_objective(self) -> Objective:
        if self.case.task == "scst":
            decoder = Decoder(self.model, self.settings["scst"]["max_words"] + 1, self.device)
            return SelfCritical(decoder, self.settings["scst"], CiderReward(self.case.generate_captions(), self.device))
        if self.case.model == "camera":
            return Ranking(self.model, self.settings["loss"])
        return CrossEntropy(self.model, self.settings["loss"], self.device)

    def set_dtype(self, dtype: torch.dtype) -> None:
        super().set_dtype(dtype)
        batches = (self._select_arrays(f"batches/{index}/") for index in range(self.case.batch_count))
        self.batches = [self.objective.prepare_batch(self._cast_arrays(batch)) for batch in batches]

    def find_mismatch(self) -> str | None:
        expected = self.expected
        self.optimizer.zero_grad()
        loss = self.objective(self.features, self.batches[0], self._cast_arrays(expected))
        loss.backward()
        params = self.trainable_params
        gradients = torch.cat([tensor.grad.flatten() for tensor in params.values()])  # type: ignore[union-attr]
        expected_gradients = torch.cat([expected[path].flatten() for path in params])
        errors = {
            "loss": float((loss.detach() - expected["loss"]).abs() / expected["loss"].abs().clamp(min=1)),
            "gradients": _compute_relative_error(gradients, expected_gradients),
        }
        return _describe_excess_errors(errors)

    def list_compile_targets(self) -> list[tuple[Any, str]]:
        names = ("embed_images", "embed_texts") if self.case.model == "camera" else self.model.list_compiled_methods()
        targets = [*((self.model, name) for name in names), (self.objective, "compute_total_loss")]
        if isinstance(self.objective, SelfCritical) and self.model.compiles_decoder:
            targets.append((self.objective.decoder, "extend_captions"))
        return targets

    def compile_steps(self) -> None:
        self.model.dropout_enabled = True
        super().compile_steps()

    def _train_batch(self, batch: Tensors) -> None:
        self.optimizer.zero_grad()
        self.model.load_variables(self.variables, self.dtype)
        self.objective(self.features, batch, {}).backward()
        max_norm = self.settings["optimizer"]["clip_norm"]
        torch.nn.utils.clip_grad_norm_(list(self.trainable_params.values()), max_norm, foreach=True)
        self.optimizer.step()

    def list_steps(self) -> list[Step]:
        return [functools.partial(self._train_batch, batch) for batch in self.batches]


class _RetrievalRunner(TorchRunner):
    def __init__(self, case: Case, input_directory: Path) -> None:
        super().__init__(case, input_directory)
        self.compute_ranks = compute_ranks

    def _rank_gallery(self) -> Tensor:
        return self.compute_ranks(self.arrays["views"], self.arrays["texts"], self.arrays["image_indices"])

    def find_mismatch(self) -> str | None:
        return _describe_missing_matches(self._rank_gallery() == self.expected["ranks"], "ranks")

    def list_compile_targets(self) -> list[tuple[Any, str]]:
        return [(self, "compute_ranks")]

    def list_steps(self) -> list[Step]:
        return [self._rank_gallery]


class _EncodingRunner(TorchRunner):
    def set_dtype(self, dtype: torch.dtype) -> None:
        self.encoder = _ENCODER_CLASSES[self.case.model](self.variables, dtype, self.settings)

    @torch.no_grad()
    def _encode_batch(self) -> Tensors:
        return self.encoder(self.arrays["pixels"])

    def find_mismatch(self) -> str | None:
        features = self._encode_batch()
        return _describe_excess_errors(
            {name: _compute_relative_error(tensor, self.expected[name]) for name, tensor in features.items()}
        )

    def list_compile_targets(self) -> list[tuple[Any, str]]:
        return [(self, "encoder")]

    def _run_encoder(self) -> None:
        """Encode the batch, and leave the features on the device, as the JAX runner does."""
        self._encode_batch()

    def list_steps(self) -> list[Step]:
        return [self._run_encoder]


def create_runner(case: Case, input_directory: Path) -> TorchRunner:
    """Build the PyTorch runner of a case, and check that it reproduces JAX's results in float32.

    Args:
        case: The case to run.
        input_directory: The directory that `JaxRunner.write_inputs` wrote.

    Returns:
        A runner that is not yet compiled.

    Raises:
        UserError: If PyTorch cannot use the device, or if its results differ from JAX's.
    """
    runner_classes = {
        "greedy": _DecodingRunner,
        "beam": _DecodingRunner,
        "retrieve": _RetrievalRunner,
        "encode": _EncodingRunner,
    }
    runner = runner_classes.get(case.task, _TrainingRunner)(case, input_directory)
    runner.set_dtype(torch.float32)
    if mismatch := runner.find_mismatch():
        raise UserError(
            f"The PyTorch baseline of {case.model} {case.task} differs from the JAX model, so it is not timed: "
            f"{mismatch}. If you changed the model, make the same change in caption_jax/bench/baselines."
        )
    return runner
