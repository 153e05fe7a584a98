"""Parses COCO caption JSON and Karpathy's split JSON, and converts other JSON entries to tables."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from caption_jax.common.errors import UserError
from caption_jax.data.formats.columns import (
    ReadOptions,
    Table,
    convert_to_name,
    find_caption_columns,
    find_exclusion_flags,
    find_image_column,
    find_split_column,
    is_caption_column,
    is_image_column,
    normalize_column_name,
)
from caption_jax.data.formats.tables import is_flag_set, parse_captions
from caption_jax.data.identity import normalize_id
from caption_jax.data.image_files import has_image_suffix
from caption_jax.data.records import Dataset, NoCaptionsError, Record, add_problem
from caption_jax.data.split_names import parse_split_label

_MAX_COLUMN_COUNT = 200


def _is_entry_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str) and has_image_suffix(value[0])


def _is_entry(value: dict[str, Any], options: ReadOptions) -> bool:
    """Distinguish the only line of a JSON Lines file from an object that contains entries."""
    has_name = any(
        (is_image_column(key, options) and not isinstance(cell, list))
        or (isinstance(cell, str) and has_image_suffix(cell) and not has_image_suffix(key))
        for key, cell in value.items()
    )
    return has_name and (
        any(is_caption_column(key, options) for key in value) or not any(map(_is_entry_list, value.values()))
    )


def _build_table(entries: Sequence[Any], source: str, label: str = "") -> Table:
    """Tabulate the union of the entries' keys. Keys that differ only in case or punctuation are one column."""
    if (number := next((n for n, entry in enumerate(entries, 1) if not isinstance(entry, dict)), None)) is not None:
        raise UserError(f"Entry {number} of {source} is not an object. Give every entry an image and a caption.")
    layouts = dict.fromkeys(map(tuple, entries))
    names: dict[str, str] = {}
    for key in dict.fromkeys(key for keys in layouts for key in keys):
        names.setdefault(normalize_column_name(key), key)
    if len(names) > _MAX_COLUMN_COUNT:
        raise NoCaptionsError(f"The entries of {source} exceed the limit of {_MAX_COLUMN_COUNT} different keys.")
    rows: list[Sequence[Any]]
    if list(layouts) == [tuple(names.values())]:
        rows = [tuple(entry.values()) for entry in entries]
    else:
        keys_by_layout = {keys: {normalize_column_name(key): key for key in keys} for keys in layouts}
        ordered = {keys: [by_name.get(name) for name in names] for keys, by_name in keys_by_layout.items()}
        rows = [tuple(map(entry.get, ordered[tuple(entry)])) for entry in entries]
    return Table(source, list(names.values()), rows, list(range(1, len(rows) + 1)), "json_rows", "Entry", label)


def _convert_columns(document: dict[str, Any], options: ReadOptions) -> list[dict[str, Any]]:
    """Convert `{column: cells}` to entries, if `document` has that form. pandas keys the cells by row."""
    has_names = any(is_image_column(key, options) for key in document)
    if not (has_names and all(isinstance(cells, list | dict) for cells in document.values())):
        return []
    columns = [cells if isinstance(cells, dict) else dict(enumerate(cells)) for cells in document.values()]
    if any(cells.keys() != columns[0].keys() for cells in columns):
        return []
    return [{name: cells[row] for name, cells in zip(document, columns, strict=True)} for row in columns[0]]


def _convert_mapping(mapping: dict[str, Any], has_caption_name: bool = False) -> list[dict[str, Any]]:
    """Convert `{image: entry}`, `{image: [entry]}` or `{image: captions}` to entries, if `mapping` has that form."""
    values = list(mapping.values())
    if all(isinstance(value, dict) or _is_entry_list(value) for value in values):
        pairs = [
            (key, entry) for key, value in mapping.items() for entry in ([value] if isinstance(value, dict) else value)
        ]
        if all(isinstance(entry, dict) for _, entry in pairs):
            has_names = any(
                has_image_suffix(convert_to_name(cell)) for _, entry in pairs[:20] for cell in entry.values()
            )
            return [{"key" if has_names else "file_name": key} | entry for key, entry in pairs]
    has_image_keys = all(has_image_suffix(key) or any(map(str.isdigit, key)) for key in list(mapping)[:200])
    if (has_image_keys or has_caption_name) and all(isinstance(value, str | list | None) for value in values):
        return [{"image": key, "caption": value} for key, value in mapping.items()]
    return []


def tabulate_json(document: Any, path: Path, options: ReadOptions) -> list[Table]:
    """Find the entries of a document: at the top level, under a key, or in an object that is keyed by image.

    Args:
        document: The parsed file, or the list of the lines of a JSON Lines file.
        path: The file, for messages.
        options: The user's choices.

    Returns:
        One table for each list of entries.

    Raises:
        UserError: The document has no entries, or an entry is not an object.
    """
    tables = []
    if _is_entry_list(document):
        tables = [_build_table(document, str(path))]
    elif isinstance(document, list) and document and all(map(_is_pair, document)):
        tables = [_build_table([{"image": image, "caption": caption} for image, caption in document], str(path))]
    elif isinstance(document, dict) and (entries := _convert_columns(document, options)):
        tables = [_build_table(entries, str(path))]
    elif isinstance(document, dict) and _is_entry(document, options):
        tables = [_build_table([document], str(path))]
    elif isinstance(document, dict):
        is_keyed_by_image = len(document) > 20 or any(map(has_image_suffix, document))
        for key, value in () if is_keyed_by_image else document.items():
            entries = _convert_mapping(value) if isinstance(value, dict) else value
            if _is_entry_list(entries) and any(is_image_column(name, options) for name in entries[0]):
                tables.append(_build_table(entries, f"{path} (key {key})", key if parse_split_label(key) else ""))
        if not tables and (entries := _convert_mapping(document, "caption" in path.stem.lower())):
            tables = [_build_table(entries, str(path))]
    if not tables:
        raise NoCaptionsError(
            f"{path} is neither COCO caption JSON (annotations with image_id and caption) "
            "nor Karpathy JSON (images with filename and sentences), nor entries with file_name and caption."
        )
    return tables


def parse_benchmark_json(document: Any, path: Path, options: ReadOptions) -> Dataset | None:
    """Parse a document that has COCO's or Karpathy's schema.

    Args:
        document: The parsed file.
        path: The file, for messages.
        options: The user's choices.

    Returns:
        A data set in the format `coco` or `karpathy`, or `None` for any other schema.

    Raises:
        UserError: The document has one of those schemas, but has no captions or has an invalid entry.
    """
    if not isinstance(document, dict):
        return None
    images, annotations = document.get("images", []), document.get("annotations", [])
    if _is_entry_list(annotations) and "image_id" in annotations[0]:
        table = _build_table(annotations, f"{path} (key annotations)")
        if _is_entry_list(images):
            return _parse_coco(table, _build_table(images, f"{path} (key images)"), path, options)
        if table.names[find_image_column(table, options)] == "image_id":
            return _parse_coco(table, None, path, options)
    elif _is_entry_list(images) and {"filename", "sentences"} <= images[0].keys():
        return _parse_karpathy(_build_table(images, str(path)), images, path, options)
    return None


def _parse_coco_images(images: Table, path: Path, options: ReadOptions) -> dict[str, Record]:
    if "id" not in images.names:
        raise UserError(f"The entries of {images.source} have no 'id' key. Check that this is the caption file.")
    id_column, name_column = images.names.index("id"), find_image_column(images, options)
    split_column = find_split_column(images, options)
    records: dict[str, Record] = {}
    for row in images.rows:
        if not isinstance(image_id := row[id_column], int | float | str):
            raise UserError(
                f"An entry of {images.source} has the invalid id {image_id!r:.40}. Use a number or a string."
            )
        label = "" if split_column is None or options.is_format_1 else convert_to_name(row[split_column])
        name = convert_to_name(row[name_column]) or str(image_id)
        record = Record(name, normalize_id(image_id) if isinstance(image_id, float) else image_id, split_label=label)
        existing = records.setdefault(normalize_id(image_id), record)
        if existing is not record and normalize_id(existing.image) != normalize_id(record.image):
            raise UserError(
                f"{path} assigns the id {record.id} to both {existing.image} and {record.image}. Make the ids unique."
            )
    return records


def _parse_coco(annotations: Table, images: Table | None, path: Path, options: ReadOptions) -> Dataset:
    caption_columns, flags = find_caption_columns(annotations, options), find_exclusion_flags(annotations, options)
    id_column = annotations.names.index("image_id")
    # Reference files often omit `images`, in which case the annotations define the set of images.
    if images is None:
        images = Table(annotations.source, ["id"], [(row[id_column],) for row in annotations.rows])
        options = ReadOptions()
    records = _parse_coco_images(images, path, options)
    unknown_ids, excluded_images = [], []
    for row in annotations.rows:
        if (record := records.get(normalize_id(row[id_column]))) is None:
            unknown_ids.append(row[id_column])
        elif flags and any(is_flag_set(row[index]) for index in flags):
            excluded_images.append(record.image)
        else:
            for index in caption_columns:
                cell = row[index]
                record.captions += (
                    [cell] if isinstance(cell, str) else parse_captions(cell, f"{record.image} in {path}")
                )
    dataset = Dataset("coco", list(records.values()), path.parent)
    add_problem(dataset.problems, "Captions skipped because their image_id is not in images", unknown_ids)
    add_problem(dataset.problems, "Captions skipped because they are marked as rejected or precanned", excluded_images)
    return dataset


def _parse_karpathy(table: Table, images: list[dict[str, Any]], path: Path, options: ReadOptions) -> Dataset:
    name_column, split_column = find_image_column(table, options), find_split_column(table, options)
    caption_column = (
        find_caption_columns(table, options)[0] if options.caption_column else table.names.index("sentences")
    )
    records = []
    for image, row in zip(images, table.rows, strict=True):
        if not (name := convert_to_name(row[name_column])):
            raise UserError(f"An entry in {path} has no filename. Check that this is the caption file.")
        cell = row[caption_column]
        sentences = list(map(_get_sentence_text, cell)) if isinstance(cell, list) else cell
        image_id, index = image.get("cocoid"), image.get("imgid")
        records.append(
            Record(
                image=name,
                id=image_id if isinstance(image_id, int | str) else name,
                captions=parse_captions(sentences, f"{name} in {path}") if sentences else [],
                directory=convert_to_name(image.get("filepath")),
                sequential_index=index if image_id is None and isinstance(index, int) else None,
                split_label="" if split_column is None else convert_to_name(row[split_column]),
            )
        )
    return Dataset("karpathy", records, path.parent)


def _get_sentence_text(sentence: Any) -> Any:
    if isinstance(sentence, dict) and "raw" in sentence:
        return sentence["raw"]
    if isinstance(sentence, dict) and isinstance(sentence.get("tokens"), list):
        return " ".join(map(str, sentence["tokens"]))
    return sentence
