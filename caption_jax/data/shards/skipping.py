"""Counts the samples of a stream that cannot be used, and limits their share."""

from collections.abc import Sequence
from dataclasses import dataclass

from caption_jax.common import console
from caption_jax.common.errors import UserError, format_names

# This many are always allowed, so that the share of a stream's first few samples does not stop it.
_MIN_ALLOWED_COUNT = 10
_MAX_WARNING_COUNT = 20


@dataclass
class SkipCounter:
    """The number of samples that one host has read and skipped.

    Attributes:
        max_fraction: The value of `stream.max_bad_fraction`.
        sample_count: The number of samples, including the skipped ones.
        skipped_count: The number of skipped samples.
    """

    max_fraction: float
    sample_count: int = 0
    skipped_count: int = 0

    def add_samples(self, usable_count: int, failures: Sequence[str], warn: bool = True) -> None:
        """Count samples.

        Args:
            usable_count: The number of usable samples.
            failures: The name and the error of each skipped sample.
            warn: Whether to log the stream's first failures.

        Raises:
            UserError: The skipped share exceeds `max_fraction`.
        """
        if failures and warn and self.skipped_count < _MAX_WARNING_COUNT:
            console.log_warning(f"Skipping these samples: {format_names(failures)}")
        self.sample_count += usable_count + len(failures)
        self.skipped_count += len(failures)
        if failures and self.skipped_count > max(_MIN_ALLOWED_COUNT, self.max_fraction * self.sample_count):
            raise UserError(
                f"{self.skipped_count} of {self.sample_count} samples cannot be used, which exceeds "
                f"stream.max_bad_fraction ({self.max_fraction}). The last are: {format_names(failures[-3:])}. "
                "Run `caption-jax inspect` to list them, or increase the limit."
            )
