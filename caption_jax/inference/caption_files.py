"""Writes captions as they are generated, to files that an interrupted command can continue."""

import csv
import io
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from caption_jax.common.errors import UserError
from caption_jax.common.files import PathLike, is_url, write_json, write_text
from caption_jax.common.outputs import translate_write_errors
from caption_jax.common.spreadsheet_text import escape_formula, unescape_formula
from caption_jax.inference.results import CaptionResult

_COCO_STEM = re.compile(r"(?:COCO_[a-z]+\d{4}_)?(\d{12})")


class _JsonLines:
    """A file's format: a header, records that each end with a line break, and a footer."""

    header, footer = b"", b""

    def encode_record(self, result: CaptionResult, is_first: bool) -> bytes:
        return f"{json.dumps(result.build_entry())}\n".encode()

    def parse_records(self, file: IO[bytes]) -> Iterator[tuple[str, int]]:
        """Yield the image and the end offset of each complete record."""
        for line in iter(file.readline, b""):
            if line.endswith(b"\n") and line != self.footer:
                entry = json.loads(line.removeprefix(b","))
                yield entry["image" if "image" in entry else "image_id"], file.tell()


class _CocoResults(_JsonLines):
    header, footer = b"[\n", b"]\n"

    def encode_record(self, result: CaptionResult, is_first: bool) -> bytes:
        entry: dict[str, Any] = {"image_id": str(result.image), "caption": result.caption}
        if match := _COCO_STEM.fullmatch(Path(str(result.image)).stem):
            entry |= {"image_id": int(match[1]), "image": str(result.image)}
        # With the comma at the start of a line, adding a record rewrites only the footer.
        return f"{'' if is_first else ','}{json.dumps(entry)}\n".encode()


class _Csv(_JsonLines):
    header = b"image,caption\r\n"

    def encode_record(self, result: CaptionResult, is_first: bool) -> bytes:
        csv.writer(text := io.StringIO()).writerow(map(escape_formula, (str(result.image), result.caption)))
        return text.getvalue().encode(errors="surrogateescape")

    def parse_records(self, file: IO[bytes]) -> Iterator[tuple[str, int]]:
        record = b""
        for line in iter(file.readline, b""):
            record += line
            if record.endswith(b"\n") and record.count(b'"') % 2 == 0:
                image, _ = next(csv.reader([record.decode(errors="surrogateescape")]))
                yield unescape_formula(image), file.tell()
                record = b""


_FORMATS = {".jsonl": _JsonLines(), ".json": _CocoResults(), ".csv": _Csv()}


def check_caption_path(out: PathLike) -> Path:
    """Return `out` as a path, or raise `UserError` if it is not a local file in a supported format."""
    if is_url(out) or (path := Path(out).expanduser()).suffix.lower() not in _FORMATS:
        raise UserError(f"--out takes the name of a local .jsonl, .csv or .json file, not {out}.")
    return path


class CaptionFileWriter:
    """Appends captions to an open file, after removing a record that an interruption left incomplete.

    Args:
        file: The file, open for reading and writing.
        path: Its path, whose extension selects the format.

    Attributes:
        written_images: The absolute paths of the images that the file already had.

    Raises:
        UserError: The file has been changed so that it cannot be continued.
    """

    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._file, self._format = file, _FORMATS[path.suffix.lower()]
        self._offset = len(self._format.header)
        self.written_images: set[str] = set()
        try:
            if not self._format.header.startswith(file.read(self._offset)):
                raise ValueError
            for image, self._offset in self._format.parse_records(file):  # noqa: B020
                self.written_images.add(os.path.abspath(image))  # noqa: PTH100 (Path.absolute keeps `..`.)
        except (ValueError, LookupError, TypeError, csv.Error):
            raise UserError(f"{path} was reformatted, so it cannot be continued. Choose another --out.") from None
        file.seek(0)
        file.write(self._format.header)
        self._write_at_end(b"")
        file.truncate()

    def _write_at_end(self, content: bytes) -> None:
        self._file.seek(self._offset)
        self._file.write(content + self._format.footer)
        self._file.flush()
        self._offset += len(content)

    def add_result(self, result: CaptionResult) -> None:
        """Write one caption. The file is valid afterwards."""
        self._write_at_end(self._format.encode_record(result, is_first=self._offset == len(self._format.header)))


@contextmanager
def open_caption_file(path: Path, settings: dict[str, Any]) -> Iterator[CaptionFileWriter]:
    """Create a caption file, or continue one that was written with the same settings.

    Args:
        path: The result of `check_caption_path`.
        settings: The values, by description, that determine the captions. A hidden file beside `path` keeps them.

    Yields:
        The writer.

    Raises:
        UserError: The file is not writable, is in use, or has other content.
    """
    settings_path, lock = path.with_name(f".{path.name}.caption-jax"), FileLock(path.with_name(f".{path.name}.lock"))
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another process is writing {path}. Wait for it, or choose another --out.") from None
        try:
            if path.exists() and path.stat().st_size:
                _check_settings(path, settings_path, settings)
            else:
                write_json(settings_path, settings)
                path.touch()
            with path.open("r+b") as file:
                yield CaptionFileWriter(file, path)
                os.fsync(file.fileno())
        finally:
            with suppress(OSError):
                Path(lock.lock_file).unlink()
            lock.release()


def _check_settings(path: Path, settings_path: Path, settings: dict[str, Any]) -> None:
    try:
        stored = json.loads(settings_path.read_bytes())
    except (FileNotFoundError, ValueError):
        raise UserError(
            f"Refusing to overwrite {path}: `caption` did not write it. Choose another --out, or delete the file."
        ) from None
    if changes := [name for name, value in settings.items() if stored.get(name) != value]:
        raise UserError(f"{path} was written with a different {changes[0]}. Choose another --out, or delete the file.")


def plan_sidecars(images: Sequence[Path]) -> list[Path | None]:
    """Choose the sidecar file of each image: `a.txt`, or `a.jpg.txt` if several of the images have the stem `a`.

    Args:
        images: Distinct image paths.

    Returns:
        Each path, or `None` if the image already has a sidecar.
    """
    stems = [str(image.with_suffix("")).lower() for image in images]
    stem_counts = Counter(stems)
    paths = []
    for image, stem in zip(images, stems, strict=True):
        names = [image.stem, image.name][stem_counts[stem] > 1 :]
        has_sidecar = any(os.path.lexists(image.with_name(name + end)) for name in names for end in (".txt", ".TXT"))
        paths.append(None if has_sidecar else image.with_name(f"{names[0]}.txt"))
    return paths


def write_sidecar(path: Path, caption: str) -> None:
    """Write a sidecar file atomically, unless it has been created since `plan_sidecars`."""
    if not os.path.lexists(path):
        with translate_write_errors(path, "Fix the cause; the same command then resumes."):
            write_text(path, f"{caption}\n")
