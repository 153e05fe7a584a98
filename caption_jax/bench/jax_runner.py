"""The JAX runners, which call the same code as `train`, `caption` and `evaluate`, and write the baseline's inputs."""

from collections import deque
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict
from safetensors.numpy import save_file

from caption_jax import ops
from caption_jax.bench.cases import Case, generate_random_features
from caption_jax.bench.runner import ARRAYS_FILE, MATMUL_SIZES, SETTINGS_FILE, measure_matmul_rate
from caption_jax.common.files import write_json
from caption_jax.config.builders import build_model, get_batch_layout
from caption_jax.config.items import flatten_config, serialize_config
from caption_jax.config.loader import load_config
from caption_jax.data.batches import PairBatch
from caption_jax.data.sampler import LengthBucketSampler
from caption_jax.decoding.options import DecodeOptions
from caption_jax.encoders.encoder import RANDOM_WEIGHTS, Encoder
from caption_jax.evaluation.retrieval import Embeddings, compute_ranks
from caption_jax.inference.batch_decoder import BatchDecoder
from caption_jax.models.smolvlm import BASE_COLLECTION
from caption_jax.runtime.compilation import BackgroundCompiler, compile_function, configure_process
from caption_jax.runtime.mesh import DeviceMesh
from caption_jax.runtime.precision import get_device_name, resolve_precision
from caption_jax.runtime.pytrees import flatten_arrays
from caption_jax.runtime.state_layout import StateLayout
from caption_jax.training.captioning import build_batch_source, build_objective
from caption_jax.training.initialization import initialize_variables
from caption_jax.training.matching import build_ranking
from caption_jax.training.optimizers import build_optimizer
from caption_jax.training.parallel_step import compile_step
from caption_jax.training.self_critical import SelfCritical
from caption_jax.training.step import TrainState


class JaxRunner:
    """The `Runner` of a JAX model, on one device.

    Args:
        case: The case to run.

    Attributes:
        item_count: The number of captions or images in a round.
    """

    item_count: int

    def __init__(self, case: Case) -> None:
        configure_process()
        self.case = case
        self.mesh = DeviceMesh(1)
        self.metadata = {
            "precision": resolve_precision(case.precision).name,
            "device": get_device_name(),
            "platform": jax.default_backend(),
        }

    def _build_inputs(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the baseline's settings and arrays."""
        raise NotImplementedError

    def write_inputs(self, directory: Path) -> None:
        """Write the baseline's settings, weights and data, and the results that it must reproduce.

        Those results are under `expected/`. They are computed in float32, without dropout.

        Args:
            directory: An existing directory.
        """
        settings, arrays = self._build_inputs()
        flat_arrays = {path: np.ascontiguousarray(array) for path, array in flatten_arrays(arrays).items()}
        save_file(flat_arrays, directory / ARRAYS_FILE)
        write_json(directory / SETTINGS_FILE, settings | self.metadata)

    def compile_steps(self) -> None:
        """See `Runner.compile_steps`."""
        self.run_rounds(1)

    def prepare_timing(self) -> dict[str, Any]:
        """Return the precision, device, platform and item count. JAX has only one execution mode."""
        return self.metadata | {"item_count": self.item_count}

    def measure_matmul_rate(self) -> float:
        """See `Runner.measure_matmul_rate`."""
        size = MATMUL_SIZES[jax.default_backend()]
        matrix = jax.numpy.ones((size, size), self.metadata["precision"])
        multiply_matrices = compile_function(ops.multiply_matrices)
        return measure_matmul_rate(lambda: multiply_matrices(matrix, matrix).block_until_ready(), size)

    def get_device_peak_bytes(self) -> int | None:
        """See `Runner.get_device_peak_bytes`."""
        return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")

    def run_rounds(self, round_count: int) -> None:
        """See `Runner.run_rounds`."""
        raise NotImplementedError

    def write_profile(self, directory: Path) -> None:
        """See `Runner.write_profile`. The subdirectory `jax/` holds traces for XProf and Perfetto."""
        with jax.profiler.trace(directory / "jax", create_perfetto_trace=True):
            self.run_rounds(1)


def _perturb_params(variables: Any) -> dict[str, Any]:
    """Add noise to the parameters, so that none that is initialized to zero hides a mismatch with the baseline."""
    generator, variables = np.random.default_rng(0), jax.device_get(variables)
    params = jax.tree.map(
        lambda leaf: leaf + 0.02 * generator.standard_normal(leaf.shape, np.float32), variables["params"]
    )
    return variables | {"params": params}


class _ModelRunner(JaxRunner):
    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.config = load_config(*case.config_arguments)
        no_dropout = {key: 0.0 for key, _ in flatten_config(self.config) if key.endswith("dropout")}
        self.reference_config = load_config(self.config, {"precision": "float32", **no_dropout})
        self.module = build_model(self.config, case.vocab_size)
        self._base = case.generate_language_model(jax.numpy.bfloat16) if case.model == "smolvlm" else None

    def _get_base_variables(self, config: ConfigDict) -> dict[str, Any]:
        if self._base is None:
            return {}
        logits = self._base["logits"].astype(resolve_precision(config.precision), copy=False)
        return {BASE_COLLECTION: self._base | {"logits": logits}}

    def _export_variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        return jax.tree.map(
            lambda leaf: leaf.astype(np.float32) if leaf.dtype == jax.numpy.bfloat16 else leaf,
            variables | self._get_base_variables(self.reference_config),
        )

    def _initialize_captioner(self, features: Any) -> dict[str, Any]:
        preset_variables = self._get_base_variables(self.config)
        if self.case.model == "lstm_p":
            vectors = generate_random_features(300, self.case.vocab_size).astype(np.float32)
            counts = np.arange(min(self.module.max_objects, self.case.vocab_size // 2), dtype=np.float32)
            preset_variables = {"lexicon": {"kernel": vectors - vectors.mean(), "counts": counts}}
        return _perturb_params(initialize_variables(self.module, [features], preset_variables, seed=0))


class _DecodingRunner(_ModelRunner):
    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.decoder = self._build_decoder(self.config)
        self.item_count = self.decoder.runner.batch_sizes[-1]
        self.features = case.generate_features(self.item_count, self.module.feature_names)
        self.variables = self._initialize_captioner(self.features)
        self.device_variables = self.decoder.place_variables([self.variables | self._get_base_variables(self.config)])
        self.batch = self.mesh.shard_batch([self.features])

    def _build_decoder(self, config: ConfigDict) -> BatchDecoder:
        module, precision = build_model(config, self.case.vocab_size), resolve_precision(config.precision)
        return BatchDecoder([module], [precision], DecodeOptions(**config.decode), self.mesh)

    def _build_inputs(self) -> tuple[dict[str, Any], dict[str, Any]]:
        decoder = self._build_decoder(self.reference_config)
        variables = decoder.place_variables([self.variables | self._get_base_variables(self.reference_config)])
        expected = {"tokens": decoder(variables, [self.features]).tokens[:, 0]}
        return serialize_config(self.config), {
            "variables": self._export_variables(self.variables),
            "features": self.features,
            "expected": expected,
        }

    def run_rounds(self, round_count: int) -> None:
        deque(self.decoder.runner.run_batches(self.device_variables, [self.batch] * round_count), maxlen=0)


class _TrainingRunner(_ModelRunner):
    variables: dict[str, Any]
    batches: list[Any]

    def _build_objective(self, config: ConfigDict) -> Any:
        raise NotImplementedError

    def _collect_samples(self, objective: Any, arguments: tuple[Any, ...]) -> dict[str, Any]:
        """Return the random samples that the baseline must replay."""
        return {}

    def _compute_expected(self, objective: Any) -> dict[str, Any]:
        def compute_loss(params: Any, objective: Any, batch: Any) -> tuple[Any, Any]:
            arguments = (self.variables | {"params": params}, batch, jax.random.key(0))
            total_loss, _ = objective(*arguments, objective.initial_state())
            return total_loss.mean(), self._collect_samples(objective, arguments)

        compute_gradients = compile_function(jax.value_and_grad(compute_loss, has_aux=True))
        (loss, samples), gradients = compute_gradients(self.variables["params"], objective, self.batches[0])
        return {"loss": loss, "params": gradients, **samples}

    def compile_steps(self) -> None:
        objective, optimizer = self._build_objective(self.config), build_optimizer(self.config.optimizer, 1000, 1000)
        state = TrainState.create(self.variables, optimizer, objective, frozen=self.config.frozen)
        self.state, self.objective = self.mesh.replicate_tree((state, objective))
        self.batches = self.mesh.shard_batch([(batch, np.zeros(1, np.int32)) for batch in self.batches])
        compiler = BackgroundCompiler(compile_step(StateLayout(self.mesh), objective.has_large_matrices))
        self.steps = list(compiler.attach_executables(self.batches, self.state, self.objective))
        super().compile_steps()

    def run_rounds(self, round_count: int) -> None:
        for run_step, batch in self.steps * round_count:
            self.state = run_step(self.state, self.objective, batch)[0]
        jax.block_until_ready(self.state)


class _CaptionTrainingRunner(_TrainingRunner):
    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.captions = case.generate_captions()
        self.features = case.generate_features(self.config.batch_size, self.module.feature_names)
        batch_source = build_batch_source(self.config, self.captions, lambda _: self.features, self.mesh)
        self.batches = [batch_source.build_batch(step) for step in range(case.batch_count)]
        self.variables = self._initialize_captioner(self.features)
        self.item_count = sum(int((batch.lengths > 0).sum()) for batch in self.batches)

    def _build_objective(self, config: ConfigDict) -> Any:
        objective = build_objective(config, build_model(config, self.case.vocab_size), self.captions, 1)
        return objective.replace(base_variables=self._get_base_variables(config))

    def _collect_samples(self, objective: Any, arguments: tuple[Any, ...]) -> dict[str, Any]:
        if isinstance(objective, SelfCritical):
            hypotheses = objective.sample_rollout(*arguments).samples
            step_major_extras = jax.tree.map(lambda leaf: jax.numpy.moveaxis(leaf, 2, 0), hypotheses.extras)
            samples = {"tokens": hypotheses.tokens, "lengths": hypotheses.lengths} | step_major_extras
        else:
            samples = objective.run_teacher_forcing(*arguments, objective.initial_state()).extras
        return {name: samples[name] for name in ("tokens", "lengths", "attention", "sampled") if name in samples}

    def _build_inputs(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return serialize_config(self.config), {
            "variables": self._export_variables(self.variables),
            "features": self.features,
            "batches": [{"tokens": batch.tokens, "lengths": batch.lengths} for batch in self.batches],
            "expected": self._compute_expected(self._build_objective(self.reference_config)),
        }


class _RankingTrainingRunner(_TrainingRunner):
    def __init__(self, case: Case) -> None:
        super().__init__(case)
        config = self.config
        # Subword and special tokens make a text slightly longer than its word count.
        lengths = [
            [config.text_length if config.text_padding else len(words) + 2 for words in captions]
            for captions in case.generate_captions()
        ]
        sampler = LengthBucketSampler(lengths, **get_batch_layout(config, self.mesh))
        self.features = case.generate_features(config.batch_size, self.module.feature_names)
        self.batches = []
        for image_ids, caption_ids, length in map(sampler.sample_rows, range(case.batch_count)):
            texts = {"regions": generate_random_features(*caption_ids.shape, length, 768)}
            if self.module.zero_shot:
                texts["pooled"] = generate_random_features(*caption_ids.shape, 768)
            texts["mask"] = np.arange(length) < sampler.lengths[caption_ids][..., None]
            self.batches.append(PairBatch(self.features, texts, image_ids, sampler.get_capacity(caption_ids, length)))
        first_texts = {name: array[:, 0] for name, array in self.batches[0].texts.items()}
        self.variables = _perturb_params(initialize_variables(self.module, [self.features, first_texts], {}, seed=0))
        self.item_count = sum(int(batch.texts["mask"].any(-1).sum()) for batch in self.batches)

    def _build_objective(self, config: ConfigDict) -> Any:
        return build_ranking(config)

    def _build_inputs(self) -> tuple[dict[str, Any], dict[str, Any]]:
        objective = build_ranking(self.reference_config).replace(module=build_model(self.reference_config))
        return serialize_config(self.config), {
            "variables": self.variables,
            "features": self.features,
            "batches": [batch.texts | {"image_ids": batch.image_ids} for batch in self.batches],
            "expected": self._compute_expected(objective),
        }


class _RetrievalRunner(_ModelRunner):
    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.item_count = case.gallery_size
        width = self.module.width + 768 * self.module.zero_shot
        generator = np.random.default_rng(0)
        shapes = (self.item_count, self.module.views, width), (5 * self.item_count, width)
        self.gallery = Embeddings(*(generator.standard_normal(shape, np.float32) for shape in shapes))
        self.image_indices = np.arange(5 * self.item_count) // 5
        # Ranks are always computed in float32, because rounded scores would tie.
        self.metadata["precision"] = "float32"

    def _build_inputs(self) -> tuple[dict[str, Any], dict[str, Any]]:
        ranks = compute_ranks([self.gallery], self.image_indices)
        expected = {"ranks": np.concatenate([ranks.image_ranks, ranks.text_ranks])}
        return {}, {**self.gallery._asdict(), "image_indices": self.image_indices, "expected": expected}

    def run_rounds(self, round_count: int) -> None:
        for _ in range(round_count):
            compute_ranks([self.gallery], self.image_indices)


class _EncodingRunner(JaxRunner):
    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.encoder = Encoder(case.model, RANDOM_WEIGHTS, precision=case.precision)
        self.item_count = self.encoder.batch_size
        size = self.encoder.image_size
        self.pixels = np.random.default_rng(0).integers(0, 256, (self.item_count, size, size, 3), np.uint8)

    def _build_inputs(self) -> tuple[dict[str, Any], dict[str, Any]]:
        reference_encoder = Encoder(self.case.model, RANDOM_WEIGHTS, precision="float32")
        expected = compile_function(reference_encoder.compute_features)(self.encoder.parameters, self.pixels)
        arrays = {"variables": {"params": self.encoder.parameters}, "pixels": self.pixels, "expected": expected}
        return self.encoder.identity, arrays

    def compile_steps(self) -> None:
        mesh = DeviceMesh()
        self.arguments = (
            (self.encoder.device_parameters, mesh.replicate_tree(np.int32(0))),
            mesh.shard_batch(self.pixels),
        )
        super().compile_steps()

    def run_rounds(self, round_count: int) -> None:
        for _ in range(round_count):
            features = self.encoder.runner.function(*self.arguments)
        jax.block_until_ready(features)


def create_runner(case: Case) -> JaxRunner:
    """Build the JAX runner of a case.

    Args:
        case: The case to run.

    Returns:
        A runner that is not yet compiled.
    """
    runner_classes = {
        "greedy": _DecodingRunner,
        "beam": _DecodingRunner,
        "retrieve": _RetrievalRunner,
        "encode": _EncodingRunner,
    }
    training_class = _RankingTrainingRunner if case.model == "camera" else _CaptionTrainingRunner
    return runner_classes.get(case.task, training_class)(case)
