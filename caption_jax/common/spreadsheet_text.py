"""Keeps a CSV cell from being evaluated as a formula."""

import re

_FORMULA_START = re.compile(r"'*\s*[=+\-@]|'*[\t\r]")


def escape_formula(text: str) -> str:
    """Precede text that a spreadsheet would evaluate with an apostrophe."""
    return f"'{text}" if _FORMULA_START.match(text) else text


def unescape_formula(cell: str) -> str:
    """Invert `escape_formula`."""
    return cell.removeprefix("'") if _FORMULA_START.match(cell) else cell
