"""Measures how much the moving-average baseline reduces the variance of hard attention's gradient.

Usage: `python -m caption_jax.bench.gradient_variance RUN...`, for runs of `sat_hard`.
"""

import json
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from caption_jax.common.errors import UserError
from caption_jax.common.files import PathLike
from caption_jax.data.batches import Batch
from caption_jax.data.formats.columns import ReadOptions
from caption_jax.data.reading import Selection
from caption_jax.inference.loaded_model import LoadedModel
from caption_jax.runtime.compilation import compile_function, configure_process
from caption_jax.runtime.mesh import DeviceMesh
from caption_jax.storage.checkpoints import Checkpoints
from caption_jax.storage.run_directory import RunDirectory
from caption_jax.training.captioning import build_batch_source, build_objective
from caption_jax.training.objectives import HardAttention

_ATTENTION_MODULES = ("attention", "keys_0", "keys_1", "query")


def _read_training_batch(model: LoadedModel) -> Batch:
    """Return a batch of the first training images."""
    dataset, directory = model.training_data.locate_dataset(None, None, ReadOptions(), Selection("train"))
    usable = [record for record in dataset.select_split("train") if not model.training_data.is_skipped(record)]
    records = usable[: model.config.batch_size]
    captions = [list(map(model.vocabulary.encode_text, record.captions)) for record in records]
    read_features = model.load_features(records, directory).read_batch
    special_tokens = model.vocabulary.special_tokens
    return build_batch_source(model.config, captions, read_features, DeviceMesh(1), special_tokens).build_batch(0)


def measure_gradient_variance(run: PathLike, sample_count: int = 64) -> dict[str, float]:
    """Compute the variance of the attention model's gradient on one batch, at the latest checkpoint.

    Args:
        run: A run with hard attention.
        sample_count: The number of keys. Each draws the locations and the dropout masks.

    Returns:
        The sums of the parameters' variances `with_baseline` and `without_baseline`, and the second's `ratio` to the
        first.

    Raises:
        UserError: `run` cannot be read, or was not trained with hard attention.
    """
    configure_process()
    model = LoadedModel(run, {})
    if not model.config.model.get("hard") or model.config.stage != "xe":
        raise UserError(f"{run} has no baseline. Pass a run with model.hard=true and stage=xe.")
    objective = build_objective(model.config, model.module, [], 1)
    assert isinstance(objective, HardAttention)
    # Only the latest checkpoint has the baseline, which must match the weights.
    arrays = Checkpoints(RunDirectory(run).latest).restore_arrays()
    baseline = arrays["objective_state/baseline"]
    variables = traverse_util.unflatten_dict(
        {path.partition("/")[2]: array for path, array in arrays.items() if path.startswith(("params/", "frozen/"))},
        "/",
    )

    def compute_gradient(variables: Any, batch: Batch, key: jax.Array, baseline: jax.Array) -> jax.Array:
        def compute_loss(attention: Any) -> jax.Array:
            state = objective.initial_state() | {"baseline": baseline}
            return objective(variables | {"params": variables["params"] | attention}, batch, key, state)[0].mean()

        attention = {name: value for name, value in variables["params"].items() if name in _ATTENTION_MODULES}
        return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(jax.grad(compute_loss)(attention))])

    function, batch = compile_function(compute_gradient), _read_training_batch(model)
    keys = jax.random.split(jax.random.key(0), sample_count)
    with_baseline, without_baseline = (
        float(np.var([function(variables, batch, key, np.float32(value)) for key in keys], 0, ddof=1).sum())
        for value in (baseline, 0)
    )
    ratio = without_baseline / with_baseline
    return {"with_baseline": with_baseline, "without_baseline": without_baseline, "ratio": ratio}


if __name__ == "__main__":
    for path in sys.argv[1:]:
        print(json.dumps({"run": path} | measure_gradient_variance(path)))
