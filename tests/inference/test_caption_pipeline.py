"""Tests a trained captioner through `load`, `evaluate`, the report and the command line."""

import base64
import html.parser
import io
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image
from support import QUICK_RUN, start_command

import caption_jax
from caption_jax import UserError
from caption_jax.inference.results import CaptionResult


@pytest.fixture(scope="module")
def model(trained):
    return caption_jax.load(trained[0])


@pytest.mark.slow
def test_evaluate_matches_validation_score_and_caption(scenes, trained, tmp_path, run_command):
    run, result = trained
    options = ("--split", "val", "--no-meteor", "--json")
    code, evaluated, _ = run_command("evaluate", run, "--out", tmp_path / "predictions.json", *options)
    assert code == 0 and json.loads(evaluated) | {"resumed_from_step": 0} == result
    assert run_command("score", tmp_path / "predictions.json", "--references", scenes, *options)[1] == evaluated
    assert run_command("evaluate", run, run, *options)[1] == evaluated
    predictions = json.loads((tmp_path / "predictions.json").read_text())
    image_paths = [scenes / "images" / entry["image_id"] for entry in predictions]
    assert caption_jax.load(run).caption(image_paths) == [entry["caption"] for entry in predictions]


@pytest.mark.slow
def test_describe_gives_equal_results_for_all_input_types(scenes, model, tmp_path):
    path, exif = scenes / "images/00050.png", Image.Exif()
    image = Image.open(path).convert("RGB")
    exif[ExifTags.Base.Orientation] = 6
    image.rotate(90).save(tmp_path / "exif.png", exif=exif)
    inputs = [path, str(path), image, np.asarray(image), np.asarray(image) / 255, tmp_path / "exif.png"]
    *equivalent, rotated = model.describe([*inputs, image.rotate(90)])
    assert all(result.n_best == equivalent[0].n_best for result in equivalent)
    assert rotated.n_best != equivalent[0].n_best
    assert equivalent[0].attention.shape == (len(equivalent[0].words), 16)
    assert model.caption(np.asarray(image)) == equivalent[0].caption
    with pytest.raises(UserError, match="floats from 0 to 1"):
        model.caption(np.asarray(image).astype(float))


@pytest.mark.slow
def test_describe_applies_decoding_options(scenes, model):
    def describe_image(**options):
        return next(model.describe(scenes / "images/00050.png", **options))

    texts, scores = zip(*describe_image(n_best=3).n_best, strict=True)
    assert len(set(texts)) == 3 and list(scores) == sorted(scores, reverse=True)
    assert describe_image(method="sample", top_k=1).caption == describe_image(beam=1).caption
    assert set(np.unique(describe_image(attention="argmax").attention)) == {0, 1}


@pytest.mark.slow
def test_moved_run_captions_without_training_data(scenes, tmp_path, monkeypatch):
    data = shutil.copytree(scenes, tmp_path / "data")
    caption_jax.train("sat_hard", data, tmp_path / "run", overrides=QUICK_RUN)
    expected = caption_jax.load(tmp_path / "run").caption(scenes / "images/00050.png")
    shutil.rmtree(data)
    monkeypatch.setenv("CAPTION_JAX_CACHE", str(tmp_path / "empty cache"))
    moved_run = (tmp_path / "run").rename(tmp_path / "some where")
    assert caption_jax.load(moved_run).caption(scenes / "images/00050.png") == expected


@pytest.mark.slow
def test_caption_command_reports_unreadable_images_and_continues(scenes, trained, tmp_path, run_command):
    shutil.copy(scenes / "images/00050.png", tmp_path / "good.png")
    (tmp_path / "empty.jpg").touch()
    (tmp_path / ".hidden.jpg").touch()
    code, output, errors = run_command(
        "caption", tmp_path, "gone\x1b[2J.png", "--model", trained[0], "--json", "--report", tmp_path / "r.html"
    )
    assert (
        code == 1
        and list(json.loads(output)) == ["image", "caption"]
        and json.loads(output)["image"].endswith("good.png")
    )
    assert "empty.jpg" in errors and "gone\\x1b[2J.png: the file is missing" in errors and "hidden" not in errors
    assert (tmp_path / "r.html").read_text().count("<figcaption>") == len(json.loads(output)["caption"].split())


@pytest.mark.slow
def test_model_trained_on_precomputed_features_rejects_images(scenes, trained, tmp_path):
    (tmp_path / "my_att").mkdir()
    for index in range(54):
        np.savez(tmp_path / f"my_att/{index}.npz", feat=np.random.default_rng(index).random((3 + index % 5, 8)))
    overrides = {
        "model.width": 8,
        "model.heads": 2,
        "epochs": 1,
        "meteor": False,
        "encoder": "bottom_up",
        "decode.max_length": 5,
    }
    result = caption_jax.train("aoanet", scenes, tmp_path / "run", images=tmp_path / "my_att", overrides=overrides)
    assert caption_jax.evaluate(tmp_path / "run", split="val", meteor=False) | {"resumed_from_step": 0} == result
    with pytest.raises(UserError, match=r"bottom-up features.*cannot read images"):
        caption_jax.load(tmp_path / "run").caption(scenes / "images/00050.png")


def test_inspect_prints_records_and_counts(scenes, run_command):
    records = [json.loads(line) for line in run_command("inspect", scenes, "--records")[1].splitlines()]
    assert len(records) == 54 and list(records[0]) == ["image", "split", "captions"]
    summary = json.loads(run_command("inspect", scenes, "--json")[1])
    assert (summary["format"], summary["splits"]["test"]["captions"], summary["problems"]) == ("karpathy", 21, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "nowhere"], "The data source nowhere does not exist"),
        (["evaluate", "nowhere"], "is not a model"),
        (["evaluate", "RUN", "--split", "dev2"], "no dev2 split. It has: train, val, test"),
        (["evaluate", "RUN", "--set", "epochs=1"], "cannot change epochs"),
        (["evaluate", "RUN", "--beam", "0"], "decode.beam must be"),
        (
            ["train", "sat_soft", "--data", "shapes", "--out", "RUN", "--set", "seed=1", "epochs"],
            "epochs is not a setting",
        ),
        (["caption", "a.jpg", "--model", "RUN", "--report", "b.jpg"], "an .html file"),
        (["bench", "--task", "fly"], "Choose from train"),
    ],
)
@pytest.mark.slow
def test_invalid_command_prints_one_error_line(trained, run_command, arguments, message):
    code, output, errors = run_command(*(trained[0] if argument == "RUN" else argument for argument in arguments))
    assert (code, output) == (1, "") and message in errors and len(errors.splitlines()) == 1


@pytest.mark.slow
def test_cli_and_score_do_not_import_jax():
    program = "import sys, caption_jax.cli; caption_jax.score; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_report_renders_attention_boxes_and_channels_and_escapes_html(tmp_path):
    text, image = "<script>$x^[red]", Image.new("RGB", (30, 20))
    weights = np.array([[0.1, 0.7, 0.1, 0.1]])
    boxes = np.array([[0, 0, 1, 1], [0.25, 0.5, 0.75, 0.6], [0, 0, 1, 1], [0, 0, 1, 1]])
    grid_result = CaptionResult(image, text, [text], attention=weights, channel_attention=weights[:, ::-1])
    caption_jax.write_report(
        [grid_result, CaptionResult(image, "a", ["a"], attention=weights, boxes=boxes)], tmp_path / "r.html"
    )
    page = (tmp_path / "r.html").read_text()
    parser, tags, texts = html.parser.HTMLParser(), [], []
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.handle_data = texts.append
    parser.feed(page)
    assert "script" not in tags and texts.count(text) == 2 and "#2 ×2.80" in texts
    assert "left:25.0%;top:50.0%;width:50.0%;height:10.0%;opacity:1.00" in page
    overlay = np.asarray(Image.open(io.BytesIO(base64.b64decode(re.search(r'png;base64,([^"]+)', page)[1]))))[..., 1]
    assert (overlay == 0).tolist() == [[False, True], [False, False]]


@pytest.mark.slow
def test_report_applies_exif_orientation(model, tmp_path):
    exif, rotated = Image.Exif(), Image.new("RGB", (40, 20))
    exif[ExifTags.Base.Orientation] = 6
    rotated.paste("white", (0, 0, 20, 20))
    rotated.save(tmp_path / "exif.jpg", exif=exif)
    caption_jax.write_report(model.describe(tmp_path / "exif.jpg"), tmp_path / "page.html")
    content = re.search(r"data:image/jpeg;base64,([^)]*)", (tmp_path / "page.html").read_text())[1]
    rendered = Image.open(io.BytesIO(base64.b64decode(content))).convert("L")
    assert rendered.size == (20, 40) and rendered.getpixel((10, 5)) > 200 > 50 > rendered.getpixel((10, 35))


@pytest.mark.slow
def test_second_caption_process_reuses_compilation_cache(scenes, trained, tmp_path):
    def run_caption_and_list_cache():
        arguments = "caption", scenes / "images/00000.png", "--model", trained[0]
        process = start_command(*arguments, JAX_COMPILATION_CACHE_DIR=tmp_path)
        assert process.communicate()[0]
        return {path.name: path.stat().st_mtime_ns for path in tmp_path.glob("*-cache")}

    assert {} != run_caption_and_list_cache() == run_caption_and_list_cache()


@pytest.mark.slow
def test_tab_or_line_break_in_a_file_name_stays_in_its_field(trained, tmp_path, run_command):
    Image.new("RGB", (8, 8)).save(tmp_path / "a\tb\nc.png")
    [line] = run_command("caption", tmp_path, "--model", trained[0])[1].splitlines()
    name, _ = line.split("\t")
    assert name.endswith(r"a\tb\nc.png")


@pytest.mark.slow
def test_text_options_constrain_the_captions(trained, scenes, run_command):
    settings = ("prefix=A green", "banned_words=red,blue,zebra", "required_words=yellow circle,cross", "min_length=9")
    flags = [word for setting in settings for word in ("--set", f"decode.{setting}")]
    output = run_command("caption", scenes / "images", "--model", trained[0], "--json", *flags)[1]
    captions = [json.loads(line)["caption"] for line in output.splitlines()]
    assert len(captions) == 54
    for caption in captions:
        assert caption.startswith("a green ") and "yellow circle" in caption and "cross" in caption
        assert len(caption.split()) >= 9 and {"red", "blue"}.isdisjoint(caption.split())
