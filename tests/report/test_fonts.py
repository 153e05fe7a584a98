"""Tests of font fallback in figures."""

import copy
import io
import warnings

from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

import caption_jax
from caption_jax.report import fonts

# No real font has these private-use characters, so they stand for a script that the default font lacks.
INSTALLED_CHARACTER, MISSING_CHARACTER = "\U0010ff00", "\U0010ff01"


def write_font(path):
    builder = FontBuilder(1000)
    builder.setupGlyphOrder([".notdef", "mark"])
    builder.setupCharacterMap({ord(INSTALLED_CHARACTER): "mark"})
    builder.setupGlyf({name: TTGlyphPen(None).glyph() for name in (".notdef", "mark")})
    builder.setupHorizontalMetrics({".notdef": (500, 0), "mark": (500, 0)})
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Test Script", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)


def test_figure_uses_an_installed_font_or_names_the_missing_one(tmp_path, monkeypatch, capsys):
    write_font(tmp_path / "font.ttf")
    monkeypatch.setattr(font_manager.fontManager, "ttflist", copy.copy(font_manager.fontManager.ttflist))
    font_manager.fontManager.addfont(tmp_path / "font.ttf")
    fonts._warn_about_missing_font.cache_clear()
    with warnings.catch_warnings(action="error", category=UserWarning):
        figure = caption_jax.plot_metrics({f"a {INSTALLED_CHARACTER}": [{"step": 1, "loss": 2}]}, ["loss"])
        figure.savefig(io.BytesIO())
    assert capsys.readouterr().err == ""
    caption_jax.plot_metrics({}, [MISSING_CHARACTER])
    assert "Noto Sans CJK" in capsys.readouterr().err
