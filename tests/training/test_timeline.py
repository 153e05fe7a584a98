"""Runs whose length and validations are set in steps."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_collections import ConfigDict
from support import QUICK_RUN, assert_equal, read_latest_arrays, read_log_entries

import caption_jax
from caption_jax.training.timeline import Timeline


@given(st.integers(1, 9), st.integers(1, 40), st.integers(0, 9), st.integers(0, 5))
def test_boundaries_are_the_ends_of_the_intervals_the_warm_up_and_the_run(epoch_steps, total, interval, warm_epochs):
    config = ConfigDict({"epochs": 1, "train_steps": total, "eval_every_steps": interval})
    timeline, boundaries = Timeline.from_config(config, epoch_steps, warm_epochs), [0]
    while boundaries[-1] < total:
        boundaries.append(timeline.find_next_boundary(boundaries[-1]))
    interval_ends = [step for step in range(1, total + 1) if step % (interval or epoch_steps) == 0 or step == total]
    assert boundaries == sorted({0, timeline.warm_steps, *interval_ends})
    assert [timeline.count_intervals(step) for step in interval_ends] == list(range(1, len(interval_ends) + 1))
    assert timeline.warm_steps == max(
        step for step in range(0, total, epoch_steps) if step <= warm_epochs * epoch_steps
    )


@pytest.mark.slow
def test_run_in_steps_equals_the_run_in_epochs_and_can_be_lengthened(trained, scenes, tmp_path):
    settings = QUICK_RUN | {"epochs": 99, "train_steps": 10, "eval_every_steps": 4}
    caption_jax.train("sat_hard", scenes, tmp_path, overrides=settings)
    assert_equal(read_latest_arrays(tmp_path), read_latest_arrays(trained[0]))
    result = caption_jax.train("sat_hard", scenes, tmp_path, overrides=settings | {"train_steps": 13})
    assert result["resumed_from_step"] == 10
    validations = [(entry["step"], entry["epoch"]) for entry in read_log_entries(tmp_path, "val")]
    assert validations == [(4, 0.8), (8, 1.6), (10, 2), (12, 2.4), (13, 2.6)]
