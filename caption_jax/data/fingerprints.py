"""A compact record of the images that a model was trained on."""

import base64
import re
from collections.abc import Iterable, Sequence

import numpy as np

from caption_jax.common.hashing import hash_names
from caption_jax.data.identity import remove_image_suffix, split_path
from caption_jax.data.records import Record

# These names identify a photo in every copy of its data set, even if it was resized. Each pair has the pattern of such
# a name, and that of the bare id, which Flickr30k and COCO 2017 use but which alone could be any file's name.
_PUBLIC_NAMES = {
    "flickr": (re.compile(r"([1-9]\d{5,10})_[0-9a-f]{10}"), re.compile(r"([1-9]\d{5,10})")),
    "coco": (re.compile(r"coco_(?:train|val|test)201[45]_(\d{12})"), re.compile(r"(\d{12})")),
}


def _find_public_id(record: Record, accept_bare_ids: bool) -> str | None:
    stem = remove_image_suffix(split_path(record.image)[-1]).lower()
    for source, patterns in _PUBLIC_NAMES.items():
        for pattern in patterns[: 1 + accept_bare_ids]:
            if match := pattern.fullmatch(stem):
                return f"{source}:{match[1]}"
    return None


class ImageFingerprints:
    """A set of images, each stored as 64-bit hashes of its file's bytes and of its Flickr or COCO id.

    Args:
        encoded: The result of `encode`.
    """

    def __init__(self, encoded: str = "") -> None:
        self._hashes = np.frombuffer(base64.b64decode(encoded), "<u8")

    def encode(self) -> str:
        """Return the set as base64 text."""
        return base64.b64encode(self._hashes.astype("<u8").tobytes()).decode()

    def add_images(self, records: Iterable[Record], digests: Iterable[str]) -> "ImageFingerprints":
        """Add images, and return this set.

        Args:
            records: The records of the images.
            digests: The digests of their files.
        """
        public_ids = filter(None, (_find_public_id(record, accept_bare_ids=False) for record in records))
        self._hashes = np.union1d(self._hashes, hash_names([*public_ids, *digests]))
        return self

    def find_members(self, records: Sequence[Record], digests: Sequence[str]) -> list[bool]:
        """Test which images are in the set.

        Args:
            records: The records of the images.
            digests: The digest of each one's file.

        Returns:
            For each image, whether the set has one with the same bytes or the same public id.
        """
        public_ids = [_find_public_id(record, accept_bare_ids=True) or "" for record in records]
        hashes = np.stack([hash_names(public_ids), hash_names(digests)])
        return np.isin(hashes, self._hashes).any(0).tolist()
