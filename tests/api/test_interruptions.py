"""Recovery from signals, kills, a full disk and corrupt checkpoints."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import QUICK_RUN, assert_close, assert_equal, read_latest_arrays, read_log_entries, start_command

import caption_jax
from caption_jax import UserError
from caption_jax.runtime.mesh import DeviceMesh
from caption_jax.storage.run_directory import RunDirectory
from caption_jax.training import loop

pytestmark = pytest.mark.slow

KILL_COUNT = int(os.environ.get("CAPTION_JAX_TEST_KILLS", 3))


def train_run(data, out, **overrides):
    return caption_jax.train("sat_hard", data, out, overrides=QUICK_RUN | overrides)


def send_signal_at_step(monkeypatch, step, signal_number):
    add_step = loop.MetricsAccumulator.add_step

    def add_and_signal(self, current_step, metrics):
        add_step(self, current_step, metrics)
        if current_step == step:
            signal.raise_signal(signal_number)

    monkeypatch.setattr(loop.MetricsAccumulator, "add_step", add_and_signal)


@pytest.mark.parametrize(
    ("signal_number", "exception_type", "step", "saved_step"),
    [(signal.SIGTERM, SystemExit, 1, 1), (signal.SIGINT, KeyboardInterrupt, 5, 5)],
)
def test_signal_saves_checkpoint(
    scenes, trained, tmp_path, monkeypatch, signal_number, exception_type, step, saved_step
):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(exception_type):
        send_signal_at_step(patch, step, signal_number)
        train_run(scenes, tmp_path)
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    assert train_run(scenes, tmp_path) == trained[1] | {"resumed_from_step": saved_step}
    assert_equal(read_latest_arrays(tmp_path), read_latest_arrays(trained[0]))
    assert read_log_entries(tmp_path, "val") == read_log_entries(trained[0], "val")


def test_run_with_several_length_buckets_resumes_exactly(scenes, tmp_path, monkeypatch):
    expected = train_run(scenes, tmp_path / "uninterrupted", length_buckets=2)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        send_signal_at_step(patch, 3, signal.SIGTERM)
        train_run(scenes, tmp_path / "resumed", length_buckets=2)
    assert train_run(scenes, tmp_path / "resumed", length_buckets=2) == expected | {"resumed_from_step": 3}
    assert_equal(read_latest_arrays(tmp_path / "resumed"), read_latest_arrays(tmp_path / "uninterrupted"))


def test_run_resumes_with_different_device_count_and_microbatches(scenes, tmp_path, monkeypatch):
    deterministic = {"model.expectation_rate": 1, "loss.word_dropout": 0, "optimizer.name": "rmsprop", "batch_size": 7}
    deterministic |= {
        "optimizer.learning_rate": 1e-3,
        **{f"model.{kind}dropout": 0 for kind in ("", "output_", "channel_")},
    }
    train_run(scenes, tmp_path / "uninterrupted", **deterministic)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        send_signal_at_step(patch, 2, signal.SIGTERM)
        train_run(scenes, tmp_path / "resumed", **deterministic)
    monkeypatch.setattr("caption_jax.api.train.DeviceMesh", lambda **_: DeviceMesh(1))
    assert (
        train_run(scenes, tmp_path / "resumed", microbatches=3, rematerialize=True, **deterministic)[
            "resumed_from_step"
        ]
        == 2
    )
    assert_close(read_latest_arrays(tmp_path / "resumed"), read_latest_arrays(tmp_path / "uninterrupted"))


def test_random_kills_do_not_change_result(scenes, trained, tmp_path):
    settings = json.dumps(QUICK_RUN | {"checkpoint_minutes": 0})
    arguments = [sys.executable, Path(__file__).parents[1] / "killer.py", scenes, tmp_path, settings, str(KILL_COUNT)]
    phases = subprocess.run(arguments, stdout=subprocess.PIPE, text=True, check=True).stdout.split()
    assert len(phases) == KILL_COUNT and set(phases) == {"extraction", "training", "checkpointing"}
    for directory in tmp_path.iterdir():
        assert json.loads((directory / "result.json").read_text()) | {"resumed_from_step": 0} == trained[1]
        assert_equal(read_latest_arrays(directory / "run"), read_latest_arrays(trained[0]))
        assert_equal(
            RunDirectory(directory / "run").load_best_variables(), RunDirectory(trained[0]).load_best_variables()
        )
        assert all(
            read_log_entries(directory / "run", split) == read_log_entries(trained[0], split)
            for split in ("train", "val")
        )


@pytest.mark.skipif(not shutil.which("prlimit"), reason="needs prlimit")
@pytest.mark.parametrize("file_size_limit", [1_000, 12_000], ids=["nothing fits", "only logs fit"])
def test_full_disk_preserves_latest_checkpoint(scenes, trained, tmp_path, file_size_limit):
    run = shutil.copytree(trained[0], tmp_path / "run")
    process = start_command(
        *("train", "sat_hard", "--data", scenes, "--out", run),
        settings=QUICK_RUN | {"epochs": 3},
        prefix=("prlimit", f"--fsize={file_size_limit}"),
        JAX_ENABLE_COMPILATION_CACHE="false",
        PYTHONDONTWRITEBYTECODE=1,
    )
    stderr = process.communicate()[1]
    assert process.returncode == 1 and "disk is full" in stderr and "Traceback" not in stderr, stderr
    assert_equal(read_latest_arrays(run), read_latest_arrays(trained[0]))
    assert train_run(scenes, run, epochs=3)["resumed_from_step"] == 10


def flip_bit(checkpoint_directory):
    largest = max(filter(Path.is_file, checkpoint_directory.rglob("*")), key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)


def truncate_files(checkpoint_directory):
    for path in filter(Path.is_file, checkpoint_directory.rglob("*")):
        path.write_bytes(b"")


@pytest.mark.parametrize("corrupt", [flip_bit, truncate_files])
def test_corrupt_checkpoint_falls_back_to_previous(scenes, trained, tmp_path, capsys, corrupt):
    run = shutil.copytree(trained[0], tmp_path / "run")
    corrupt(run / "checkpoints/latest/10")
    assert train_run(scenes, run) == trained[1] | {"resumed_from_step": 5}
    assert "step 10 is corrupt" in capsys.readouterr().err
    assert_equal(read_latest_arrays(run), read_latest_arrays(trained[0]))

    corrupt(run / "checkpoints/latest/5")
    assert train_run(scenes, run, epochs=3)["resumed_from_step"] == 10

    for step in (10, 15):
        corrupt(run / f"checkpoints/latest/{step}")
    with pytest.raises(UserError, match=r"is corrupt.*--init"):
        train_run(scenes, run, epochs=3)
    assert caption_jax.load(run).caption(scenes / "images/00000.png")
