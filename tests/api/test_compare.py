"""`compare` and `sweep`, from files and runs to each output format."""

import csv
import json
import signal

import numpy as np
import pytest
from support import QUICK_RUN

import caption_jax
from caption_jax import UserError
from caption_jax.data.reading import read_dataset
from caption_jax.training import loop

HOSTILE_NAME = "=a|b_$x$ <i>&.json"


@pytest.fixture
def prediction_files(scenes, tmp_path, monkeypatch):
    """A file of other images' captions, and a file of each image's own."""
    monkeypatch.chdir(tmp_path)
    records = read_dataset(scenes).select_split("train")
    for name, offset in (("shifted.json", 1), (HOSTILE_NAME, 0)):
        entries = [
            {"image_id": r.id, "caption": records[index - offset].captions[0]} for index, r in enumerate(records)
        ]
        (tmp_path / name).write_text(json.dumps(entries))
    return ["shifted.json", HOSTILE_NAME]


def test_corpus_scores_equal_those_of_score(scenes, prediction_files):
    options = {"split": "train", "held_out": "triangle,cross"}
    result = caption_jax.compare([*prediction_files, "shifted.json"], scenes, **options)
    assert result["metrics"][-3:] == ["ROUGE-L", "CIDEr", "F1"]
    for system in result["systems"]:
        expected = caption_jax.score(system["runs"][0], scenes, meteor=False, **options)
        assert [system[name] for name in result["metrics"]] == pytest.approx([expected[n] for n in result["metrics"]])
        images = caption_jax.score_images(system["runs"][0], scenes, "train")
        assert np.mean([image["CIDEr"] for image in images]) == pytest.approx(expected["CIDEr"])
    better, same = (row for row in result["comparisons"] if row["metric"] == "CIDEr")
    assert 0 < better["ci_low"] < better["difference"] < better["ci_high"] and better["p_value"] < 0.001
    assert (same["system"], same["difference"], same["p_value"]) == ("shifted.json (3)", 0, 1)


def test_every_format_has_the_scores_and_keeps_names_as_text(scenes, prediction_files, tmp_path, run_command):
    def run_compare(*options):
        code, stdout, stderr = run_command(
            "compare", *prediction_files, "--references", scenes, "--split", "train", *options
        )
        return stdout if code == 0 else stderr

    mean = json.loads(run_compare("--json"))["systems"][1]["CIDEr"]
    last_row = list(csv.DictReader(run_compare("--format", "csv").splitlines()))[-1]
    assert (last_row["system"], float(last_row["mean"])) == (f"'{HOSTILE_NAME}", mean)
    for table_format, name in {
        "table": HOSTILE_NAME,
        "markdown": r"=a\|b\_\$x\$ \<i\>\&.json",
        "latex": r"=a\textbar{}b\_\$x\$ \textless{}i\textgreater{}\&.json",
    }.items():
        assert any(
            name in line and f"{mean:.1f}" in line for line in run_compare("--format", table_format).splitlines()
        )
    for name in ("plot.png", "plot.svg", "plot.pdf"):
        assert run_compare("--plot", name) == run_compare("--plot", name) == run_compare()
        (tmp_path / name).write_text("notes")
        assert "Refusing to overwrite" in run_compare("--plot", name)
    assert "--format must be" in run_compare("--format", "html") and "--resamples" in run_compare("--resamples", 1)


@pytest.mark.parametrize(
    ("grid", "seeds", "message"),
    [
        ({"seed": [1, 2]}, 1, "other than seed"),
        ({"epochs": [1, "01"]}, 1, "twice"),
        ({"epochs": [1, -1]}, 1, "epochs must be"),
        ({"epochs": range(1, 1000)}, 3, "1,000 runs"),
        ({}, 0, "1,000 runs"),
    ],
)
def test_invalid_grid_is_rejected_before_training(grid, seeds, message, tmp_path):
    with pytest.raises(UserError, match=message):
        caption_jax.sweep("sat_soft", "shapes", tmp_path, grid, seeds=seeds)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_interrupted_sweep_equals_separate_runs(scenes, trained, tmp_path, monkeypatch):
    def run_sweep():
        return caption_jax.sweep("sat_hard", scenes, tmp_path, {"patience": [8, 1]}, seeds=2, overrides=QUICK_RUN)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(loop.MetricsAccumulator, "write_means", lambda _: signal.raise_signal(signal.SIGTERM))
        run_sweep()
    result = run_sweep()
    # A patience of 1 cannot stop a run of two epochs, so the two settings must give equal runs, of which one resumed.
    assert [(system["name"], system["seeds"]) for system in result["systems"]] == [("patience=8", 2), ("patience=1", 2)]
    assert {(row["difference"], row["p_value"]) for row in result["comparisons"]} == {(0, 1)}
    runs = [trained[0], tmp_path / "patience=1/seed0", tmp_path / "patience=8/seed1"]
    first, second = caption_jax.compare(runs)["systems"]
    assert (first["runs"], second["runs"]) == ([str(runs[0]), str(runs[2])], [str(runs[1])])
    assert first["CIDEr"] == result["systems"][0]["CIDEr"]
    assert second["CIDEr"] == pytest.approx(caption_jax.evaluate(runs[1], meteor=False)["CIDEr"])
