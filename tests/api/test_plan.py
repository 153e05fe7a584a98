"""`train --dry-run`, compared with the arrays of real runs."""

import json

import jax
import pytest
from shard_files import read_samples, write_webdataset
from support import QUICK_MATCHING, QUICK_RUN, read_latest_arrays

import caption_jax
from caption_jax import UserError

pytestmark = pytest.mark.slow


def test_budget_equals_the_trained_state_and_nothing_is_written(scenes, trained, tmp_path, monkeypatch, run_command):
    monkeypatch.setenv("CAPTION_JAX_CACHE", str(tmp_path / "cache"))
    settings = [f"{key}={value}" for key, value in QUICK_RUN.items()]
    arguments = ("--data", scenes, "--out", tmp_path / "run", "--dry-run", "--devices", 4, "--hosts", 2, "--json")
    code, stdout, _ = run_command("train", "sat_hard", *arguments, "--set", *settings)
    budget, model = json.loads(stdout), caption_jax.load(trained[0]).models[0]
    assert code == 0 and not list(tmp_path.iterdir())
    assert budget["parameters"] == sum(leaf.size for leaf in jax.tree.leaves(model.variables["params"]))
    assert budget["state_bytes_per_device"] == sum(
        leaf.nbytes for leaf in jax.tree.leaves(read_latest_arrays(trained[0]))
    )
    assert [budget[key] for key in ("batch_per_device", "images_per_host", "total_steps")] == [2, 20, 10]

    data = write_webdataset(tmp_path / "shards", read_samples(scenes), (10,))
    sharded = caption_jax.plan_training(
        "sat_hard", data, devices=4, hosts=2, overrides=QUICK_RUN | {"sharding": "fsdp"}
    )
    assert sharded["streamed"] and sharded["parameters"] == budget["parameters"]
    assert sharded["state_bytes_per_device"] == pytest.approx(budget["state_bytes_per_device"] / 4, rel=0.05)
    total_bytes = sum(path.stat().st_size for path in data.glob("train/*"))
    assert sharded["data_bytes_per_host"] == pytest.approx(total_bytes / 2, rel=0.1)


def test_matching_model_is_planned(scenes):
    budget = caption_jax.plan_training("camera", scenes, devices=256, overrides=QUICK_MATCHING)
    assert budget["batch_per_device"] == 1 and budget["state_bytes_per_device"] >= 12 * budget["parameters"] > 0


@pytest.mark.parametrize(("devices", "hosts"), [(0, 1), (6, 4), (4, 0), (10**9, 1)])
def test_invalid_counts_are_rejected(devices, hosts):
    with pytest.raises(UserError, match="--devices"):
        caption_jax.plan_training("sat_soft", "shapes", devices=devices, hosts=hosts)
