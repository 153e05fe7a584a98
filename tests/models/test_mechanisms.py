"""Each paper's mechanism, trained with and without it on a generated task that needs it.

These tests separate a null result on Flickr8k from a mechanism that cannot learn. `pytest -rP` prints the losses.
"""

import jax
import jax.numpy as jnp
import optax
import pytest
from support import disable_dropout

from caption_jax.data.batches import Batch, PairBatch
from caption_jax.models import CAMERA, LSTMP, SCACNN, Noise, ShowAttendTell
from caption_jax.models.aoanet import RefinerLayer
from caption_jax.models.gated_attention import GatedSelfAttention
from caption_jax.ops import Packing
from caption_jax.text.special_tokens import FIRST_WORD_ID
from caption_jax.training.coverage import Coverage
from caption_jax.training.objectives import CrossEntropy, HardAttention
from caption_jax.training.ranking import Ranking

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
FLOAT32 = jnp.dtype(jnp.float32)
IMAGE_COUNT, STEP_COUNT = 32, 600


def compute_final_loss(initialize, compute_losses):
    """Minimize the first of two losses on new data at each step, and return the second's mean over the last steps."""
    optimizer = optax.adam(optax.linear_onecycle_schedule(STEP_COUNT, 0.02))

    def train_model():
        variables = initialize()

        def run_step(carry, key):
            params, state = carry
            gradients, loss = jax.grad(lambda p: compute_losses(variables | {"params": p}, key), has_aux=True)(params)
            updates, state = optimizer.update(gradients, state)
            return (optax.apply_updates(params, updates), state), loss

        carry = variables["params"], optimizer.init(variables["params"])
        return jax.lax.scan(run_step, carry, jax.random.split(KEY, STEP_COUNT))[1][-50:].mean()

    return float(jax.jit(train_model)())


def train_objective(objective, generate_batch, get_inputs=lambda batch: [batch.features]):
    def compute_losses(variables, key):
        loss, metrics = objective(variables, generate_batch(key), key, objective.initial_state())
        return loss.mean(), metrics["loss"].mean()

    return compute_final_loss(lambda: objective.module.init(KEY, *get_inputs(generate_batch(KEY))), compute_losses)


def create_caption_batch(features, words):
    tokens = jnp.pad(words + FIRST_WORD_ID, ((0, 0), (0, 1)))[:, None]
    mask = jnp.ones(features["regions"].shape[:2], bool)
    return Batch(features | {"mask": mask}, tokens, jnp.full((IMAGE_COUNT, 1), tokens.shape[-1]))


def draw_permutations(key, size):
    return jax.random.permutation(key, jnp.tile(jnp.arange(size), (IMAGE_COUNT, 1)), axis=1, independent=True)


def assert_mechanism_lowers_loss(with_mechanism, without_mechanism):
    print(f"with: {with_mechanism:.3f}, without: {without_mechanism:.3f}")
    assert with_mechanism < 0.8 * without_mechanism


def generate_ordered_regions(key):
    """Each region holds a word and its position in the caption. The mean region loses their order."""
    words = draw_permutations(key, 4)
    regions = jnp.concatenate([jax.nn.one_hot(words, 4), jnp.tile(jnp.eye(4), (IMAGE_COUNT, 1, 1))], -1)
    return create_caption_batch({"regions": regions}, words)


def test_soft_and_hard_attention_read_regions_in_order():
    module = disable_dropout(ShowAttendTell(6, 0, 8, 16, 8, key_layers=1, gate=False, small_weights=False))
    uniform = train_objective(CrossEntropy(module.clone(uniform_attention=True)), generate_ordered_regions)
    assert_mechanism_lowers_loss(train_objective(CrossEntropy(module), generate_ordered_regions), uniform)
    # Every image samples, so that only the REINFORCE term trains the attention model.
    hard = HardAttention(module.clone(hard=True, expectation_rate=0.0), reinforce=0.1)
    assert_mechanism_lowers_loss(train_objective(hard, generate_ordered_regions), uniform)


def generate_ranked_channels(key):
    """The caption names the largest channel and then the smallest. There is one region."""
    ranks = draw_permutations(key, 8)
    maps = ranks[:, None] / 2 - 1.75
    words = jnp.stack([ranks.argmax(1), ranks.argmin(1)], 1)
    return create_caption_batch({"regions": maps, "inner1": maps, "shortcut": jnp.ones((IMAGE_COUNT, 1, 4))}, words)


SMALL_SCA_CNN = disable_dropout(SCACNN(10, 1, "channel_spatial", 8, 8, 2, 4, small_weights=False))


def test_channel_attention_selects_channels():
    losses = [
        train_objective(CrossEntropy(SMALL_SCA_CNN.clone(order=order)), generate_ranked_channels)
        for order in ("channel_spatial", "spatial")
    ]
    assert_mechanism_lowers_loss(*losses)


def test_second_layer_selects_channels_that_the_top_map_has_mixed():
    module = SMALL_SCA_CNN.clone(layers=2)
    losses = [
        train_objective(CrossEntropy(module.clone(top_only=top_only)), generate_ranked_channels)
        for top_only in (False, True)
    ]
    assert_mechanism_lowers_loss(*losses)


def train_regression(layer, generate_example):
    """Return the squared error of the first output channel, relative to the variance of its target."""

    def compute_losses(variables, key):
        arguments, expected = generate_example(key)
        outputs, _ = layer.apply(variables, *arguments, mutable="batch_stats")
        return (((outputs[..., 0] - expected) ** 2).mean() / expected.var(),) * 2

    return compute_final_loss(lambda: layer.init(KEY, *generate_example(KEY)[0]), compute_losses)


def draw_signs(key, *shape):
    return jax.random.rademacher(key, (IMAGE_COUNT, *shape), jnp.float32)


def test_attention_on_attention_discards_irrelevant_results():
    def generate_example(key):
        """The target is the result of attention for relevant queries, and 0 for the others."""
        signs = draw_signs(key, 4, 2)
        signs = signs.at[..., 0].set(signs[:, :1, 0])
        regions = jnp.concatenate([signs, -signs], -1)
        update = signs[..., 0] * (signs[..., 1] > 0)
        return (regions, jnp.ones((IMAGE_COUNT, 4), bool), FLOAT32, Noise()), regions[..., 0] + 2 * update

    losses = [train_regression(RefinerLayer(1, gated, False, 0.0, 0.0), generate_example) for gated in (True, False)]
    assert_mechanism_lowers_loss(*losses)


def test_gated_self_attention_selects_items_by_a_product_of_features():
    def generate_example(key):
        """The target is the value of the one item whose two signs are equal, which no linear key can select."""
        signs, is_selected = draw_signs(key, 4, 2), draw_permutations(key, 4) == 0
        items = jnp.stack([signs[..., 0], signs[..., 1], jnp.where(is_selected, 1, -1) * signs[..., 1]], -1)
        items, mask = jnp.pad(items, ((0, 0), (0, 0), (0, 5))), jnp.ones((IMAGE_COUNT, 4), bool)
        arguments = items, mask, Packing.from_mask(mask, None), FLOAT32, Noise(key, training=True)
        return arguments, (signs[..., 0] * is_selected).sum(1, keepdims=True)

    losses = [train_regression(GatedSelfAttention(1, gated, 0.0, None), generate_example) for gated in (True, False)]
    assert_mechanism_lowers_loss(*losses)


def test_several_views_match_captions_of_different_objects():
    def generate_batch(key):
        """Four images have two of eight objects each. Each of an image's captions names one of its objects."""
        objects = jax.nn.one_hot(jax.random.permutation(key, 8).reshape(4, 2), 8)
        regions = jnp.concatenate([objects, jnp.tile(jnp.eye(2), (4, 1, 1))], -1)
        images = {"regions": regions, "mask": jnp.ones((4, 2), bool)}
        return PairBatch(images, {"regions": objects[:, :, None], "mask": jnp.ones((4, 2, 1), bool)}, jnp.arange(4))

    def get_inputs(batch):
        return batch.images, {name: array[:, 0] for name, array in batch.texts.items()}

    module = CAMERA(4, 1, summary_width=2, self_attention=False)
    losses = [train_objective(Ranking(module.clone(views=count)), generate_batch, get_inputs) for count in (2, 1)]
    assert_mechanism_lowers_loss(*losses)


def generate_detected_objects(key):
    """Only the detector sees the object, whose name is between two fixed words."""
    objects = jax.random.randint(key, (IMAGE_COUNT,), 0, 8)
    features = {"regions": jnp.zeros((IMAGE_COUNT, 1, 1)), "object_scores": jax.nn.one_hot(objects, 8)}
    return create_caption_batch(features, jnp.stack([0 * objects + 8, objects, 0 * objects + 9], 1))


def test_pointer_copies_at_the_position_of_the_object():
    module = disable_dropout(LSTMP(12, 16, 8, max_objects=8))
    losses = [
        train_objective(Coverage(module.clone(pointing=pointing)), generate_detected_objects)
        for pointing in (True, False)
    ]
    assert_mechanism_lowers_loss(*losses)
