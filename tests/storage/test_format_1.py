"""Runs, exports and feature stores of format version 1 open, resume and reproduce their recorded outputs."""

import json
import tarfile
from pathlib import Path

import pytest
from data_files import read_splits
from format_1 import cases, names
from support import assert_equal

import caption_jax
from caption_jax.encoders.architectures import ENCODERS
from caption_jax.storage.model_directory import ModelDirectory

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "format_1"
EXPECTED, CONFIG_KEYS, VARIABLE_PATHS = (
    json.loads((FIXTURE_DIRECTORY / f"{name}.json").read_text())
    for name in ("expected", "config_keys", "variable_paths")
)
# Rounding differs between CPUs and XLA versions, and float16 features and Adam amplify it.
TOLERANCE = {"rel": 5e-3, "abs": 1e-3}


def extract_archive(name, output_directory):
    with tarfile.open(FIXTURE_DIRECTORY / f"{name}.tar.xz") as archive:
        archive.extractall(output_directory, filter="data")
    return output_directory / name


def assert_entries_match(actual_entries, expected_entries, ignored_keys=()):
    """Compare two lists of dictionaries, ignoring the keys that a later version adds."""
    for actual, expected in zip(actual_entries, expected_entries, strict=True):
        for key, value in expected.items():
            if key not in ignored_keys:
                assert actual[key] == (pytest.approx(value, **TOLERANCE) if isinstance(value, float) else value), key


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """The stored PNG files: a run identifies its images by their bytes, which depend on the zlib version."""
    return extract_archive("scenes", tmp_path_factory.mktemp("format_1"))


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    return extract_archive("exports", tmp_path_factory.mktemp("format_1"))


@pytest.mark.slow
@pytest.mark.parametrize("case_name", cases.CASES)
def test_export_reproduces_outputs_and_run_resumes(case_name, scenes, exports, tmp_path, monkeypatch):
    monkeypatch.setitem(ENCODERS, cases.ENCODER_NAME, cases.ENCODER)
    run = extract_archive(case_name, tmp_path)
    export = exports / case_name
    expected = EXPECTED[case_name]
    assert_equal(ModelDirectory(run).load_best_variables(), ModelDirectory(export).load_best_variables())
    assert_entries_match(cases.compute_model_outputs(export, scenes), expected["outputs"])

    resumed = cases.resume_run(case_name, run, scenes)
    assert resumed["result"]["resumed_from_step"] == expected["result"]["resumed_from_step"] > 0
    # The encoder's gradient is discontinuous at ReLU and max-pooling ties, so rounding can change its norm by over 1%.
    ignored_keys = ("gradient_norm",) if case_name == "fine_tuned" else ()
    assert_entries_match(resumed["metrics"], expected["metrics"], ignored_keys)
    if case_name == "camera":
        # Two scores of one of the seven images are within 0.003, so rounding in training can change its rank.
        assert resumed["result"] == pytest.approx(expected["result"], abs=100 / 7 + 1e-6)
    else:
        assert_entries_match([resumed["result"]], [expected["result"]])


@pytest.mark.slow
def test_finished_run_opens_and_trains_more_epochs(scenes, tmp_path):
    run = extract_archive("finished_run", tmp_path)
    expected_scores = json.loads((run / "result.json").read_text())["scores"]
    assert caption_jax.evaluate(run, scenes, split="val", meteor=False) == pytest.approx(expected_scores)
    config = ModelDirectory(run).read_description().config
    assert caption_jax.train(config, scenes, run, overrides={"epochs": 3})["resumed_from_step"] == 10


@pytest.mark.slow
def test_feature_stores_are_read_without_extraction(scenes, exports, tmp_path, monkeypatch, capsys):
    extract_archive("feature_stores", tmp_path)
    monkeypatch.setenv("CAPTION_JAX_CACHE", str(tmp_path / "cache"))
    export = exports / "camera"
    assert_entries_match([caption_jax.evaluate(export, scenes, split="val")], [EXPECTED["feature_stores"]])
    assert_entries_match(cases.compute_model_outputs(export, scenes), EXPECTED["camera"]["outputs"])
    assert "Extracting" not in capsys.readouterr().err


@pytest.mark.parametrize("variant", names.CONFIG_VARIANTS)
def test_config_keys_and_variable_paths_are_stable(variant):
    # A new key is compatible, since a stored config that lacks it gets the default.
    assert set(names.list_config_keys(variant)) >= set(CONFIG_KEYS[variant])
    assert names.list_variable_paths(variant) == VARIABLE_PATHS[variant]


def test_feature_store_directory_names_are_stable():
    assert names.list_store_directories() == EXPECTED["store_directories"]


@pytest.mark.slow
def test_run_keeps_the_splits_and_captions_that_later_rules_change(tmp_path):
    directory = extract_archive("corrected_splits", tmp_path)
    run, data = directory / "run", directory / "data"
    recorded_splits = json.loads((directory / "splits.json").read_text())
    assert read_splits(data) != recorded_splits
    test_images = {name for name, split in recorded_splits.items() if split == "test"}

    def check_test_split(model, *data_argument):
        scores = caption_jax.evaluate(model, *data_argument, out=tmp_path / "predictions.json", meteor=False)
        scored_images = {entry["image_id"] for entry in json.loads((tmp_path / "predictions.json").read_text())}
        # One test image is a copy of a training image.
        assert scored_images < test_images and len(scored_images) + 1 == len(test_images)
        assert scores["excluded_images"] == 1

    check_test_split(run, data)
    skipped_images = (run / "skipped_images.json").read_text()
    config = ModelDirectory(run).read_description().config
    for epochs in (2, 3):
        assert caption_jax.train(config, data, run, overrides={"epochs": epochs})["resumed_from_step"] > 0
    assert (run / "skipped_images.json").read_text() == skipped_images != "{}\n"
    check_test_split(run)
