"""The fine-tuning stage, on a ResNet of two small stages with random weights."""

import jax
import numpy as np
import pytest
from support import QUICK_MATCHING, QUICK_RUN, assert_equal, read_latest_arrays, read_log_entries

import caption_jax
from caption_jax import UserError
from caption_jax.encoders.architectures import ENCODERS, Architecture
from caption_jax.encoders.encoder import TUNED_ENCODER_KEY, Encoder
from caption_jax.encoders.resnet import ResNet
from caption_jax.storage.run_directory import RunDirectory
from caption_jax.training.captioning import CaptioningTask
from caption_jax.training.pixel_objective import crop_randomly, flip_randomly

ENCODER = {"encoder": "small", "encoder_weights": "random", "image_size": 32}
TUNING = {"stage": "finetune", "epochs": 1, "finetune.learning_rate": 1e-3}


@pytest.fixture(autouse=True)
def small_encoder(monkeypatch):
    monkeypatch.setitem(ENCODERS, "small", Architecture(ResNet((1, 1)), "none", ("layer2",)))
    monkeypatch.setattr(ResNet, "get_tail_parameters", lambda *_: {})


def train_run(data, out, init=None, **overrides):
    return caption_jax.train("sat_soft", data, out, init=init, overrides=QUICK_RUN | ENCODER | overrides)


@pytest.mark.slow
def test_tuned_layers_persist_through_export_and_init(scenes, tmp_path, monkeypatch):
    frozen, tuned, later = (tmp_path / name for name in ("frozen", "tuned", "later"))
    train_run(scenes, frozen, epochs=1)
    with monkeypatch.context() as patch:
        # Add a bonus to the second validation, so that the tuned weights become the best checkpoint.
        score_captions, bonuses = CaptioningTask.score_captions, iter([0, 1000])

        def score_with_bonus(*arguments, meteor):
            scores = score_captions(*arguments, meteor)
            return scores | {"CIDEr": scores["CIDEr"] + next(bonuses)}

        patch.setattr(CaptioningTask, "score_captions", score_with_bonus)
        result = train_run(scenes, tuned, frozen, **TUNING)
    pretrained = Encoder("small", "random", 32).parameters
    layers = RunDirectory(tuned).load_best_variables()["params"][TUNED_ENCODER_KEY]
    assert list(layers) == ["layer2.0"]
    changes = jax.tree.leaves(
        jax.tree.map(lambda a, b: np.abs(a - b).max(), layers["layer2.0"], pretrained["layer2.0"])
    )
    # Adam changes a weight by about the learning rate per step. The decoder's rate is 20 times the encoder's.
    assert min(changes) > 5e-4 and max(changes) < 5e-3
    assert caption_jax.evaluate(tuned, split="val", meteor=False)["CIDEr"] == pytest.approx(result["CIDEr"] - 1000)

    caption_jax.export(tuned, tmp_path / "export")
    model, exported = caption_jax.load(tuned), caption_jax.load(tmp_path / "export")
    assert_equal(exported.models[0].image_source.encoder.parameters, pretrained | layers)
    assert [output.n_best for output in model.describe(scenes)] == [
        output.n_best for output in exported.describe(scenes)
    ]

    for epochs in (1, 2):
        train_run(scenes, later, tuned, epochs=epochs)
        assert read_log_entries(later, "val")[0]["CIDEr"] == pytest.approx(result["CIDEr"] - 1000)
        assert_equal(
            read_latest_arrays(later)["frozen/params/encoder/layer2.0/conv2/kernel"],
            layers["layer2.0"]["conv2"]["kernel"],
        )


@pytest.mark.slow
def test_camera_fine_tuning_resumes(scenes, tmp_path):
    for epochs in (1, 2):
        overrides = QUICK_MATCHING | ENCODER | TUNING | {"epochs": epochs, "rematerialize": True}
        result = caption_jax.train("camera", scenes, tmp_path, overrides=overrides)
    assert result["resumed_from_step"] == 5
    assert caption_jax.evaluate(tmp_path, split="val")["rsum"] == result["rsum"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"finetune.layers": "layer"}, "has: all, .*layer2.0"),
        ({"encoder": "pixels"}, "no weights"),
        ({"encoder": "bottom_up"}, "no encoder"),
    ],
)
def test_invalid_fine_tuning_config_is_rejected(scenes, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        train_run(scenes, tmp_path, **TUNING | overrides)


@pytest.mark.parametrize("seed", range(4))
def test_random_crop_stays_inside_image(seed):
    rows, columns = np.indices((40, 40))
    pixels = np.dstack([rows, columns, np.full_like(rows, 200)]).astype(np.uint8)
    crop = np.asarray(crop_randomly(jax.random.key(seed), pixels, 32))
    np.testing.assert_allclose(crop[..., 2], 200, atol=1e-3)
    assert 30.5 < crop[-1, 0, 0] - crop[0, 0, 0] < 39 and 30.5 < crop[0, -1, 1] - crop[0, 0, 1] < 39


def test_image_with_direction_word_is_never_flipped():
    has_direction_word = np.arange(64) < 32
    pixels = np.tile(np.arange(2)[:, None], (64, 1, 1, 3))
    flipped = np.asarray(flip_randomly(jax.random.key(0), pixels, has_direction_word))[:, 0, 0, 0]
    assert not flipped[has_direction_word].any() and 8 < flipped[~has_direction_word].sum() < 24
