"""A reference to an image that is stored inside a shard, and not in a file of its own."""

from dataclasses import dataclass
from typing import Any, Protocol


class ImageContainer(Protocol):
    """A file that contains images.

    Attributes:
        path: Its local path or URL.
        name: Its path relative to the data set's root.
    """

    path: str
    name: str

    def read_image(self, location: Any) -> bytes:
        """Return the encoded image at `location`, whose meaning depends on the file's format."""


@dataclass(frozen=True, slots=True)
class EmbeddedImage:
    """One image of a shard. Its string form is the shard's path, a slash and its name.

    Attributes:
        shard: The file that contains the image.
        location: The argument of `shard.read_image`.
        name: The image's name within the shard.
        key: Its key in a feature store, if that has been computed.
    """

    shard: ImageContainer
    location: Any
    name: str
    key: str = ""

    def __str__(self) -> str:
        return f"{self.shard.path}/{self.name}"

    def read_bytes(self) -> bytes:
        """Return the encoded image."""
        return self.shard.read_image(self.location)
