"""Control over the optional imports of other libraries."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast


@contextmanager
def hide_module(name: str) -> Iterator[None]:
    """Make `import name` raise `ImportError` within the block, unless the module has already been imported."""
    if name in sys.modules:
        yield
        return
    sys.modules[name] = cast(Any, None)
    try:
        yield
    finally:
        del sys.modules[name]
