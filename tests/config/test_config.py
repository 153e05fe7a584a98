"""Loading, overriding, validating and serializing configs."""

import pytest

from caption_jax import UserError, load_config
from caption_jax.config.items import serialize_config
from caption_jax.config.loader import list_config_names, restore_config
from caption_jax.training.optimizers import build_schedule

PAPER_CONFIGS = [f"{name}:paper" for name in list_config_names() if name != "smolvlm"]
FAITHFUL_CONFIGS = [f"{name}:faithful" for name in ("sat_soft", "sat_hard", "sca_cnn", "lstm_p", "camera")]


@pytest.mark.parametrize("name", list_config_names() + PAPER_CONFIGS + FAITHFUL_CONFIGS)
@pytest.mark.parametrize("stage", ["xe", "scst"])
def test_config_round_trips_through_serialization_and_is_locked(name, stage):
    config = load_config(name, {} if name.startswith("camera") else {"stage": stage})
    assert serialize_config(restore_config(serialize_config(config))) == serialize_config(config)
    with pytest.raises((AttributeError, KeyError)):
        config.epoch = 3


def test_string_override_is_parsed_as_the_type_of_its_key():
    config = load_config("sat_soft", {"optimizer.learning_rate": "1", "model.gate": "False", "frozen": "keys_0,query"})
    assert (config.optimizer.learning_rate, config.model.gate, config.frozen) == (1.0, False, ("keys_0", "query"))


def test_user_overrides_take_precedence_over_stage_overrides():
    config = load_config("aoanet:paper", {"epochs": 2, "stage": "scst"})
    assert (config.epochs, config.optimizer.learning_rate, config.optimizer.clip_value) == (2, 2e-5, 0.1)


def test_config_file_loads_and_its_errors_are_reported(tmp_path):
    (tmp_path / "custom.py").write_text(
        "import caption_jax\ndef get_config():\n    return caption_jax.load_config('up_down', {'seed': 7})\n"
    )
    assert load_config(tmp_path / "custom.py").seed == 7
    (tmp_path / "custom.py").write_text("def get_config(:")
    with pytest.raises(UserError, match="SyntaxError"):
        load_config(tmp_path / "custom.py")


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("sat", {}, "Choose from .*sat_soft"),
        ("sat_soft:huge", {}, "no function huge"),
        ("sat_soft", {"epoch": 1}, "Did you mean epochs"),
        ("sat_soft", {"learning_rate": 1}, "Did you mean finetune.learning_rate, optimizer.learning_rate"),
        ("sat_soft", {"epochs": "2.5"}, "an integer"),
        ("sat_soft", {"batch_size": 0}, "at least 1"),
        ("sat_soft", {"model.dropout": 1}, "below 1"),
        ("sat_soft", {"optimizer.learning_rate": "nan"}, "not nan"),
        ("sat_soft", {"decode.top_k": 5}, "need decode.method=sample"),
        ("sat_soft", {"decode.n_best": 9}, "beam width"),
        ("sca_cnn", {"model.layers": 4}, "one of 1, 2, 3"),
        ("aoanet", {"model.heads": 7}, r"width \(320\) must be divisible by model.heads \(7\)"),
        ("aoanet", {"decode.attention": "argmax"}, "Show, Attend and Tell"),
    ],
)
def test_invalid_config_raises_a_descriptive_error(name, overrides, message):
    with pytest.raises(UserError, match=message):
        load_config(name, overrides)


def test_learning_rate_schedule_follows_the_config():
    staircase_schedule = build_schedule(load_config("aoanet:paper").optimizer, steps_per_epoch=10, total_steps=250)
    assert [staircase_schedule(step) for step in (0, 29, 30, 65)] == pytest.approx([2e-4, 2e-4, 1.6e-4, 1.28e-4])
    linear_schedule = build_schedule(load_config("sat_soft", {"optimizer.learning_rate": 1}).optimizer, 100, 1100)
    assert [linear_schedule(step) for step in (49, 100, 600, 1100)] == pytest.approx([0.5, 1, 0.5, 0])
