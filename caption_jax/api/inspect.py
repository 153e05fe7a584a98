"""`inspect`: reports the contents and the problems of a dataset."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

from caption_jax.common.files import hash_bytes
from caption_jax.common.memory import disable_garbage_collection
from caption_jax.data.digests import hash_files_cached
from caption_jax.data.formats import scan
from caption_jax.data.formats.columns import ReadOptions
from caption_jax.data.image_resolution import resolve_images
from caption_jax.data.images import BadImageError, load_image, read_image_file
from caption_jax.data.reading import locate_dataset
from caption_jax.data.records import SPLITS, Record, add_problem
from caption_jax.text.vocabulary import MAX_SIZE, MIN_COUNT, WordTokenizer, split_words


@disable_garbage_collection()
def inspect(
    data: str | os.PathLike,
    images: str | os.PathLike | None = None,
    *,
    image_column: str | None = None,
    caption_column: str | None = None,
    split_column: str | None = None,
) -> dict[str, Any]:
    """Read a dataset's captions and open every image.

    Args:
        data: A directory, a caption file, shards, `tfds:NAME` or `shapes`.
        images: The directory of the images or region features, if they are not next to the captions.
        image_column: The name or number of a table's image column, if it is unclear.
        caption_column: Likewise, its caption column.
        split_column: Likewise, its split column.

    Returns:
        A dictionary of the detected `format`, the `splits` (each with the number of `images` and `captions`, and the
        `unknown_word_rate`), the `vocabulary` size with default settings, and a list of `problems`.

    Raises:
        UserError: If the captions cannot be found or parsed.
    """
    dataset, directory = locate_dataset(data, images, ReadOptions(image_column, caption_column, split_column))
    records = dataset.list_assigned_records()
    words = {
        split: [split_words(text) for record in records if record.split == split for text in record.captions]
        for split in SPLITS
    }
    vocabulary = WordTokenizer().extend_vocabulary(words["train"], MIN_COUNT, MAX_SIZE)
    image_counts = Counter(record.split for record in records)
    splits = {
        split: {
            "images": image_counts[split],
            "captions": len(words[split]),
            "unknown_word_rate": vocabulary.compute_unknown_rate(words[split]),
        }
        for split in SPLITS
        if image_counts[split]
    }
    problems = dataset.problems + _find_image_problems(records, directory)
    return {"format": dataset.format, "splits": splits, "vocabulary": vocabulary.vocab_size, "problems": problems}


def _find_image_problems(records: list[Record], directory: Path) -> list[str]:
    if scan.has_scan_records(records):
        scan.resolve_rows(records, directory)
        return []
    paths = resolve_images(records, directory)
    # The images of shards have been opened with their records.
    is_sharded = any(record.embedded_image for record in records[:1])
    if not is_sharded and not any(map(os.path.exists, paths)):
        return [f"None of the {len(paths)} images is in or below {directory}. Pass their directory with --images."]
    valid_digests: set[str] = set()

    def verify_image(path: Path) -> str:
        content = read_image_file(path)
        if (digest := hash_bytes(content)) not in valid_digests:
            # At the smallest scale, a JPEG decoder still reads all of the file.
            load_image(content, min_size=1)
            valid_digests.add(digest)
        return digest

    if is_sharded:
        keys = [image.key for image in paths]
    else:
        keys = hash_files_cached(paths, str(directory), verify_image, "Opening images")
    problems = []
    copies: dict[str, dict[str | None, Record]] = {}
    for record, key in zip(records, keys, strict=True):
        if isinstance(key, BadImageError):
            problems.append(f"{record.image} cannot be used: {key}")
        else:
            copies.setdefault(key, {}).setdefault(record.split, record)
    groups = (
        " = ".join(f"{record.image} ({split})" for split, record in by_split.items())
        for by_split in copies.values()
        if len(by_split) > 1
    )
    path_counts = Counter(zip(map(str, paths), (record.split for record in records), strict=True))
    repeated_paths = (path for (path, _), count in path_counts.items() if count > 1)
    add_problem(problems, "Files that are listed under several names, and so count as several images", repeated_paths)
    add_problem(problems, "Identical images in more than one split, which `train` does not train on", groups)
    return problems
