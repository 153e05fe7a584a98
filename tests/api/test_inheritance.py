"""Tests of named pretrained models, and of the settings that `--init` inherits."""

import shutil

import pytest
from support import QUICK_RUN

import caption_jax
from caption_jax import UserError
from caption_jax.storage.model_directory import ModelDirectory


@pytest.mark.slow
def test_run_inherits_the_encoder_and_sizes_and_resumes_without_its_parent(trained, scenes, tmp_path):
    caption_jax.export(trained[0], tmp_path / "parent")
    settings = {key: value for key, value in QUICK_RUN.items() if key != "encoder" and not key.startswith("model.")}
    caption_jax.train(
        "sat_hard", scenes, tmp_path / "run", init=tmp_path / "parent", overrides=settings | {"epochs": 1}
    )
    config = ModelDirectory(tmp_path / "run").read_description().config
    assert (config.encoder, config.model.state_width) == ("pixels", 16)
    shutil.rmtree(tmp_path / "parent")
    assert caption_jax.train("sat_hard", scenes, tmp_path / "run", overrides=settings)["resumed_from_step"] == 5


def test_pretrained_model_gives_its_encoder_before_any_download(scenes, tmp_path, monkeypatch):
    def stop_with_encoder(config):
        raise UserError(f"encoder {config.encoder}")

    monkeypatch.setattr("caption_jax.api.train.create_feature_source", stop_with_encoder)
    for config, init, message in [
        ("aoanet", "pretrained:aoanet", "encoder siglip"),
        ("up_down", "pretrained:aoanet", "is a aoanet model"),
        ("aoanet", "pretrained:other", "Choose from pretrained:smolvlm"),
    ]:
        with pytest.raises(UserError, match=message):
            caption_jax.train(config, scenes, tmp_path / "run", init=init)
