"""`sweep`: trains a grid of settings with several seeds, and compares the results."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

import jax
from ml_collections import ConfigDict

from caption_jax.api.compare import check_resample_count, compare
from caption_jax.api.train import train
from caption_jax.common import console
from caption_jax.common.errors import UserError, format_names
from caption_jax.common.files import PathLike, hash_json
from caption_jax.common.paths import resolve_path
from caption_jax.config.items import serialize_config
from caption_jax.config.loader import load_config
from caption_jax.data.records import SPLITS

MAX_RUN_COUNT = 1000
_MAX_NAME_LENGTH = 200


def sweep(
    config: PathLike | ConfigDict,
    data: PathLike,
    out: PathLike,
    grid: Mapping[str, Sequence[Any]] | None = None,
    *,
    seeds: int = 3,
    split: str = "test",
    images: PathLike | None = None,
    init: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    resamples: int = 1000,
    image_column: str | None = None,
    caption_column: str | None = None,
    split_column: str | None = None,
) -> dict[str, Any]:
    """Train each combination of values with each seed, and compare them. Repeat the call to resume or extend it.

    Args:
        config: As for `train`.
        data: As for `train`.
        out: The directory of the runs, which are named `KEY=VALUE,KEY=VALUE/seedN`.
        grid: The values of each dotted key. The combination of the first values is the baseline.
        seeds: The number of consecutive seeds, starting with the config's.
        split: The split to compare on. Use `val` to choose hyperparameters.
        images: As for `train`.
        init: As for `train`.
        overrides: Config values for all runs.
        resamples: As for `compare`.
        image_column: As for `train`.
        caption_column: As for `train`.
        split_column: As for `train`.

    Returns:
        The result of `compare`.

    Raises:
        UserError: If the grid is invalid or has over 1,000 runs, or as `train` and `compare` do.
    """
    check_resample_count(resamples)
    if split not in SPLITS:
        raise UserError(f"--split must be one of {format_names(SPLITS)}, not {split}.")
    overrides = dict(overrides or {})
    points = _list_grid_points(config, grid or {}, overrides, seeds)
    first_seed = load_config(config, overrides | next(iter(points.values()))).seed
    options: dict[str, Any] = {"image_column": image_column, "caption_column": caption_column}
    options |= {"split_column": split_column, "images": images}
    runs: dict[str, list[PathLike]] = {name: [] for name in points}
    # Every setting gets its first seed before any gets its second, so that a partial sweep can be compared.
    for number, (seed, name) in enumerate(itertools.product(range(first_seed, first_seed + seeds), points), 1):
        runs[name].append(run := resolve_path(out) / _encode_directory_name(name) / f"seed{seed}")
        console.log_info(f"Run {number} of {seeds * len(points)}: {name}, seed {seed}")
        train(config, data, run, init=init, overrides=overrides | points[name] | {"seed": seed}, **options)
        # Later runs load the same executables from the persistent cache.
        jax.clear_caches()
    return compare(runs, data, split, resamples=resamples, **options)


def _list_grid_points(
    config: PathLike | ConfigDict, grid: Mapping[str, Sequence[Any]], overrides: Mapping[str, Any], seed_count: int
) -> dict[str, dict[str, Any]]:
    """Return the overrides of each combination by name, after validating all of them."""
    if invalid := [
        key for key, values in grid.items() if key in ("seed", *overrides) or isinstance(values, str) or not values
    ]:
        raise UserError(f"--grid {invalid[0]} needs a list of values, and a key other than seed and those of --set.")
    if not 1 <= (run_count := seed_count * math.prod(map(len, grid.values()))) <= MAX_RUN_COUNT:
        raise UserError(
            f"A sweep must have from 1 to {MAX_RUN_COUNT:,} runs, not {run_count}. Check --grid and --seeds."
        )
    points, digests = {}, set()
    for values in itertools.product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        name = ",".join(
            f"{key}={str(value).lower() if isinstance(value, bool) else value}" for key, value in point.items()
        )
        if (digest := hash_json(serialize_config(load_config(config, {**overrides, **point})))) in digests:
            raise UserError(f"--grid lists the settings {name} twice. List each value once.")
        digests.add(digest)
        points[name or "default"] = point
    return points


def _encode_directory_name(name: str) -> str:
    encoded = quote(name, safe="=,")
    return encoded if len(encoded) <= _MAX_NAME_LENGTH else f"{encoded[: _MAX_NAME_LENGTH - 9]}-{hash_json(name)[:8]}"
