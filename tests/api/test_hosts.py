"""Two processes with two devices each, connected over loopback, compared with one process with four devices."""

import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time

import jax
import pytest
from safetensors.numpy import load_file
from shard_files import read_samples, write_webdataset
from support import (
    QUICK_MATCHING,
    QUICK_RUN,
    assert_close,
    assert_equal,
    read_latest_arrays,
    read_log_entries,
    start_command,
    wait_until,
)

import caption_jax
from caption_jax import UserError

# 40 images in batches of 13 end with a batch of one image, so three devices and one host get only padding.
_UNEVEN_BATCHES = {
    "batch_size": 13,
    "model.channel_dropout": 0,
    "optimizer.name": "rmsprop",
    "optimizer.learning_rate": 1e-3,
}
CAPTIONING = QUICK_RUN | _UNEVEN_BATCHES | {"model.dropout": 0, "model.output_dropout": 0, "loss.word_dropout": 0}
MATCHING = QUICK_MATCHING | _UNEVEN_BATCHES


@pytest.fixture
def start_hosts(tmp_path):
    """A function that starts a command on two hosts, each with a separate cache."""
    processes = []

    def start_processes(*arguments, settings=None, device_count=2):
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = f"127.0.0.1:{server.getsockname()[1]}"
        for host in (0, 1):
            process = start_command(
                *arguments,
                *("--json", "--coordinator", address, "--hosts", 2, "--host-index", host),
                settings=settings,
                XLA_FLAGS=f"--xla_force_host_platform_device_count={device_count} --xla_backend_optimization_level=0",
                CAPTION_JAX_CACHE=tmp_path / f"cache{host}",
            )
            processes.append(process)
        return processes[-2:]

    yield start_processes
    for process in processes:
        process.kill()


def collect_results(processes):
    outputs = [process.communicate(timeout=400) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    first, second = (json.loads(stdout) for stdout, _ in outputs)
    assert first == second
    return first, [stderr for _, stderr in outputs]


@pytest.mark.slow
def test_camera_on_two_hosts_equals_single_host(scenes, tmp_path, start_hosts):
    hosts = start_hosts("train", "camera", "--data", scenes, "--out", tmp_path / "two", settings=MATCHING)
    expected = caption_jax.train("camera", scenes, tmp_path / "one", overrides=MATCHING)
    assert collect_results(hosts)[0] == pytest.approx(expected)
    first, second = (
        {entry for path in tmp_path.glob(f"cache{host}/features/pixels*/*.safetensors") for entry in load_file(path)}
        for host in (0, 1)
    )
    assert first and second and not first & second and sum("regions" in entry for entry in first | second) == 47
    assert_close(read_latest_arrays(tmp_path / "two"), read_latest_arrays(tmp_path / "one"))


@pytest.mark.slow
def test_captioner_resumes_after_host_failures_and_equals_single_host(scenes, tmp_path, start_hosts):
    run, settings = tmp_path / "two", CAPTIONING | {"epochs": 12}

    def start_training(**changes):
        return start_hosts("train", "sat_soft", "--data", scenes, "--out", run, settings=settings | changes)

    def get_saved_step():
        return max((int(path.name) for path in run.glob("checkpoints/latest/*") if path.name.isdigit()), default=0)

    first, second = start_training()
    wait_until(get_saved_step, first, second)
    second.kill()
    # The message depends on whether the step or JAX's heartbeat detects the failure first.
    assert re.search("Another host has stopped|another task died", first.communicate(timeout=200)[1])
    assert first.returncode != 0

    (first, second), previous_step = start_training(sharding="fsdp", checkpoint_minutes=0), get_saved_step()
    wait_until(lambda: get_saved_step() > previous_step + 4, first, second)
    second.terminate()
    for host in (first, second):
        assert f"Stopped at step {get_saved_step() if host.wait(200) == 143 else None}," in host.communicate()[1]

    stopped_step, hosts = get_saved_step(), start_training()
    expected = caption_jax.train("sat_soft", scenes, tmp_path / "one", overrides=settings)
    assert collect_results(hosts)[0] == pytest.approx(expected | {"resumed_from_step": stopped_step})
    assert_close(read_latest_arrays(run), read_latest_arrays(tmp_path / "one"))
    for split in ("train", "val"):
        assert read_log_entries(run, split) == [
            pytest.approx(entry, abs=1e-3) for entry in read_log_entries(tmp_path / "one", split)
        ]

    scores, _ = collect_results(start_hosts("evaluate", run, "--no-meteor"))
    assert scores == caption_jax.evaluate(run, meteor=False) and scores["images"] == 7


@pytest.mark.slow
def test_streamed_run_on_two_hosts_resumes_after_kills(scenes, tmp_path, start_hosts):
    """Uneven shards, and one validation shard for two hosts. `CAPTION_JAX_TEST_KILLS` sets the number of kills."""
    data, generator = write_webdataset(tmp_path / "shards", read_samples(scenes), (23, 6)), random.Random(0)
    kill_count = int(os.environ.get("CAPTION_JAX_TEST_KILLS", 1))
    settings = QUICK_RUN | {"epochs": 2 + kill_count, "checkpoint_minutes": 0, "patience": 0}
    settings |= {"stream.workers": 1, "stream.shuffle_buffer": 8}

    def start_training(name):
        arguments = ("train", "sat_soft", "--data", data, "--out", tmp_path / name)
        return start_hosts(*arguments, settings=settings, device_count=4)

    def get_saved_step():
        return max((int(path.name) for path in tmp_path.glob("killed/*/latest/*") if path.name.isdigit()), default=0)

    expected, _ = collect_results(start_training("whole"))
    assert (expected["images"], expected["samples"]) == (7, 40 * settings["epochs"])
    for _ in range(kill_count):
        previous_step, hosts = get_saved_step(), start_training("killed")
        wait_until(lambda: get_saved_step() > previous_step, *hosts)  # noqa: B023
        time.sleep(generator.uniform(0, 0.5))
        for host in hosts:
            host.kill()
            # The pipes close only when the worker processes have exited too.
            host.communicate(timeout=60)
    result, _ = collect_results(start_training("killed"))
    assert result | {"resumed_from_step": 0} == expected and result["resumed_from_step"] > 0
    assert_equal(read_latest_arrays(tmp_path / "killed"), read_latest_arrays(tmp_path / "whole"))


@pytest.mark.slow
def test_sigterm_ends_a_process_that_has_joined_its_hosts():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    script = f"import caption_jax, signal; caption_jax.join_hosts('{address}', 1, 0); signal.raise_signal(15)"
    assert subprocess.run([sys.executable, "-c", script], timeout=100).returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("flags", "message"),
    [(("127.0.0.1:1", 2), "all of"), (("127.0.0.1", 2, 0), "HOST:PORT"), (("a:1", 2, 2), "less than --hosts")],
)
def test_invalid_host_flags_are_rejected_before_connecting(monkeypatch, flags, message):
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: pytest.fail("join_hosts tried to connect"))
    with pytest.raises(UserError, match=message):
        caption_jax.join_hosts(*flags)


@pytest.mark.slow
def test_single_host_run_opens_no_connection(scenes, tmp_path, monkeypatch):
    calls = []
    for owner, name in [
        (socket.socket, "connect"),
        (socket, "getaddrinfo"),
        (jax.distributed, "initialize"),
    ]:
        monkeypatch.setattr(owner, name, lambda *arguments, **_: calls.append(arguments))
    monkeypatch.setenv("SLURM_NTASKS", "2")
    assert caption_jax.train("sat_hard", scenes, tmp_path, overrides=QUICK_RUN)["images"] == 7
    assert calls == []
