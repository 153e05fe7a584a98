"""Captions the images that have no stored caption yet, and writes each result."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from caption_jax.common import console
from caption_jax.inference.caption_files import CaptionFileWriter, plan_sidecars, write_sidecar
from caption_jax.inference.results import CaptionResult


@dataclass
class BulkJob:
    """One call of `CaptionPipeline.write_captions`, which handles one shard at a time.

    Attributes:
        generate_results: Captions images by position. A resumed job gives each image the same position.
        batch_size: The number of positions in a batch.
        writer: The output file, if any.
        has_sidecars: Whether to write a `.txt` file beside each image.
        caption_count: The number of images that this job has processed.
        failures: The name and the error of each unreadable image.
    """

    generate_results: Callable[[Mapping[int, Any]], Iterator[CaptionResult]]
    batch_size: int
    writer: CaptionFileWriter | None
    has_sidecars: bool
    caption_count: int = 0
    failures: list[str] = field(default_factory=list)
    _first_position: int = 0

    def caption_images(self, images: Sequence[Any], label: str) -> None:
        """Process paths or the images of a shard, under the progress label `label`."""
        # A file that is named twice is captioned once.
        by_name = {os.path.abspath(str(image)): image for image in images}  # noqa: PTH100
        images, writer, start = list(by_name.values()), self.writer, self._first_position
        self._first_position += -(-len(images) // self.batch_size) * self.batch_size
        sidecars = plan_sidecars(images) if self.has_sidecars else [None] * len(images)
        is_missing = [bool(writer and name not in writer.written_images) for name in by_name]
        pending = [index for index in range(len(images)) if is_missing[index] or sidecars[index]]
        if skipped_count := len(images) - len(pending):
            console.log_info(f"Skipping {skipped_count} of {len(images)} images, which have captions.")
        if not pending:
            return
        self.caption_count += len(pending)
        results = self.generate_results({start + index: images[index] for index in pending})
        with console.show_progress(label, len(images), skipped_count) as advance:
            for index, result in zip(pending, results, strict=True):
                advance()
                if result.error:
                    self.failures.append(f"{result.image} ({result.error})")
                    continue
                if sidecar_path := sidecars[index]:
                    write_sidecar(sidecar_path, result.caption)
                if writer and is_missing[index]:
                    writer.add_result(result)
