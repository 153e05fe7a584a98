"""Every training step and decoder lowers for eight GPUs and eight TPUs, with no host callback and no CPU op."""

import re

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec
from support import CAPTIONERS, QUICK_MATCHING, create_random_batch, create_random_features, create_random_variables
from tiny_smolvlm import write_checkpoint

from caption_jax import load_config, ops
from caption_jax.config.builders import build_model
from caption_jax.data.batches import PairBatch
from caption_jax.decoding.options import DecodeOptions
from caption_jax.encoders.architectures import ENCODERS
from caption_jax.encoders.encoder import TUNED_ENCODER_KEY
from caption_jax.features.factory import create_language_model
from caption_jax.inference.batch_decoder import BatchDecoder
from caption_jax.inference.embedder import Embedder
from caption_jax.models import AoANet
from caption_jax.runtime.mesh import DATA_AXIS, DeviceMesh
from caption_jax.runtime.state_layout import StateLayout
from caption_jax.training.coverage import Coverage
from caption_jax.training.matching import build_ranking
from caption_jax.training.objectives import CrossEntropy, HardAttention
from caption_jax.training.parallel_step import compile_step
from caption_jax.training.pixel_objective import PixelObjective
from caption_jax.training.reward import CiderReward
from caption_jax.training.self_critical import SelfCritical
from caption_jax.training.step import TrainState

pytestmark = pytest.mark.slow

BFLOAT16 = jax.numpy.bfloat16
ABSTRACT_MESH = AbstractMesh((8,), (DATA_AXIS,), (AxisType.Auto,))
CAPTIONER_NAMES = ["sat_soft", "sat_hard", "sca_cnn", "up_down", "aoanet", "transformer", "lstm_p_open"]


@pytest.fixture(params=["gpu", "tpu"])
def mesh(monkeypatch, request):
    """A mesh of eight abstract accelerators, with their backend selected."""
    monkeypatch.setattr(jax, "default_backend", lambda: request.param)
    with ops.use_backend(request.param):
        yield DeviceMesh.create_abstract(8)


def lower_and_check(function, *arguments):
    """Check and return the StableHLO text of `function`, with its last argument sharded and the others replicated."""

    def attach_sharding(tree, *axes):
        sharding = NamedSharding(ABSTRACT_MESH, PartitionSpec(*axes))
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree)

    *replicated, batch = jax.eval_shape(lambda *arrays: arrays, *arguments)
    export_function = jax.export.export(function, platforms=[{"gpu": "cuda", "tpu": "tpu"}[ops.get_backend()]])
    # The test suite's default precision is unset, so that the package must request exact float32 itself.
    with jax.default_matmul_precision(None):
        exported = export_function(*attach_sharding(replicated), attach_sharding(batch, DATA_AXIS))
    stablehlo_text = exported.mlir_module()
    assert exported.nr_devices == 8
    assert not re.search(r"callback|stablehlo\.(send|recv|infeed|outfeed)|LayoutConstraint|inlineable", stablehlo_text)
    for line in re.findall(r"stablehlo\.(?:dot_general|convolution).*", stablehlo_text):
        assert "HIGHEST" in line or "f32" not in line.rpartition(" : ")[2].partition("->")[0], line
    return stablehlo_text


def assert_step_lowers(mesh, variables, objective, batch, microbatches=1):
    def create_state(variables):
        return TrainState.create(variables, optax.adam(1e-3), objective, 0, (), microbatches)

    state = jax.eval_shape(create_state, variables)
    # Both layouts trace the same gradient, so each backend checks one of them.
    step = compile_step(StateLayout(mesh, is_sharded=ops.get_backend() == "tpu"))
    stablehlo_text = lower_and_check(step, state, objective, (batch, np.zeros(8, np.int32)))
    assert "all_reduce" in stablehlo_text and "bf16" in stablehlo_text


@pytest.mark.parametrize("name", CAPTIONER_NAMES)
def test_captioner_training_steps_and_decoders_lower(mesh, name):
    module = CAPTIONERS[name]
    variables, batch = create_random_variables(module), create_random_batch(16)
    objective_class = {"sat_hard": HardAttention, "lstm_p_open": Coverage}.get(name, CrossEntropy)
    settings = {"coverage": 0.3} if objective_class is Coverage else {"sampling_increase": 0.1}
    assert_step_lowers(mesh, variables, objective_class(module, BFLOAT16, **settings), batch, microbatches=2)
    reward = CiderReward.from_captions([[[2, 3]], [[4]]])
    assert_step_lowers(mesh, variables, SelfCritical(module, BFLOAT16, reward, greedy_baseline=True), batch)
    for method in ("beam", "greedy", "sample"):
        decoder = BatchDecoder([module], [BFLOAT16], DecodeOptions(method), mesh, with_extras=True)
        assert "while" in lower_and_check(decoder.runner.function, ([variables], np.int32(0)), [batch.features])


def test_smolvlm_training_steps_and_decoder_lower(mesh, tmp_path):
    config = load_config("smolvlm", write_checkpoint(tmp_path) | {"precision": "bfloat16"})
    language_model = create_language_model(config)
    base, tokenizer = language_model.variables, language_model.tokenizer
    module = build_model(config, tokenizer.vocab_size, tokenizer.special_tokens)
    features = {"regions": np.zeros((16, 4, 24), np.float32), "mask": np.ones((16, 4), bool)}
    variables = jax.eval_shape(lambda: module.apply(base, features, rngs=jax.random.key(0), mutable="params")[1])
    batch = create_random_batch(16).replace(features=features)
    assert_step_lowers(mesh, variables, CrossEntropy(module, BFLOAT16, base_variables=base, rematerialize=True), batch)
    decoder = BatchDecoder([module], [BFLOAT16], DecodeOptions(), mesh, with_extras=True)
    assert "while" in lower_and_check(decoder.runner.function, ([variables | base], np.int32(0)), [features])


def test_camera_training_step_and_embedders_lower(mesh):
    config = load_config("camera", QUICK_MATCHING | {"precision": "bfloat16"})
    module, features = build_model(config), create_random_features(16)
    variables = jax.eval_shape(module.init, jax.random.key(0), features, features)
    batch = PairBatch(features, jax.tree.map(lambda leaf: leaf[:, None], features), np.arange(16))
    assert_step_lowers(mesh, variables, build_ranking(config).replace(rematerialize=True), batch)
    embedder = Embedder(module, BFLOAT16, mesh)
    assert all(
        "dot_general" in lower_and_check(tower.function, (variables, np.int32(0)), features)
        for tower in (embedder._image_runner, embedder._text_runner)
    )


def test_fine_tuning_step_lowers(mesh):
    architecture = ENCODERS["resnet50"]
    module = AoANet(11, width=8, heads=2, refiner_layers=1)
    key = jax.random.key(0)
    layers = jax.eval_shape(architecture.network.init, key, np.zeros((1, 64, 64, 3)))["params"]
    features = {
        "pixels": np.zeros((16, 72, 72, 3), np.uint8),
        "has_direction_word": np.ones(16, bool),
        "mask": np.ones((16, 4), bool),
    }
    params = jax.eval_shape(module.init, key, {"regions": np.zeros((16, 4, 2048)), "mask": features["mask"]})["params"]
    variables = {"params": params | {TUNED_ENCODER_KEY: {"layer4.2": layers.pop("layer4.2")}}}
    objective = PixelObjective(CrossEntropy(module, BFLOAT16), layers, architecture, 64, BFLOAT16, ("regions",), True)
    assert_step_lowers(mesh, variables, objective, create_random_batch(16).replace(features=features))


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "dtype"), [("cpu", "float32"), ("cpu", "bfloat16"), ("gpu", "bfloat16")])
@pytest.mark.parametrize("name", ["sat_soft", "sca_cnn", "up_down", "aoanet", "lstm_p"])
def test_backward_pass_stores_no_copy_of_a_kernel_per_step(name, backend, dtype):
    module, batch, step_count = CAPTIONERS[name], create_random_batch(images=7, steps=13), 13
    variables, objective = create_random_variables(module), CrossEntropy(module, dtype)

    def compute_loss(params):
        return objective(variables | {"params": params}, batch, jax.random.key(0), {})[0].mean()

    with ops.use_backend(backend):
        text = jax.jit(jax.grad(compute_loss)).lower(variables["params"]).as_text()
    kernel_shapes = {leaf.shape for leaf in jax.tree.leaves(variables["params"]) if leaf.ndim == 2}
    shapes = [shape[::order] for shape in kernel_shapes for order in (1, -1)]
    assert f"<{step_count}x7x3x" in text
    assert [shape for shape in shapes if f"<{step_count}x{shape[0]}x{shape[1]}x" in text] == []
