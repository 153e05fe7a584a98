"""Short hashes of names, as arrays that can be sorted and searched."""

import hashlib
from collections.abc import Iterable

import numpy as np
from jaxtyping import UInt64


def hash_names(names: Iterable[str]) -> UInt64[np.ndarray, " name"]:
    """Return the 64-bit BLAKE2b digest of each name, as a little-endian integer."""
    return np.frombuffer(b"".join(hashlib.blake2b(name.encode(), digest_size=8).digest() for name in names), "<u8")
