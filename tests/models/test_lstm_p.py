"""LSTM-P's distribution and its coverage loss."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models.forward_passes import run_teacher_forcing
from support import (
    CAPTIONERS,
    assert_close,
    create_random_batch,
    create_random_features,
    create_random_variables,
    disable_dropout,
)

from caption_jax.decoding.options import DecodeOptions, decode
from caption_jax.models import BoundCaptioner, Noise
from caption_jax.training.coverage import Coverage

KEY = jax.random.key(0)
OBJECTS = slice(2, 6)
parametrize_copy_layers = pytest.mark.parametrize("name", ["lstm_p", "lstm_p_open"])


def create_novel_object_variables(module):
    variables = create_random_variables(module)
    return variables | {"lexicon": variables["lexicon"] | {"counts": np.array([9, 0, 1, 3], np.float32)}}


def compute_sigmoid(values):
    return 1 / (1 + np.exp(-values))


def compute_softmax(values):
    return np.exp(values) / np.exp(values).sum()


@pytest.mark.slow
def test_fused_word_gates_match_per_token_values_and_gradients():
    module, generator = CAPTIONERS["lstm_p"], np.random.default_rng(0)
    variables = create_random_variables(module)
    narrow_table = variables["lexicon"] | {"kernel": variables["lexicon"]["kernel"][:3]}
    params = dict(variables["params"])
    for name in ("word", "word_pointer"):
        params[name] = params[name] | {"kernel": params[name]["kernel"][:3]}
    tokens, cotangent = generator.integers(0, module.vocab_size, 40), generator.standard_normal((40, 32))

    def compute_gates(params, tokens):
        return module.apply({"params": params, "lexicon": narrow_table}, tokens, Noise(), method="embed")[0]

    def compute_values_and_gradients(function):
        values, compute_vjp = jax.vjp(lambda params: function(params, tokens), params)
        return values, compute_vjp(cotangent.astype(np.float32))

    assert_close(
        compute_values_and_gradients(compute_gates), compute_values_and_gradients(jax.vmap(compute_gates, (None, 0)))
    )


@pytest.mark.parametrize("pointing", [True, False])
def test_paper_copy_layer_matches_numpy_equations(pointing):
    module, scores = CAPTIONERS["lstm_p"], np.linspace(0.1, 0.9, 91, dtype=np.float32)
    features = create_random_features(1) | {"object_scores": scores[None]}
    params = {name: part for name, part in create_random_variables(module)["params"].items() if name != "learner"}
    lexicon = create_random_variables(module)["lexicon"] | {"learner": {"classes": np.array([5, 90, 0, 40])}}
    tokens = [3, 8, 2, 0]
    model = BoundCaptioner(module.clone(pointing=pointing), {"params": params, "lexicon": lexicon})
    log_probs, _ = jax.jit(run_teacher_forcing)(model, features, np.array([[tokens]]), Noise())

    def apply_dense(layer, inputs):
        return inputs @ layer["kernel"] + layer.get("bias", 0)

    def run_lstm_step(inputs, hidden, cell):
        gates = apply_dense(params["input_gates"], inputs) + apply_dense(params["state_gates"], hidden)
        i, f, o, g = np.split(gates, 4)
        cell = compute_sigmoid(f) * cell + compute_sigmoid(i) * np.tanh(g)
        return compute_sigmoid(o) * np.tanh(cell), cell

    vectors, object_scores = lexicon["kernel"].T, scores[[5, 90, 0, 40]]
    name_vectors = vectors[OBJECTS]
    m1 = (8 * name_vectors / (name_vectors**2).sum(1, keepdims=True) + params["copier"]["mixing"]).T
    hidden, cell = run_lstm_step(apply_dense(params["image"], features["regions"][0].mean(0)), np.zeros(8), np.zeros(8))
    for step, previous in enumerate([0, *tokens[:-1]]):
        hidden, cell = run_lstm_step(apply_dense(params["word"], vectors[previous]), hidden, cell)
        word_logit = apply_dense(params["word_pointer"], vectors[previous])
        pointer = compute_sigmoid(word_logit + apply_dense(params["state_pointer"], hidden))
        pointer = pointer if pointing else compute_sigmoid(params["word_pointer"]["bias"])
        expected = (1 - pointer) * compute_softmax(vectors @ apply_dense(params["generator"], hidden))
        gate = compute_sigmoid(apply_dense(params["copier"]["gate"], hidden))
        expected[OBJECTS] += pointer * compute_softmax(name_vectors @ m1 @ (object_scores * gate))
        assert_close(np.exp(log_probs[step, 0, 0]), expected)


@jax.jit
def compute_log_probs_and_gradients(objective, variables, batch):
    def compute_loss(params):
        return objective(variables | {"params": params}, batch, KEY, objective.initial_state())[0].mean()

    model = BoundCaptioner(objective.module, variables)
    log_probs, _ = run_teacher_forcing(model, batch.features, batch.tokens, Noise(KEY, True))
    return log_probs, jax.grad(compute_loss)(variables["params"])


@pytest.mark.slow
@parametrize_copy_layers
@given(seed=st.integers(0, 1000), scale=st.sampled_from([0.0, 1.0, 30.0]))
def test_mixture_is_normalized_with_finite_gradients_when_saturated(name, seed, scale):
    variables = create_novel_object_variables(CAPTIONERS[name])
    variables |= {"params": jax.tree.map(lambda leaf: scale * leaf, variables["params"])}
    objective = Coverage(CAPTIONERS[name], label_smoothing=0.1, coverage=0.3, coverage_absent=True)
    log_probs, gradients = compute_log_probs_and_gradients(objective, variables, create_random_batch(seed=seed))
    assert_close(np.exp(log_probs).sum(-1), 1)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


@pytest.mark.slow
@pytest.mark.parametrize(("scores", "absent"), [("raw", False), ("softmax", True)])
def test_coverage_loss_matches_explicit_loop(scores, absent):
    module, batch = disable_dropout(CAPTIONERS["lstm_p"]), create_random_batch()
    objective = Coverage(module, coverage=0.3, coverage_scores=scores, coverage_absent=absent)
    arguments = create_random_variables(module), batch, KEY, objective.initial_state()
    loss, metrics = jax.jit(objective)(*arguments)
    extras, expected = jax.device_get(jax.jit(objective.run_teacher_forcing)(*arguments).extras), 0
    for image, caption in zip(*np.nonzero(batch.lengths), strict=True):
        sums = 0
        for step in range(batch.lengths[image, caption]):
            raw = extras["copy_scores"][step, image, caption]
            sums += extras["pointer"][step, image, caption] * (raw if scores == "raw" else compute_softmax(raw))
        for word, covered in enumerate(compute_sigmoid(sums), OBJECTS.start):
            expected -= np.log(covered) if word in batch.tokens[image, caption] else absent * np.log(1 - covered)
    assert_close(metrics["coverage_loss"].total, expected)
    assert_close(loss.total, metrics["loss"].total + 0.3 * expected)


@pytest.mark.slow
@parametrize_copy_layers
def test_only_training_excludes_novel_objects_from_copying(name):
    model, batch = (
        BoundCaptioner(CAPTIONERS[name], create_novel_object_variables(CAPTIONERS[name])),
        create_random_batch(),
    )

    def compute_copy_probability(noise):
        memory, state = model.encode(batch.features, noise)
        _, _, extras = model.decode_step(
            memory, model.init_decode_state(state, 1, 1), np.zeros((2, 1), np.int32), noise
        )
        return jax.nn.softmax(extras["copy_scores"])[..., 1].max()

    assert compute_copy_probability(Noise(KEY, training=True)) < 1e-20 < 1e-6 < compute_copy_probability(Noise())


@pytest.mark.slow
def test_novel_object_with_high_score_is_copied_once():
    module = CAPTIONERS["lstm_p_open"]
    variables = create_novel_object_variables(module)
    variables["lexicon"]["learner"] = {"classes": np.arange(4)}
    saturated_pointer = {"kernel": np.zeros((5, 1), np.float32), "bias": np.full(1, 20, np.float32)}
    params = variables["params"] | {"word_pointer": saturated_pointer}
    params["copier"] = params["copier"] | {"evidence_weight": np.ones((), np.float32)}
    features = create_random_features() | {"object_scores": np.array([[1, 1, 1, 1], [1, 0, 1, 1]], np.float32)}
    options = DecodeOptions(beam=1, max_length=6, novel_bonus=50.0)
    model = BoundCaptioner(module, variables | {"params": params})
    tokens = jax.jit(decode, static_argnums=2)([model], [features], options, KEY).tokens
    assert jnp.sum(tokens[:, 0] == 3, -1).tolist() == [1, 0]
