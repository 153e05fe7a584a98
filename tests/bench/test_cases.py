"""Selection of benchmark cases."""

import pytest

from caption_jax import UserError, load_config
from caption_jax.bench.cases import MODELS, TASKS, Case, plan_cases


def list_rows(*arguments):
    return [(case.model, case.task, case.shape) for case in plan_cases(*arguments)]


def test_default_plan_covers_every_model_and_task_in_small_and_large_shapes():
    cases = plan_cases(None, None, "default")
    assert {case.model for case in cases} == set(MODELS)
    assert {case.task for case in cases} == set(TASKS)
    assert {case.shape for case in cases} == {"small", "large"}


def test_shapes_are_planned_in_the_given_order_without_duplicates():
    assert list_rows(["up_down"], ["train", "beam"], "default", ["xlarge", "small", "xlarge"]) == [
        ("up_down", "train", "xlarge"),
        ("up_down", "train", "small"),
        ("up_down", "beam", "small"),
    ]


def test_xlarge_shape_alone_selects_every_captioner_training_task():
    captioners = ("sat_soft", "sat_hard", "sca_cnn", "up_down", "aoanet", "lstm_p", "transformer")
    expected = [(model, task, "xlarge") for model in captioners for task in ("train", "scst")]
    assert list_rows(None, None, "default", ["xlarge"]) == expected


def test_shapes_override_the_default_shape_of_a_quick_run():
    assert list_rows(["aoanet"], ["train"], "quick") == [("aoanet", "train", "small")]
    assert plan_cases(["aoanet"], ["train"], "quick", ["large"]) == [Case("aoanet", "train", "large", "auto", True)]


def test_xlarge_shape_differs_from_large_only_in_batch_size():
    large, xlarge = plan_cases(["up_down"], ["train"], "default", ["large", "xlarge"])
    expected = load_config(load_config(*large.config_arguments), {"batch_size": 128})
    assert load_config(*xlarge.config_arguments).to_dict() == expected.to_dict()


@pytest.mark.parametrize(
    ("model", "shape", "message"),
    [
        ("up_down", "huge", "no shape huge. Choose from small, large, xlarge"),
        ("camera", "xlarge", "no row for model camera with task .* and shape xlarge"),
        ("resnet50", "large", "no row for model resnet50 with task .* and shape large"),
    ],
)
def test_unknown_or_unsupported_shape_is_rejected(model, shape, message):
    with pytest.raises(UserError, match=message):
        plan_cases([model], None, "default", [shape])
