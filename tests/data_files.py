"""Writes small data sets for the tests, and reads them back."""

import json
import zlib

import openpyxl
from PIL import Image

from caption_jax.data.formats.columns import ReadOptions
from caption_jax.data.image_resolution import resolve_images
from caption_jax.data.reading import read_dataset


def write_workbook(path, sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def write_files(directory, files):
    """Write files by relative path. `None` is an image that no other path has; lists and dictionaries are JSON."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.frombytes("L", (2, 2), zlib.crc32(name.encode()).to_bytes(4)).save(path, "PNG")
        elif name.endswith(".xlsx") and isinstance(content, dict):
            write_workbook(path, content)
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return directory


def format_json_lines(*entries):
    return "".join(f"{json.dumps(entry)}\n" for entry in entries)


def read_captions_by_path(data, **columns):
    """Return the captions and the stated split of each image, by the relative path of its file, which must exist."""
    dataset = read_dataset(data, ReadOptions(**columns), derive_splits=False)
    paths = resolve_images(dataset.records, dataset.root)
    assert [path for path in paths if not path.exists()] == [] and len(set(paths)) == len(paths)
    names = (path.resolve().relative_to(dataset.root.resolve()).as_posix() for path in paths)
    return {name: (record.captions, record.split) for name, record in zip(names, dataset.records, strict=True)}


def read_splits(data):
    return {record.id: record.split for record in read_dataset(data).records}
