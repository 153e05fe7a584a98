"""Parses SCAN's `*_precomp` directories, in which a split has five captions per image and a region feature array."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from caption_jax.common.errors import UserError
from caption_jax.common.files import read_text
from caption_jax.data.records import Dataset, Record
from caption_jax.data.split_names import infer_split

_CAPTIONS_PER_IMAGE = 5
_CAPTION_FILE_PATTERN = re.compile(r"(train|dev|test|testall)_caps\.txt", re.IGNORECASE)
# A record's `image` identifies its row in the form `PREFIX_ims.npy#INDEX/IMAGE_COUNT`.
_ROW_PATTERN = re.compile(r"(\w+)_ims\.npy#(\d+)/(\d+)")


def is_caption_file(path: Path) -> bool:
    """Test whether a file is a SCAN caption file.

    Args:
        path: The file, which is not opened.

    Returns:
        Whether it is named like `train_caps.txt`.
    """
    return bool(_CAPTION_FILE_PATTERN.fullmatch(path.name))


def get_split(path: Path) -> str | None:
    """Return the split of a SCAN caption file, which is `test` for `testall_caps.txt`, or `None` for another file."""
    match = _CAPTION_FILE_PATTERN.fullmatch(path.name)
    return infer_split(match[1].lower().removesuffix("all")) if match else None


def find_caption_files(directory: Path) -> list[Path]:
    """Find the SCAN caption files of a directory.

    Args:
        directory: The directory to list.

    Returns:
        One file per split. COCO's `testall` replaces its `test`, which is the first fifth of `testall`.
    """
    files = {path.name.lower(): path for path in sorted(directory.iterdir()) if is_caption_file(path)}
    if "testall_caps.txt" in files:
        files.pop("test_caps.txt", None)
    return list(files.values())


def _map_array(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r")
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. Set --images to the directory that contains it.") from None
    except (ValueError, EOFError):
        raise UserError(f"{path} is truncated or is not a numeric .npy array. Download it again.") from None


def read_captions(path: Path) -> Dataset:
    """Parse the caption file of one split.

    Args:
        path: A file such as `train_caps.txt`. Image ids come from `train_ids.txt`, if it has one per image or caption.

    Returns:
        A data set whose records refer to rows of the feature array instead of image files.

    Raises:
        UserError: The file does not have five lines per image, or the feature array is corrupt.
    """
    prefix = path.name.lower().removesuffix("_caps.txt")
    regions_path = path.with_name(f"{prefix}_ims.npy")
    ids_path = path.with_name(f"{prefix}_ids.txt")
    row_count = len(_map_array(regions_path)) if regions_path.exists() else None

    def has_valid_line_count(lines: list[str]) -> bool:
        image_count, remainder = divmod(len(lines), _CAPTIONS_PER_IMAGE)
        return remainder == 0 and row_count in (None, len(lines), image_count)

    # A blank line is either a separator or an empty caption. Only the line count distinguishes the two.
    all_lines = read_text(path).removesuffix("\n").split("\n")
    nonblank_lines = [line for line in all_lines if line.strip()]
    if not (lines := next(filter(has_valid_line_count, (nonblank_lines, all_lines)), None)):
        row_description = "" if row_count is None else f" for the {row_count} rows of {regions_path.name}"
        raise UserError(
            f"{path} has {len(nonblank_lines)} captions{row_description}. "
            f"It needs exactly {_CAPTIONS_PER_IMAGE} lines for each image, and no header."
        )
    image_count = len(lines) // _CAPTIONS_PER_IMAGE
    names = [f"{regions_path.name}#{index}/{image_count}" for index in range(image_count)]
    ids = read_text(ids_path).split() if ids_path.exists() else []
    ids = ids[:: len(ids) // image_count] if len(ids) in (image_count, len(lines)) else names
    groups = zip(*[iter(lines)] * _CAPTIONS_PER_IMAGE, strict=True)
    split = get_split(path)
    records = [
        Record(name, int(image_id) if image_id.isdecimal() else image_id, list(captions), split)
        for name, image_id, captions in zip(names, ids, groups, strict=True)
    ]
    return Dataset("scan", records, path.parent)


class SplitArrays:
    """The memory-mapped region features of one split, with its boxes and image sizes if both files exist.

    Args:
        directory: The directory of the `.npy` files.
        prefix: The split's file name prefix, such as `dev`.
        image_count: The number of images. Each array has one row per image or one per caption.

    Raises:
        UserError: The feature array is missing, or an array is corrupt or has the wrong shape.
    """

    def __init__(self, directory: Path, prefix: str, image_count: int) -> None:
        def load_rows(name: str) -> np.ndarray:
            array = _map_array(path := directory / f"{prefix}_{name}.npy")
            if array.ndim < 2 or len(array) not in (image_count, _CAPTIONS_PER_IMAGE * image_count):
                raise UserError(
                    f"{path} has shape {array.shape}. It needs at least two axes, and one row for each of the "
                    f"{image_count} images or for each of their captions."
                )
            return array[:: len(array) // image_count]

        has_boxes = all((directory / f"{prefix}_{name}.npy").exists() for name in ("boxes", "img_sizes"))
        self._regions = load_rows("ims")
        self._geometry = (load_rows("boxes"), load_rows("img_sizes")) if has_boxes else None

    def get_row(self, image_index: int) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
        """Get the arrays of one image.

        Args:
            image_index: The index of the image in the split.

        Returns:
            The features, `[region, width]`; the boxes in pixels, `[region, 4]`; and the image size, `[2]`. The last
            two are `None` if the split has no boxes.
        """
        if self._geometry is None:
            return self._regions[image_index], None, None
        boxes, image_sizes = self._geometry
        return self._regions[image_index], boxes[image_index], image_sizes[image_index]


def has_scan_records(records: Sequence[Record]) -> bool:
    """Test whether records come from a SCAN directory.

    Args:
        records: The records to test.

    Returns:
        Whether there is at least one record and all of them refer to rows of a feature array.
    """
    return bool(records) and all(_ROW_PATTERN.fullmatch(record.image) for record in records)


def resolve_rows(records: Sequence[Record], directory: Path) -> list[tuple[SplitArrays, int]]:
    """Find the feature array and the row of each SCAN record.

    Args:
        records: The records to resolve.
        directory: The directory of the `.npy` files.

    Returns:
        The split's arrays and the image index of each record. The list is empty for records of another format.

    Raises:
        UserError: An array is missing, is corrupt or has the wrong shape.
    """
    rows = [match.groups() for record in records if (match := _ROW_PATTERN.fullmatch(record.image))]
    splits = {(prefix, image_count) for prefix, _, image_count in rows}
    arrays = {prefix: SplitArrays(directory, prefix, int(image_count)) for prefix, image_count in splits}
    return [(arrays[prefix], int(index)) for prefix, index, _ in rows]
