"""Properties that every captioner must have."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from models.forward_passes import get_attention_weights, run_decode_steps, run_teacher_forcing
from support import (
    CAPTIONERS,
    VOCAB_SIZE,
    assert_close,
    create_random_batch,
    create_random_features,
    create_random_variables,
    disable_dropout,
)

from caption_jax.decoding.options import DecodeOptions, decode
from caption_jax.models import AoANet, BoundCaptioner, Noise
from caption_jax.runtime.mesh import DeviceMesh
from caption_jax.training.objectives import CrossEntropy, HardAttention
from caption_jax.training.step import TrainState, train_step

KEY = jax.random.key(0)
parametrize_captioners = pytest.mark.parametrize("module", CAPTIONERS.values(), ids=CAPTIONERS)


def bind_random_variables(module):
    return BoundCaptioner(module, create_random_variables(module))


@pytest.mark.slow
@parametrize_captioners
def test_stepwise_outputs_and_gradients_match_teacher_forcing_with_dropout(module):
    batch, variables = create_random_batch(), create_random_variables(module)

    def compute_loss(run_forward, params):
        model = BoundCaptioner(module, variables | {"params": params})
        log_probs, attention = run_forward(model, batch.features, batch.tokens, Noise(KEY, training=True))
        return jnp.sin(log_probs).sum(), (log_probs, attention)

    compute_gradients = jax.jit(jax.grad(compute_loss, argnums=1, has_aux=True), static_argnums=0)
    gradients, (log_probs, attention) = compute_gradients(run_teacher_forcing, variables["params"])
    assert_close((gradients, (log_probs, attention)), compute_gradients(run_decode_steps, variables["params"]), 2e-3)
    assert_close(np.exp(log_probs).sum(-1), 1)
    assert_close(attention.sum(-1), 1)


@pytest.mark.slow
@parametrize_captioners
def test_beam_search_score_and_attention_match_teacher_forcing(module):
    features, options = create_random_features(), DecodeOptions(beam=3, length_penalty=0.0, max_length=5)
    best = jax.jit(decode, static_argnums=2)([bind_random_variables(module)], [features], options, KEY)
    log_probs, attention = jax.jit(run_teacher_forcing)(bind_random_variables(module), features, best.tokens, Noise())
    for image, length in enumerate(best.lengths[:, 0]):
        assert_close(
            log_probs[np.arange(length), image, 0, best.tokens[image, 0, :length]].sum(), best.scores[image, 0]
        )
        assert_close(attention[:length, image, 0], get_attention_weights(best.extras)[image, 0, :length])


@pytest.mark.slow
@parametrize_captioners
def test_caption_is_independent_of_other_images_and_captions(module):
    batch, run_forward = create_random_batch(), jax.jit(run_teacher_forcing)
    other_features = create_random_features(seed=5)
    features = {name: np.concatenate([array[:1], other_features[name][1:]]) for name, array in batch.features.items()}
    tokens = batch.tokens.copy()
    tokens[:, 1:] = 3
    model = bind_random_variables(module)
    before, _ = run_forward(model, batch.features, batch.tokens, Noise())
    after, _ = run_forward(model, features, tokens, Noise())
    assert_close(before[:, 0, 0], after[:, 0, 0])
    assert np.abs(before[:, 1, 0] - after[:, 1, 0]).max() > 1e-3


@pytest.mark.slow
@parametrize_captioners
def test_captioner_overfits_one_batch_in_bfloat16(module):
    module, batch, mesh = disable_dropout(module), create_random_batch(captions=2), DeviceMesh(1)
    objective = (HardAttention if getattr(module, "hard", False) else CrossEntropy)(module, jnp.bfloat16)
    state = mesh.replicate_tree(TrainState.create(create_random_variables(module), optax.adam(0.03), objective))
    step, losses = mesh.map_step(train_step), []
    for _ in range(120):
        state, metrics = step(state, objective, batch)
        losses.append(float(metrics["loss"].mean()))
    assert losses[0] > 2 and min(losses) < 0.6


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sat_soft", "sat_hard", "up_down", "aoanet", "transformer", "lstm_p"])
def test_outputs_are_invariant_to_region_padding(name):
    tokens, regions = create_random_batch().tokens, np.random.default_rng(0).random((2, 100, 12), np.float32)
    padded = {"regions": regions, "mask": np.tile(np.arange(100) < 10, (2, 1))}
    unpadded = {key: array[:, :10] for key, array in padded.items()}
    model, run_forward = bind_random_variables(CAPTIONERS[name]), jax.jit(run_teacher_forcing)
    log_probs, attention = run_forward(model, padded, tokens, Noise())
    assert_close(run_forward(model, unpadded, tokens, Noise()), (log_probs, attention[..., :10]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "ablation",
    [
        {"refiner_layers": 0, "decoder_head": "base", "decoder_attention": "additive"},
        {"refiner_layers": 1, "refiner_aoa": False, "refiner_feed_forward": True, "decoder_head": "lstm"},
    ],
)
def test_aoanet_ablation_has_nonzero_gradients_for_all_parameters(ablation):
    module = disable_dropout(AoANet(VOCAB_SIZE, width=8, heads=2, **ablation))
    objective = CrossEntropy(module)

    def compute_loss(variables):
        return objective(variables, create_random_batch(), KEY, objective.initial_state())[0].total

    gradients = jax.jit(jax.grad(compute_loss))(create_random_variables(module))
    assert all(np.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(gradients))


@pytest.mark.slow
def test_uniform_attention_equals_attention_to_copies_of_the_mean_region():
    module, batch = CAPTIONERS["sat_soft"], create_random_batch()
    features = {"regions": batch.features["regions"], "mask": np.tile(np.arange(4) < 3, (2, 1))}
    means = features | {"regions": features["regions"][:, :3].mean(1, keepdims=True).repeat(4, 1)}
    model, run_forward = bind_random_variables(module), jax.jit(run_teacher_forcing)
    ablated = BoundCaptioner(module.clone(uniform_attention=True), create_random_variables(module))
    expected, _ = run_forward(model, means, batch.tokens, Noise())
    assert_close(run_forward(ablated, features, batch.tokens, Noise())[0], expected)
