"""Tests CAMERA end to end, from dataset files to recall metrics and search."""

import json
import os
import shutil

import numpy as np
import pytest
from support import assert_close
from typer.testing import CliRunner

import caption_jax
from caption_jax import UserError
from caption_jax.cli.commands import app
from caption_jax.data.reading import read_dataset
from caption_jax.features import region_files
from caption_jax.features.extraction import ImageFeatureSource, extract_features
from caption_jax.features.inputs import identify_inputs
from caption_jax.text.ptb import tokenize_caption

SMALL_OVERRIDES = {
    "encoder": "pixels",
    "text_encoder": "words",
    "precision": "float32",
    "epochs": 2,
    "batch_size": 8,
    "model.width": 12,
    "model.heads": 2,
    "model.summary_width": 2,
}


@pytest.fixture(scope="module")
def trained_camera(scenes, tmp_path_factory):
    run = tmp_path_factory.mktemp("matching") / "run"
    return run, caption_jax.train("camera", scenes, run, overrides=SMALL_OVERRIDES)


@pytest.mark.slow
def test_evaluate_matches_validation_for_model_and_duplicate_ensemble(trained_camera):
    run, result = trained_camera
    scores = caption_jax.evaluate(run, split="val")
    assert scores | {"resumed_from_step": 0} == result
    assert caption_jax.evaluate([run, run], split="val") == scores
    assert (scores["images"], scores["captions"]) == (7, 21)


@pytest.mark.slow
def test_search_and_rank_scores_match_evaluate(trained_camera, scenes):
    model = caption_jax.load(trained_camera[0])
    records = read_dataset(scenes).select_split("val")
    paths = [scenes / "images" / record.image for record in records]
    texts = [text for record in records for text in record.captions]
    results = [model.search(text, paths, top=7) for text in texts]
    is_top_hit_correct = [hits[0].image == paths[index // 3] for index, hits in enumerate(results)]
    assert 100 * np.mean(is_top_hit_correct) == pytest.approx(trained_camera[1]["t2i_R@1"])
    ranked = model.rank(paths[0], texts)
    assert [score for _, score in ranked] == sorted((score for _, score in ranked), reverse=True)
    expected = {
        text: next(hit.score for hit in hits if hit.image == paths[0])
        for text, hits in zip(texts, results, strict=True)
    }
    assert_close(dict(ranked), expected, 1e-3)
    assert_close(results[0][0].attention.sum(), 1, 1e-2)


@pytest.mark.slow
def test_index_tracks_added_changed_and_removed_images(trained_camera, scenes, tmp_path, monkeypatch, capsys):
    encoded_paths, compute_features = [], ImageFeatureSource.compute_features
    monkeypatch.setattr(
        ImageFeatureSource,
        "compute_features",
        lambda self, paths: encoded_paths.extend(paths) or compute_features(self, paths),
    )
    originals = sorted((scenes / "images").iterdir())

    def copy_image(name, index):
        # The appended name changes the digest, so that no feature store contains the file.
        (tmp_path / name).write_bytes(originals[index].read_bytes() + name.encode())

    def search_directory():
        encoded_paths.clear()
        hits = caption_jax.load(trained_camera[0]).search("a red circle", tmp_path)
        return {hit.image.name: hit.score for hit in hits}, sorted(path.name for path in encoded_paths)

    for index, name in enumerate(["a.png", "b.png", "c.png"]):
        copy_image(name, index)
    initial_scores, names = search_directory()
    assert names == ["a.png", "b.png", "c.png"] and search_directory() == (initial_scores, [])

    file_status = (tmp_path / "a.png").stat()
    copy_image("a.png", 1)
    os.utime(tmp_path / "a.png", ns=(file_status.st_atime_ns, file_status.st_mtime_ns))
    (tmp_path / "b.png").unlink()
    (tmp_path / "c.png").rename(tmp_path / "moved.png")
    copy_image("d.png", 0)
    (tmp_path / "broken.jpg").touch()
    scores, names = search_directory()
    assert names == ["a.png", "broken.jpg", "d.png"] and "broken.jpg" in capsys.readouterr().err
    assert_close(
        scores,
        {"a.png": initial_scores["b.png"], "moved.png": initial_scores["c.png"], "d.png": initial_scores["a.png"]},
        1e-3,
    )


@pytest.mark.slow
def test_search_command_prints_hits_and_writes_escaped_gallery(trained_camera, scenes, tmp_path):
    page, text = tmp_path / "hits.html", "<script>a red circle"
    arguments = [
        "search",
        text,
        "--model",
        trained_camera[0],
        "--images",
        scenes,
        "--top",
        3,
        "--json",
        "--report",
        page,
    ]
    lines = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout.splitlines()
    assert [set(json.loads(line)) for line in lines] == [{"image", "score"}] * 3
    assert "<script>" not in page.read_text() and page.read_text().count("<figure") == 3


@pytest.mark.slow
def test_invalid_calls_raise_user_errors(trained_camera, trained, scenes, tmp_path):
    model = caption_jax.load(trained_camera[0])
    invalid_calls = {
        "from 1 to": lambda: model.search(" ", scenes),
        "do not exist": lambda: model.search("a dog", tmp_path / "absent"),
        "contains no images": lambda: model.search("a dog", tmp_path),
        "does not generate captions": lambda: model.caption(scenes),
        "is a captioner": lambda: caption_jax.load(trained[0]).search("a dog", scenes),
        "cannot mix": lambda: caption_jax.load([trained_camera[0], trained[0]]),
        "needs negatives": lambda: caption_jax.train(
            "camera", scenes, tmp_path / "run", overrides=SMALL_OVERRIDES | {"batch_size": 1}
        ),
    }
    for message, invalid_call in invalid_calls.items():
        with pytest.raises(UserError, match=message):
            invalid_call()


@pytest.mark.slow
def test_query_longer_than_text_length_is_rejected(trained_camera, scenes, run_command):
    model, image = caption_jax.load(trained_camera[0]), scenes / "images/00000.png"
    longest_query = "red " * 63  # The end token is the 64th.
    overlong_query = longest_query + "circle"
    assert len(model.search(longest_query, [image])) == len(model.rank(image, [longest_query])) == 1
    with pytest.raises(UserError, match=r"has 65 tokens.*text_length=64"):
        model.rank(image, ["a red circle", overlong_query])
    code, output, errors = run_command("search", overlong_query, "--model", trained_camera[0], "--images", scenes)
    assert code != 0 and not output and "has 65 tokens" in errors


@pytest.mark.slow
def test_training_and_evaluation_report_the_count_of_truncated_captions(trained_camera, scenes, tmp_path, capsys):
    def format_warning(split):
        captions = [caption for record in read_dataset(scenes).select_split(split) for caption in record.captions]
        truncated_count = sum(len(tokenize_caption(caption)) + 1 > 8 for caption in captions)
        assert 0 < truncated_count < len(captions)
        return f"{truncated_count} of {len(captions)} captions exceed the text encoder's limit of 8 tokens"

    caption_jax.train("camera", scenes, tmp_path / "run", overrides=SMALL_OVERRIDES | {"text_length": 8, "epochs": 1})
    errors = capsys.readouterr().err
    assert format_warning("train") in errors and format_warning("val") in errors
    # The states of these captions are already in the feature store.
    caption_jax.evaluate(tmp_path / "run", split="val")
    assert format_warning("val") in capsys.readouterr().err
    caption_jax.evaluate(trained_camera[0], split="val")
    assert "truncated" not in capsys.readouterr().err


def write_scan_directory(directory, rows_per_image, line_end="\n"):
    directory.mkdir()
    generator = np.random.default_rng(0)
    for split, count in {"train": 6, "dev": 3, "test": 1, "testall": 2}.items():
        lines = [
            f"{split} image {image} \u2028caption {index}{line_end}" for image in range(count) for index in range(5)
        ]
        (directory / f"{split}_caps.txt").write_bytes("".join(lines).encode())
        (directory / f"{split}_ids.txt").write_text(
            "".join(f"{image + 7}\n" * rows_per_image for image in range(count))
        )
        arrays = {
            "ims": generator.random((count, 3, 8), np.float32),
            "boxes": np.tile([10.0, 10, 100, 25], (count, 3, 1)),
            "img_sizes": np.tile([200, 100], (count, 1)),
        }
        for name, array in arrays.items():
            np.save(directory / f"{split}_{name}.npy", array.repeat(rows_per_image, axis=0))
    return directory


def test_scan_arrays_per_image_and_per_caption_give_equal_features(tmp_path):
    by_image = read_dataset(write_scan_directory(tmp_path / "a", 1))
    by_caption = read_dataset(write_scan_directory(tmp_path / "b", 5, "\r\n\r\n"))
    assert by_image.records == by_caption.records
    assert [(record.id, record.captions[4]) for record in by_image.select_split("test")] == [
        (7 + index, f"testall image {index} caption 4") for index in (0, 1)
    ]
    source = region_files.RegionFiles()
    first, second = (
        extract_features(
            source, identify_inputs(source, data.select_split("train"), data.root), ["regions", "boxes", "aspect"]
        ).features
        for data in (by_image, by_caption)
    )
    assert first.keys == second.keys
    batch = first.read_batch(range(6))
    assert_close(batch["regions"], np.load(tmp_path / "a" / "train_ims.npy"), 1e-3)
    assert_close((batch["boxes"][0, 0], batch["aspect"][0]), (np.array([0.05, 0.1, 0.5, 0.25]), 2), 1e-3)


@pytest.mark.slow
def test_paper_config_trains_on_scan_directory_and_reports_missing_data(tmp_path):
    directory = write_scan_directory(tmp_path / "f30k_precomp", 1)
    overrides = SMALL_OVERRIDES | {"encoder": "bottom_up", "epochs": 1}
    assert caption_jax.train("camera:paper", directory, tmp_path / "run", overrides=overrides)["captions"] == 15
    shutil.copy(directory / "test_ims.npy", directory / "dev_ims.npy")
    with pytest.raises(UserError, match="15 captions for the 1 rows"):
        read_dataset(directory)

    directory = write_scan_directory(tmp_path / "no_boxes", 1)
    (directory / "train_boxes.npy").unlink()
    with pytest.raises(UserError, match="have no boxes"):
        caption_jax.train("camera:paper", directory, tmp_path / "other", overrides=overrides)
    with pytest.raises(UserError, match="encoder=bottom_up"):
        caption_jax.train("camera", directory, tmp_path / "other", overrides=SMALL_OVERRIDES)
