"""The format-independent representation of a data set."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from caption_jax.common import console
from caption_jax.common.errors import UserError, format_names
from caption_jax.data.embedded import EmbeddedImage
from caption_jax.data.identity import is_absolute_path

SPLITS = ("train", "val", "test")
UNLISTED = "unlisted"


class NoCaptionsError(UserError):
    """A file is not a caption file. Detection skips such a file, whereas it stops at a malformed caption file."""


@dataclass(slots=True)
class Record:
    """One image with its captions.

    Attributes:
        image: The image's file name or relative path.
        id: The identifier in predictions: the COCO id if there is one, and otherwise the image's name.
        captions: The reference captions.
        split: One of `SPLITS`; `UNLISTED` if the image belongs to none of them; `None` if unassigned.
        directory: The directory of `image`, relative to the image directory.
        sequential_index: The `imgid` of a Karpathy entry without a COCO id, by which region features may be indexed.
        object_labels: A benchmark's ground truth, by object name, for whether the image shows the object. A value of
            `None` excludes the image from that object's score.
        is_withheld: Whether a benchmark excludes the image's captions from training.
        split_label: The split as the caption file writes it, or an empty string.
        alternative_id: The value of a table's id column, by which predictions can also refer to the image.
        is_split_derived: Whether `split` comes from a hash, and not from the data set.
        has_shared_name: Whether another record has the same file name, so that the name does not identify a file.
        embedded_image: The image, if it is inside a shard.
    """

    image: str
    id: int | str
    captions: list[str] = field(default_factory=list)
    split: str | None = None
    directory: str = ""
    sequential_index: int | None = None
    object_labels: dict[str, bool | None] = field(default_factory=dict)
    is_withheld: bool = False
    split_label: str = ""
    alternative_id: str = ""
    is_split_derived: bool = False
    has_shared_name: bool = False
    embedded_image: EmbeddedImage | None = None

    @property
    def relative_path(self) -> str:
        """`image`, preceded by `directory` unless it is an absolute path."""
        return f"{self.directory}/{self.image}" if self.directory and not is_absolute_path(self.image) else self.image


@dataclass
class Dataset:
    """A parsed data set.

    Attributes:
        format: The name of the detected format, such as `coco` or `karpathy`.
        records: One record per image.
        root: The default directory in which to search for images.
        problems: Descriptions of non-fatal defects, such as skipped lines.
    """

    format: str
    records: list[Record]
    root: Path
    problems: list[str] = field(default_factory=list)

    def log_problems(self) -> "Dataset":
        """Log each problem as a warning, and return this data set."""
        for problem in self.problems:
            console.log_warning(problem)
        return self

    def list_assigned_records(self) -> list[Record]:
        """Return the records of the train, val and test splits."""
        return [record for record in self.records if record.split in SPLITS]

    def select_split(self, name: str | None) -> list[Record]:
        """Select the records of a split.

        Args:
            name: The split, or `None` for all records.

        Returns:
            The records, in their original order.

        Raises:
            UserError: The split has no records.
        """
        records = [record for record in self.records if name is None or record.split == name]
        if not records:
            available_splits = [split for split in SPLITS if any(record.split == split for record in self.records)]
            raise UserError(f"The data has no {name} split. It has: {format_names(available_splits) or 'none'}.")
        return records


def add_problem(problems: list[str], description: str, names: Iterable[object]) -> None:
    """Append one problem that lists the affected items, unless there are none.

    Args:
        problems: The list to append to.
        description: The defect that the items have in common.
        names: The names of the affected items.
    """
    if names := list(names):
        problems.append(f"{description} ({len(names)}): {format_names(names)}")
