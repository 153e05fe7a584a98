"""The option types that several commands share, and the functions that parse and check their values."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from caption_jax.common import output_kinds
from caption_jax.common.errors import UserError

DATA_HELP = "A directory, a caption file, .tar or .parquet shards, tfds:NAME or `shapes`."
MODEL_HELP = "A run, an export, pretrained:NAME or a Hugging Face repository."
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Images = Annotated[
    Path | None, Option(help="The directory of the images or region features, if not next to the captions.")
]
ImageColumn = Annotated[str | None, Option(metavar="NAME", help="A table's image column, by name or number.")]
CaptionColumn = Annotated[str | None, Option(metavar="NAME", help="A table's caption column, by name or number.")]
SplitColumn = Annotated[str | None, Option(metavar="NAME", help="A table's split column, by name or number.")]
Beam = Annotated[int | None, Option(help="The beam size; 1 is greedy decoding.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a config key. Repeatable.")]
Meteor = Annotated[bool, Option(help="Compute METEOR if Java is installed.")]
Spice = Annotated[bool, Option("--spice", help="Also compute SPICE, which needs Java 8 to 14 and a download.")]
Metrics = Annotated[str, Option(metavar="A,B", help="More metrics: chair, siglip_score or diversity.")]
Instances = Annotated[list[Path] | None, Option(help="COCO's instance annotations, for chair. Repeatable.")]
Distributed = Annotated[bool, Option("--distributed", help="Join the other hosts of a TPU pod, Slurm or Open MPI.")]
Coordinator = Annotated[str | None, Option(metavar="HOST:PORT", help="For other clusters: the address of host 0.")]
HostCount = Annotated[int | None, Option(help="With --coordinator or --dry-run: the number of hosts.")]
HostIndex = Annotated[int | None, Option(help="With --coordinator: this host's index, from 0.")]
# This hidden argument makes `--set a=1 b=2` equivalent to `--set a=1 --set b=2`.
MoreSettings = Annotated[list[str] | None, Argument(hidden=True, metavar="")]


def parse_overrides(*groups: list[str] | None) -> dict[str, str]:
    """Parse `KEY=VALUE` arguments.

    Args:
        *groups: Lists of arguments, or None. A later value replaces an earlier one for the same key.

    Returns:
        The unparsed values by key.

    Raises:
        UserError: If an argument has no `=`.
    """
    pairs = [text.partition("=") for group in groups for text in group or []]
    if malformed := [key for key, equals, _ in pairs if not equals]:
        raise UserError(f"{malformed[0]} is not a setting. Write --set key=value.")
    return {key.strip(): value.strip() for key, _, value in pairs}


def name_columns(image: str | None, caption: str | None, split: str | None) -> dict[str, Any]:
    """Return the column options as keyword arguments of the Python API."""
    return {"image_column": image, "caption_column": caption, "split_column": split}


def check_output_path(path: Path | None, kind: output_kinds.OutputKind) -> None:
    """Check an output file before a command does any work.

    Args:
        path: The file, or None if the option was omitted.
        kind: The kind of file that the command writes.

    Raises:
        UserError: If `path` cannot be written, or is an existing file of a different kind.
    """
    if path:
        # Imported here so that --help does not load the bucket libraries.
        from caption_jax.common.outputs import check_output

        check_output(path, kind)


def check_plot_path(path: Path | None, kind: output_kinds.OutputKind) -> None:
    """Raise `UserError` if `path`, unless it is None, has no image extension or fails `check_output_path`."""
    if path:
        output_kinds.check_plot_suffix(path)
    check_output_path(path, kind)


def check_report_path(path: Path | None, kind: output_kinds.OutputKind, option: str = "--report") -> None:
    """Check the path of an HTML report before a command does any work.

    Args:
        path: The file, or None if the option was omitted.
        kind: The kind of report that the command writes.
        option: The name of the option, for the error message.

    Raises:
        UserError: If `path` has no HTML extension, or fails `check_output_path`.
    """
    if path and path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"{option} takes the name of an .html file to write, not {path}.")
    check_output_path(path, kind)
