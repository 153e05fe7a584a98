"""Selects installed fonts for the characters that Matplotlib's default font lacks."""

import functools
from contextlib import suppress

import matplotlib
from matplotlib import font_manager, ft2font

from caption_jax.common import console


def _has_glyph(path: str, character: str) -> bool:
    with suppress(OSError, RuntimeError):
        return bool(ft2font.FT2Font(path).get_char_index(ord(character)))
    return False


@functools.cache
def _register_new_fonts() -> None:
    """Matplotlib lists the system's fonts once, and does not see those that are installed later."""
    known_paths = {font.fname for font in font_manager.fontManager.ttflist}
    for path in set(font_manager.findSystemFonts()) - known_paths:
        with suppress(OSError, RuntimeError, ValueError, NotImplementedError):
            font_manager.fontManager.addfont(path)


@functools.lru_cache(4096)
def _find_family(character: str) -> str | None:
    _register_new_fonts()
    # Matplotlib's Last Resort font has a placeholder for every character.
    fonts = [font for font in font_manager.fontManager.ttflist if not font.name.startswith("Last Resort")]
    fonts.sort(key=lambda font: (font.style != "normal", "Sans" not in font.name, font.name))
    return next((font.name for font in fonts if _has_glyph(font.fname, character)), None)


@functools.cache
def _warn_about_missing_font() -> None:
    console.log_warning(
        "No installed font has all characters of this figure. For Chinese, Japanese or Korean, install Noto Sans CJK "
        "(on Debian and Colab: apt install fonts-noto-cjk), and restart Python. Noto also has fonts for other scripts."
    )


def select_font_families(text: str) -> list[str]:
    """Choose the fonts that draw a text, and warn if a character has none.

    Args:
        text: The text of a title or a label.

    Returns:
        The configured font families, followed by fallbacks for the characters that the default font lacks.
    """
    default_path = font_manager.findfont(font_manager.FontProperties())
    missing = [mark for mark in dict.fromkeys(text) if not mark.isascii() and not _has_glyph(default_path, mark)]
    fallbacks = dict.fromkeys(map(_find_family, missing))
    if None in fallbacks:
        _warn_about_missing_font()
    return [*matplotlib.rcParams["font.family"], *filter(None, fallbacks)]
