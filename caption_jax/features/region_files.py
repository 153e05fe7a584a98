"""Readers of precomputed region features: bottom-up TSV files, directories such as `cocobu_att`, and SCAN arrays."""

import base64
import itertools
import re
import zipfile
import zlib
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from caption_jax.common.errors import UserError, format_names
from caption_jax.common.files import hash_bytes, hash_file, hash_json
from caption_jax.common.prefetch import map_in_chunks, prefetch_map
from caption_jax.data.digests import hash_file_cached, hash_files_cached
from caption_jax.data.formats import scan
from caption_jax.data.identity import normalize_id
from caption_jax.data.image_files import list_relative_paths
from caption_jax.data.images import BadImageError, capture_image_error
from caption_jax.data.records import Record
from caption_jax.features.feature_set import Arrays

NAME = "bottom_up"
MAX_REGIONS = 4096

_MAX_LINE_BYTES = 256 * 1024**2


class _TsvLine(NamedTuple):
    path: Path
    line_number: int
    offset: int
    image_id: str
    digest: str

    def compute_digest(self) -> str:
        return self.digest

    def read_arrays(self) -> Arrays:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            fields = file.readline().strip().split(b"\t")
        try:
            width, height, box_count = map(int, fields[1:4])
            boxes, regions = (np.frombuffer(base64.b64decode(text, validate=True), "<f4") for text in fields[4:])
            # A line that is truncated at a base64 boundary still decodes, so also require a width divisible by 8.
            if box_count and (regions.size % (8 * box_count) or not regions.size):
                raise ValueError(f"{regions.size} feature values do not match num_boxes={box_count}")
            return _convert_arrays(
                regions.reshape(box_count, regions.size // max(box_count, 1)),
                boxes.reshape(box_count, 4),
                (width, height),
            )
        except (ValueError, BadImageError) as error:
            raise BadImageError(
                f"line {self.line_number} of {self.path.name} (id {self.image_id}) is truncated or corrupt: {error}"
            ) from None


class _ArchiveFiles(NamedTuple):
    regions_path: Path
    boxes_path: Path

    def read_arrays(self) -> Arrays:
        try:
            with np.load(self.regions_path) as archive:
                regions = archive["feat"]
            boxes = np.load(self.boxes_path) if self.boxes_path.exists() else None
        except (ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile, zlib.error):
            raise BadImageError(f"{self.regions_path} is not a valid .npz file with an array named feat") from None
        return _convert_arrays(regions.reshape(-1, regions.shape[-1]) if regions.ndim == 3 else regions, boxes)


class _ScanRow(NamedTuple):
    arrays: scan.SplitArrays
    image_index: int

    def compute_digest(self) -> str:
        return hash_bytes(
            b"".join(part.tobytes() for part in self.arrays.get_row(self.image_index) if part is not None)
        )

    def read_arrays(self) -> Arrays:
        return _convert_arrays(*self.arrays.get_row(self.image_index))


class _MissingLine(NamedTuple):
    image_id: str

    def compute_digest(self) -> str:
        raise BadImageError(f"no TSV line has its id, {self.image_id}")


def _convert_arrays(regions: np.ndarray, boxes: np.ndarray | None, image_size: Any = None) -> Arrays:
    """Validate the shapes and cast to float16. If `image_size` (width, height) is given, `boxes` are in pixels."""
    if regions.ndim != 2 or regions.size == 0 or len(regions) > MAX_REGIONS:
        raise BadImageError(f"it must have 1 to {MAX_REGIONS} regions, but its features have shape {regions.shape}")
    if boxes is not None and boxes.shape != (len(regions), 4):
        raise BadImageError(f"it has {len(regions)} regions, but its boxes have shape {boxes.shape}")
    arrays = {"regions": regions} | ({} if boxes is None else {"boxes": boxes})
    if boxes is not None and image_size is not None:
        if np.shape(image_size) != (2,) or not min(image_size) > 0:
            raise BadImageError(f"its size must be a width and a height above 0, not {image_size}")
        arrays |= {"boxes": boxes / np.tile(image_size, 2), "aspect": np.array([image_size[0] / image_size[1]])}
    with np.errstate(over="ignore"):
        return {name: array.astype(np.float16) for name, array in arrays.items()}


def _scan_lines(path: Path) -> list[tuple[int, int, str, str]]:
    """Return the number, offset, image id and digest of each line."""
    lines = []
    with path.open("rb") as file:
        for line_number, text in enumerate(iter(partial(file.readline, _MAX_LINE_BYTES), b""), 1):
            if len(text) == _MAX_LINE_BYTES:
                raise UserError(
                    f"Line {line_number} of {path} exceeds the limit of 256 MiB. "
                    "Check that the file is a bottom-up TSV file."
                )
            if image_id := normalize_id(text.partition(b"\t")[0][:256].decode("utf-8-sig", "replace")):
                lines.append((line_number, file.tell() - len(text), image_id, hash_bytes(text.strip())))
    return lines


def _index_lines(paths: Sequence[Path]) -> dict[str, _TsvLine]:
    lines: dict[str, _TsvLine] = {}
    for line in (_TsvLine(path, *fields) for path in paths for fields in hash_file_cached(path, _scan_lines)):
        if (first_line := lines.setdefault(line.image_id, line)) is not line:
            raise UserError(
                f"Line {line.line_number} of {line.path} repeats the id {line.image_id} of line "
                f"{first_line.line_number} of {first_line.path.name}. Remove one of them."
            )
    return lines


def _select_image_ids(records: Sequence[Record], available_ids: Container[str]) -> list[str]:
    """Return the ids under the scheme with the most matches. Mixing schemes could make small integer ids collide."""
    schemes = [
        [normalize_id(record.id) for record in records],
        [normalize_id(Path(record.image).stem) for record in records],
        [normalize_id(record.sequential_index) for record in records],
    ]
    return max(schemes, key=lambda ids: sum(name in available_ids for name in ids))


def _find_archive_directory(directory: Path) -> Path | None:
    """Return `directory` if it contains .npz files, and otherwise its `*_att` subdirectory, if any."""
    if any(directory.glob("*.npz")):
        return directory
    candidates = [path for path in directory.glob("*_att") if path.is_dir()]
    if len(candidates) > 1:
        raise UserError(f"Found several feature directories: {format_names(candidates)}. Select one with --images.")
    return candidates[0] if candidates else None


def _locate_archives(records: Sequence[Record], directory: Path) -> list[_ArchiveFiles]:
    paths = {normalize_id(path.stem): path for path in directory.glob("*.npz")}
    box_directory = directory.with_name(directory.name.removesuffix("_att") + "_box_relative")
    region_paths = [paths.get(name, directory / f"{name}.npz") for name in _select_image_ids(records, paths)]
    return [_ArchiveFiles(path, box_directory / f"{path.stem}.npy") for path in region_paths]


def _hash_archives(archives: Sequence[_ArchiveFiles], directory: Path) -> list[str | BadImageError]:
    digests = hash_files_cached([path for archive in archives for path in archive], str(directory), hash_file)
    return [
        hash_json([regions, isinstance(boxes, str) and boxes]) if isinstance(regions, str) else regions
        for regions, boxes in itertools.batched(digests, 2)
    ]


class RegionFiles:
    """A `FeatureSource` that reads precomputed region features."""

    @property
    def origin(self) -> Mapping[str, Any]:
        """The source's name. The file contents determine everything else."""
        return {"name": NAME}

    @property
    def array_names(self) -> set[str]:
        """The arrays that every image has. `boxes` and `aspect` are optional."""
        return {"regions"}

    def locate_inputs(self, records: Sequence[Record], directory: Path) -> Sequence[Any]:
        """Locate the features of each record.

        Args:
            records: The records to locate.
            directory: A TSV file, an `_att` directory, the parent of either, or a SCAN directory.

        Returns:
            One location for each record. A missing entry is reported later, by `compute_keys`.

        Raises:
            UserError: There are no feature files, several `_att` directories, or duplicate ids.
        """
        if rows := scan.resolve_rows(records, directory):
            return [_ScanRow(*row) for row in rows]
        if directory.is_dir() and (archive_directory := _find_archive_directory(directory)):
            return _locate_archives(records, archive_directory)
        tsv_paths = [directory]
        if directory.is_dir():
            names = list_relative_paths(directory, depth=1)
            tsv_paths = [directory / name for name in names if re.search(r"\.tsv(\.\d+)?$", name, re.IGNORECASE)]
        if not tsv_paths:
            raise UserError(
                f"{directory} contains no bottom-up features. "
                "Set --images to a .tsv file or to a directory such as cocobu_att."
            )
        lines = _index_lines(tsv_paths)
        return [lines.get(name) or _MissingLine(name) for name in _select_image_ids(records, lines)]

    def compute_keys(self, locations: Sequence[Any], directory: Path) -> Sequence[str | BadImageError]:
        """Implement `InputLocator.compute_keys`."""
        if locations and isinstance(locations[0], _ArchiveFiles):
            return _hash_archives(locations, directory)
        return list(map_in_chunks(partial(capture_image_error, lambda location: location.compute_digest()), locations))

    def compute_features(self, locations: Sequence[Any]) -> Iterator[Arrays | BadImageError]:
        """Implement `FeatureSource.compute_features`."""
        return prefetch_map(
            partial(capture_image_error, lambda location: location.read_arrays()),
            locations,
            thread_count=4,
            buffer_size=16,
        )
