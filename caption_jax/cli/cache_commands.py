"""The commands of `caption-jax cache`."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer
from rich import filesize
from typer import Argument, Option

import caption_jax
from caption_jax.cli.options import AsJson
from caption_jax.cli.printing import print_line
from caption_jax.common import console

app = typer.Typer(help="List or prune feature stores and compiled code.", no_args_is_help=True, rich_markup_mode=None)


def _print_entries(entries: Sequence[Mapping[str, Any]], as_json: bool) -> str:
    """Print one line per entry, and return their total size."""
    for entry in entries:
        line = f"{filesize.decimal(entry['bytes']):>10}  {(entry['last_used'] or '')[:10]:<10}  {entry['name']}"
        print_line(json.dumps(entry) if as_json else line)
    return filesize.decimal(sum(entry["bytes"] for entry in entries))


@app.command("list")
def list_entries(as_json: AsJson = False) -> None:
    """Print the size, last use and name of each cache entry."""
    from caption_jax.common.files import get_cache_directory

    console.log_info(f"{_print_entries(caption_jax.list_cache(), as_json)} in {get_cache_directory()}")


@app.command("prune")
def prune_entries(
    names: Annotated[list[str] | None, Argument(help="Entries, or kinds such as `features`. By default, all.")] = None,
    unused_days: Annotated[
        float | None, Option(help="Delete only what has been unused this long. The default is 30, or 0 with NAMES.")
    ] = None,
    everything: Annotated[bool, Option("--all", help="The same as --unused-days 0.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Delete nothing, and print what would be deleted.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete cached data, which is computed again when it is needed."""
    entries = caption_jax.prune_cache(names or (), unused_days=0 if everything else unused_days, dry_run=dry_run)
    console.log_info(f"{'Would delete' if dry_run else 'Deleted'} {_print_entries(entries, as_json)}.")
    if not (names or everything or unused_days is not None):
        console.log_info("Data that was used in the last 30 days is kept. To delete it too, add --all.")
