"""The `demo` command, end to end."""

import json

import pytest
from support import run_optimized_python


@pytest.mark.slow
def test_demo_learns_captions_and_localized_attention(tmp_path):
    scores = json.loads(run_optimized_python("-m", "caption_jax", "demo", "--out", tmp_path / "demo", "--json"))
    assert scores["BLEU-4"] >= 60
    assert scores["attention_on_object"] > 5 * scores["attention_by_chance"] > 0
    assert (tmp_path / "demo/report.html").read_text().count("<section") == 12
