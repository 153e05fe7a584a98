"""The benchmark of whole commands."""

import json

import pytest
from support import QUICK_RUN

from caption_jax.bench import commands


@pytest.mark.slow
def test_commands_run_cold_and_warm(monkeypatch, run_command):
    monkeypatch.setitem(commands._IMAGE_COUNTS, "small", 16)
    settings = (*commands._TRAINING_SETTINGS, *(f"{key}={value}" for key, value in QUICK_RUN.items()))
    monkeypatch.setattr(commands, "_TRAINING_SETTINGS", settings)
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")
    exit_code, output, _ = run_command("bench", "--commands", "--json")
    rows = [json.loads(line) for line in output.splitlines()]
    assert exit_code == 0 and [row["task"] for row in rows] == ["epoch", "caption_one", "caption_directory"]
    assert rows[2]["jax"] == pytest.approx(16 / rows[2]["warm_seconds"])
    assert commands.format_row(rows[0]).split()[:4] == ["sat_soft", "epoch", "small", f"{rows[0]['cold_seconds']:.1f}"]


def test_unsupported_options_are_rejected(run_command):
    assert "small or large, not xlarge" in run_command("bench", "--commands", "--shape", "xlarge")[2]
    assert "takes only" in run_command("bench", "--commands", "--full")[2]
