"""Complete runs through `train`, on four devices."""

import json
import shutil
import threading

import pytest
from filelock import FileLock
from PIL import Image
from support import QUICK_RUN, assert_equal, read_latest_arrays, read_log_entries

import caption_jax
from caption_jax import UserError
from caption_jax.storage.run_directory import RunDirectory
from caption_jax.training import loop, parallel_step
from caption_jax.training.captioning import CaptioningTask, StoredCaptioningTask

pytestmark = pytest.mark.slow


def train_run(data, out, init=None, **overrides):
    return caption_jax.train("sat_hard", data, out, init=init, overrides=QUICK_RUN | overrides)


def read_files(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture
def run_copy(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "copy")


def interrupt_at_step(monkeypatch, interrupt_step):
    """Raise `KeyboardInterrupt` just before the metrics of `interrupt_step` are recorded."""
    add_step = loop.MetricsAccumulator.add_step

    def add_or_interrupt(self, step, metrics):
        if step == interrupt_step:
            raise KeyboardInterrupt
        add_step(self, step, metrics)

    monkeypatch.setattr(loop.MetricsAccumulator, "add_step", add_or_interrupt)


def test_run_writes_logs_and_returns_best_scores(trained):
    run, result = trained
    assert [entry["step"] for entry in read_log_entries(run, "train")] == list(range(1, 11))
    assert read_log_entries(run, "train")[-1]["loss"] < read_log_entries(run, "train")[0]["loss"] - 0.3
    assert result["CIDEr"] == max(entry["CIDEr"] for entry in read_log_entries(run, "val"))
    assert (result["images"], result["resumed_from_step"]) == (7, 0)
    assert b"val/CIDEr" in b"".join(path.read_bytes() for path in (run / "tensorboard").iterdir())


@pytest.mark.parametrize(("minutes", "resumed_from"), [(10, 5), (0, 7)], ids=["epoch boundary", "mid-epoch"])
def test_resumed_run_equals_uninterrupted_run(scenes, trained, tmp_path, monkeypatch, minutes, resumed_from):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at_step(patch, 8)
        train_run(scenes, tmp_path, checkpoint_minutes=minutes)
    assert train_run(scenes, tmp_path) == trained[1] | {"resumed_from_step": resumed_from}
    assert_equal(read_latest_arrays(tmp_path), read_latest_arrays(trained[0]))
    assert all(read_log_entries(tmp_path, split) == read_log_entries(trained[0], split) for split in ("train", "val"))


def test_finished_run_continues_only_with_more_epochs(scenes, trained, run_copy, capsys):
    assert train_run(scenes, run_copy) == trained[1] | {"resumed_from_step": 10}
    assert "is finished" in capsys.readouterr().err
    assert train_run(scenes, run_copy, epochs=3)["resumed_from_step"] == 10
    assert [entry["epoch"] for entry in read_log_entries(run_copy, "val")] == [1, 2, 3]


def test_warm_epochs_sample_no_location_and_are_not_validated(scenes, tmp_path):
    train_run(scenes, tmp_path, warm_epochs=5)
    sampled = [entry["sampled_loss"] > 0 for entry in read_log_entries(tmp_path, "train")]
    assert not any(sampled[:5]) and any(sampled[5:])
    assert [entry["epoch"] for entry in read_log_entries(tmp_path, "val")] == [2]


def test_early_stopping_keeps_best_checkpoint_and_compiles_once(scenes, tmp_path, monkeypatch):
    scores, traces, train_step = iter([10.0, 30.0, 20.0, 25.0, 40.0, 1.0, 1.0]), [], parallel_step.train_step
    monkeypatch.setattr(StoredCaptioningTask, "validate_model", lambda *_: lambda: {"scores": {"CIDEr": next(scores)}})
    monkeypatch.setattr(parallel_step, "train_step", lambda *arguments: traces.append(1) or train_step(*arguments))
    settings = {"epochs": 9, "patience": 2, "optimizer.plateau_patience": 1}
    assert train_run(scenes, tmp_path, **settings) == {"CIDEr": 30, "resumed_from_step": 0}
    assert len(traces) == 1 and read_latest_arrays(tmp_path)["rate_scale"] == 0.25
    assert train_run(scenes, tmp_path, **settings) == {"CIDEr": 30, "resumed_from_step": 20}
    assert train_run(scenes, tmp_path, **settings | {"epochs": 10}) == {"CIDEr": 40, "resumed_from_step": 20}


def test_resume_rejects_changed_settings_changed_data_and_locked_run(scenes, run_copy, tmp_path):
    before, changed = read_files(run_copy), shutil.copytree(scenes, tmp_path / "changed")
    Image.new("RGB", (8, 8)).save(changed / "images/00003.png")
    with pytest.raises(UserError, match=r"model\.state_width was 16"):
        train_run(scenes, run_copy, **{"model.state_width": 8})
    with pytest.raises(UserError, match="other settings"):
        caption_jax.train("aoanet", scenes, run_copy)
    with pytest.raises(UserError, match="other captions, images"):
        train_run(changed, run_copy)
    with FileLock(run_copy / ".lock"), pytest.raises(UserError, match="Another training"):
        train_run(scenes, run_copy)
    with pytest.raises(UserError, match="is not a run"):
        train_run(scenes, changed)
    assert read_files(run_copy) == before


def test_divergence_reports_step_and_preserves_best_checkpoint(scenes, trained, tmp_path):
    with pytest.raises(UserError, match="diverged at step 2"):
        train_run(scenes, tmp_path, init=trained[0], **{"optimizer.learning_rate": 1e6})
    assert_equal(RunDirectory(tmp_path).load_best_variables(), RunDirectory(trained[0]).load_best_variables())


def test_corrupt_images_are_skipped_up_to_limit(scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    (data / "images/00001.png").write_bytes(b"")
    (data / "images/00002.png").unlink()
    train_run(data, tmp_path / "few")
    assert list(json.loads((tmp_path / "few/skipped_images.json").read_text())) == ["00001.png", "00002.png"]
    with pytest.raises(UserError, match="2 of 40 images"):
        caption_jax.evaluate(tmp_path / "few", split="train")
    for index in range(3, 9):
        (data / f"images/0000{index}.png").unlink()
    with pytest.raises(UserError, match="8 of 47 images"):
        train_run(data, tmp_path / "many")


def test_init_extends_vocabulary_with_training_words_only(scenes, trained, tmp_path):
    document = json.loads((scenes / "dataset_shapes.json").read_text())
    for image in document["images"]:
        image["sentences"][0]["raw"] += f" seen in {image['split']}"
    (tmp_path / "new.json").write_text(json.dumps(document))
    overrides = QUICK_RUN | {"epochs": 1, "frozen": "decoder"}
    caption_jax.train(
        "sat_hard", tmp_path / "new.json", tmp_path / "run", images=scenes, init=trained[0], overrides=overrides
    )
    old_words, new_words = (
        RunDirectory(run).read_description().vocabulary.words for run in (trained[0], tmp_path / "run")
    )
    assert new_words == [*old_words, "in", "seen", "train"]
    old, new = RunDirectory(trained[0]).load_best_variables()["params"], read_latest_arrays(tmp_path / "run")
    assert (new["frozen/params/decoder/logits/kernel"][:, :-3] == old["decoder"]["logits"]["kernel"]).all()
    assert (new["params/params/query/kernel"] != old["query"]["kernel"]).any()


def test_incompatible_init_is_rejected(scenes, trained, tmp_path):
    for overrides, message in [({"model.state_width": 8}, "do not fit"), ({"image_size": 16}, "--set image_size=0")]:
        with pytest.raises(UserError, match=message):
            train_run(scenes, tmp_path, init=trained[0], **overrides)
    with pytest.raises(UserError, match="Add --init"):
        train_run(scenes, tmp_path, stage="scst")


def test_scst_keeps_initial_weights_if_score_decreases(scenes, trained, tmp_path, monkeypatch):
    score_captions, penalties = CaptioningTask.score_captions, iter([0, 1000])
    monkeypatch.setattr(
        CaptioningTask,
        "score_captions",
        lambda *arguments, meteor: {"CIDEr": score_captions(*arguments, meteor)["CIDEr"] - next(penalties)},
    )
    assert train_run(scenes, tmp_path, init=trained[0], stage="scst", epochs=1)["CIDEr"] == trained[1]["CIDEr"]
    assert all(entry["reward"] > 0 for entry in read_log_entries(tmp_path, "train"))
    assert_equal(RunDirectory(tmp_path).load_best_variables(), RunDirectory(trained[0]).load_best_variables())


def test_background_validation_overlaps_next_epoch_and_gives_same_run(scenes, trained, tmp_path, monkeypatch):
    score_captions, add_step = CaptioningTask.score_captions, loop.MetricsAccumulator.add_step
    second_epoch_ended = threading.Event()

    def score_after_second_epoch(task, captions, meteor):
        assert second_epoch_ended.wait(timeout=300)
        return score_captions(task, captions, meteor)

    def add_and_notify(accumulator, step, metrics):
        add_step(accumulator, step, metrics)
        if step == 10:
            second_epoch_ended.set()

    monkeypatch.setattr(loop, "is_cpu_backend", lambda: False)
    monkeypatch.setattr(CaptioningTask, "score_captions", score_after_second_epoch)
    monkeypatch.setattr(loop.MetricsAccumulator, "add_step", add_and_notify)
    assert train_run(scenes, tmp_path) == trained[1]
    assert_equal(read_latest_arrays(tmp_path), read_latest_arrays(trained[0]))
    assert all(read_log_entries(tmp_path, split) == read_log_entries(trained[0], split) for split in ("train", "val"))

    shutil.rmtree(tmp_path / "checkpoints/latest/10")
    assert train_run(scenes, tmp_path) == trained[1] | {"resumed_from_step": 5}
    assert_equal(read_latest_arrays(tmp_path), read_latest_arrays(trained[0]))
