"""Training, evaluation and captioning on shards."""

import json
import shutil

import pytest
from shard_files import read_samples, write_tar, write_webdataset
from support import QUICK_MATCHING, QUICK_RUN, assert_close, assert_equal, read_latest_arrays

import caption_jax
from caption_jax import UserError
from caption_jax.common.files import get_cache_directory

pytestmark = pytest.mark.slow

STREAMED_RUN = QUICK_RUN | {"stream.workers": 1, "stream.shuffle_buffer": 16, "length_buckets": 2}


@pytest.fixture(scope="module")
def shards(scenes, tmp_path_factory):
    samples = read_samples(scenes)
    for split in ("train", "val"):
        samples[split].append(("bad.jpg", f"not a {split} image".encode(), samples["train"][0][2][:1]))
    return write_webdataset(tmp_path_factory.mktemp("shards"), samples, (23, 6))


@pytest.fixture(scope="module")
def streamed_run(shards, tmp_path_factory):
    directory = tmp_path_factory.mktemp("streamed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAPTION_JAX_CACHE", str(directory / "cache"))
        result = caption_jax.train("sat_soft", shards, directory / "run", overrides=STREAMED_RUN)
        assert not list(get_cache_directory().glob("features/*"))
    return directory / "run", result


def test_streamed_run_counts_samples_and_resumes_exactly(shards, streamed_run, tmp_path):
    run, result = streamed_run
    assert (result["images"], result["samples"], result["skipped_samples"]) == (7, 82, 2)
    assert caption_jax.train("sat_soft", shards, run, overrides=STREAMED_RUN) == result | {"resumed_from_step": 12}
    # Without its last checkpoint, a copy of the run repeats the second epoch.
    shutil.copytree(run, tmp_path / "run")
    shutil.rmtree(tmp_path / "run/checkpoints/latest/12")
    overrides = STREAMED_RUN | {"stream.workers": 2}
    assert caption_jax.train("sat_soft", shards, tmp_path / "run", overrides=overrides)["resumed_from_step"] == 6
    assert_equal(read_latest_arrays(tmp_path / "run"), read_latest_arrays(run))
    with pytest.raises(UserError, match="other captions"):
        caption_jax.train("sat_soft", shards / "{train,val}/00000.tar", run, overrides=STREAMED_RUN)


def test_streamed_step_equals_stored_step(scenes, streamed_run, tmp_path):
    """With all images in one batch and no dropout, the order of the samples does not matter."""
    overrides = dict.fromkeys(("model.dropout", "model.output_dropout", "model.channel_dropout"), 0)
    overrides |= STREAMED_RUN | {"loss.word_dropout": 0, "batch_size": 40, "optimizer.name": "rmsprop", "epochs": 1}
    data = write_webdataset(tmp_path / "shards", read_samples(scenes))
    for name, source in (("streamed", data), ("stored", scenes)):
        caption_jax.train("sat_soft", source, tmp_path / name, init=streamed_run[0], overrides=overrides)
    assert_close(read_latest_arrays(tmp_path / "streamed"), read_latest_arrays(tmp_path / "stored"), 1e-3)


def test_shards_are_evaluated_scored_and_captioned_like_the_directory(scenes, shards, streamed_run, tmp_path):
    run = streamed_run[0]
    scores = caption_jax.evaluate(run, meteor=False, out=tmp_path / "predictions.json")
    assert scores == pytest.approx(caption_jax.evaluate(run, scenes, meteor=False))
    assert caption_jax.score(tmp_path / "predictions.json", shards, "test", meteor=False) == scores
    assert "data:image" in caption_jax.summarize(run, tmp_path / "summary.html").read_text()

    pipeline, samples = caption_jax.load(run), read_samples(scenes)["test"]
    expected = pipeline.caption([scenes / "images" / name for name, *_ in samples])
    for index, group in enumerate((samples[:3], samples[3:])):
        write_tar(tmp_path / f"images/{index}.tar", [sample[:2] for sample in group])
    assert pipeline.caption(tmp_path / "images") == expected
    out = tmp_path / "captions.jsonl"
    assert pipeline.write_captions(tmp_path / "images", out) == 7
    lines = out.read_text().splitlines(keepends=True)
    assert [json.loads(line)["caption"] for line in lines] == expected
    assert caption_jax.score(out, shards, "test", meteor=False) == pytest.approx(scores)
    out.write_text("".join(lines[:4]))
    assert pipeline.write_captions(tmp_path / "images", out) == 3 and out.read_text() == "".join(lines)


def test_self_critical_stage_streams(shards, streamed_run, tmp_path):
    overrides = STREAMED_RUN | {"stage": "scst", "train_steps": 2, "scst.max_words": 6, "stream.sample_images": 10}
    caption_jax.train("sat_soft", shards, tmp_path, init=streamed_run[0], overrides=overrides)
    entries = [entry for entry in caption_jax.metrics(tmp_path) if entry["split"] == "train"]
    assert len(entries) == 2 and all(entry["reward"] > 0 for entry in entries)


def test_matching_model_extracts_the_features_of_shards(scenes, tmp_path):
    data, overrides = write_webdataset(tmp_path / "shards", read_samples(scenes)), QUICK_MATCHING | {"epochs": 1}
    results = [
        caption_jax.train("camera", source, tmp_path / name, overrides=overrides)
        for name, source in (("a", data), ("b", scenes))
    ]
    assert results[0] == results[1]
