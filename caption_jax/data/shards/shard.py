"""The interface of a shard, and the samples that it yields."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from caption_jax.data.embedded import EmbeddedImage
from caption_jax.data.formats.columns import ReadOptions
from caption_jax.data.records import UNLISTED, Record
from caption_jax.data.split_names import parse_split_label
from caption_jax.data.validation import MAX_CAPTION_CHARACTERS


@dataclass(slots=True)
class Sample:
    """One example of a shard.

    Attributes:
        record: Its name, captions and stated split. `embedded_image` is `None` if it has no image.
        content: The encoded image.
        next_position: The position from which `Shard.iterate_samples` yields the following samples.
        error: The reason why the sample cannot be used, or an empty string.
    """

    record: Record
    content: bytes
    next_position: int
    error: str = ""


class Shard:
    """A file of samples, which is read sequentially from any sample's position.

    Args:
        path: A local path or a `gs://` URL.
        size: The file's size in bytes.
        name: The path relative to the data set's root.
        split: The split that the data set states for the whole file, if any.
        options: The columns that the user named, or `None` to read only the images.
    """

    def __init__(self, path: str, size: int, name: str, split: str | None, options: ReadOptions | None) -> None:
        self.path, self.size, self.name, self.split, self.options = path, size, name, split, options

    def iterate_samples(self, position: int = 0) -> Iterator[Sample]:
        """Read samples in order. The unreadable remainder of a truncated or corrupt file is one sample with an error.

        Args:
            position: 0, or the `next_position` of an earlier sample.

        Raises:
            UserError: The file cannot be read, has another format, or has unclear columns.
        """
        raise NotImplementedError

    def read_image(self, location: Any) -> bytes:
        """Return the encoded image at the location of an `EmbeddedImage`."""
        raise NotImplementedError

    @property
    def end_position(self) -> int:
        """The position after the last sample."""
        return self.size

    def _create_sample(self, record: Record, content: bytes, location: Any, next_position: int) -> Sample:
        """Normalize a record's captions, and attach its image and its stated split."""
        if not content:
            return self._create_bad_sample(record.image, "it has no image", next_position)
        record.embedded_image = EmbeddedImage(self, location, record.image)
        record.split = (parse_split_label(record.split_label) or UNLISTED) if record.split_label else self.split
        record.captions = [text for caption in record.captions if (text := " ".join(caption.split()))]
        error = "it has no caption" if self.options and not record.captions else ""
        if any(len(caption) > MAX_CAPTION_CHARACTERS for caption in record.captions):
            error = f"a caption exceeds the limit of {MAX_CAPTION_CHARACTERS:,} characters"
        return Sample(record, content, next_position, error)

    def _create_bad_sample(self, name: str, error: str, next_position: int) -> Sample:
        return Sample(Record(name, name, split=self.split), b"", next_position, error)

    def _create_remainder_sample(self, position: int, error: str) -> Sample:
        return self._create_bad_sample(f"(all samples from position {position})", error, self.end_position)

    def format_label(self, sample: Sample) -> str:
        """Return the name of one of this shard's samples in messages."""
        return f"{self.name}/{sample.record.image}"
