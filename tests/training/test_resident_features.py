"""Device-resident features train like streamed ones, and the host does not block on the device."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax._src.array import ArrayImpl
from support import QUICK_MATCHING, QUICK_RUN, assert_close, assert_equal, read_latest_arrays

import caption_jax
from caption_jax.features import row_reader
from caption_jax.features.feature_set import FeatureSet
from caption_jax.features.store import FeatureStore
from caption_jax.runtime.batch_runner import ShardedBatchRunner
from caption_jax.runtime.mesh import DATA_AXIS, DeviceMesh
from caption_jax.runtime.table_rows import gather_table_rows
from caption_jax.training import loop


@pytest.fixture
def events(monkeypatch):
    """A list to which "read" is appended whenever the host reads an array from a device."""
    events, read_value = [], ArrayImpl._value.fget
    monkeypatch.setattr(ArrayImpl, "_value", property(lambda array: events.append("read") or read_value(array)))
    device_get = jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda tree: events.append("read") or device_get(tree))
    return events


@settings(max_examples=5)
@given(st.lists(st.integers(-1, 10), min_size=8, max_size=8), st.sampled_from([1, 4]))
def test_gathered_rows_equal_stored_rows(indices, device_count):
    generator = np.random.default_rng(0)
    store = FeatureStore({"name": "rows"})
    mesh = DeviceMesh(device_count)
    stored = {
        str(row): {"regions": generator.random((1 + row % 3, 2)).astype(np.float16), "pooled": np.float16([row])}
        for row in range(11)
    }
    store.add_shard(stored)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(row_reader, "_CHUNK_BYTES", 150)
        reader = row_reader.RowReader(FeatureSet(store, list(stored), ["regions", "pooled"]), mesh, 0.5)
        batch = mesh.shard_batch(reader(np.array(indices)))
    rows = jax.device_get(mesh.map_shards(lambda batch: gather_table_rows(batch, DATA_AXIS))(batch))
    for index, regions, mask, pooled in zip(indices, rows["regions"], rows["mask"], rows["pooled"], strict=True):
        assert_equal(regions[mask], stored[str(index)]["regions"] if index >= 0 else np.zeros((0, 2)))
        assert pooled == max(index, 0)


@pytest.mark.slow
@pytest.mark.parametrize("device_count", [1, 4])
@pytest.mark.parametrize(
    ("config", "overrides"), [("sat_hard", QUICK_RUN | {"length_buckets": 2}), ("camera", QUICK_MATCHING)]
)
def test_resident_and_streamed_features_give_the_same_weights(
    scenes, tmp_path, monkeypatch, config, overrides, device_count
):
    read_rows, residency_flags = row_reader.RowReader.__call__, set()

    def record_residency(reader, *arguments):
        residency_flags.add(reader.is_resident)
        return read_rows(reader, *arguments)

    monkeypatch.setattr("caption_jax.api.train.DeviceMesh", lambda **_: DeviceMesh(device_count))
    monkeypatch.setattr(row_reader.RowReader, "__call__", record_residency)
    for fraction in (0, 0.5):
        # Adam would amplify the rounding error of a gradient that is zero in theory.
        changes = {"epochs": 1, "batch_size": 7, "optimizer.name": "rmsprop", "optimizer.learning_rate": 1e-3}
        caption_jax.train(
            config,
            scenes,
            tmp_path / str(fraction),
            overrides=overrides | changes | {"feature_memory_fraction": fraction},
        )
    assert residency_flags == {False, True}
    assert_close(read_latest_arrays(tmp_path / "0.5"), read_latest_arrays(tmp_path / "0"))


@pytest.mark.slow
def test_steps_upload_only_indices_and_read_once_per_log_entry(scenes, tmp_path, monkeypatch, events):
    train_epoch, add_step, device_put = loop.Trainer._train_steps, loop.MetricsAccumulator.add_step, jax.device_put
    uploads = []

    def record_upload(tree, *arguments):
        uploads.extend(leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, np.ndarray))
        return device_put(tree, *arguments)

    def train_guarded_epoch(trainer, state, steps):
        if trainer.step == 0:
            return train_epoch(trainer, state, steps)
        events.clear()
        with monkeypatch.context() as patch, jax.transfer_guard("disallow"):
            patch.setattr(jax, "device_put", record_upload)
            patch.setattr(loop.MetricsAccumulator, "add_step", lambda *a: events.append("step") or add_step(*a))
            state = train_epoch(trainer, state, steps)
        steps_before_reads.update(events[:index].count("step") for index, kind in enumerate(events) if kind == "read")
        return state

    steps_before_reads = set()
    monkeypatch.setattr(loop.Trainer, "_train_steps", train_guarded_epoch)
    caption_jax.train("sat_hard", scenes, tmp_path, overrides=QUICK_RUN | {"batch_size": 2, "log_every": 10})
    # The epoch has 20 steps. Step 10 is read after later steps have been dispatched.
    assert len(steps_before_reads) == 2 and 10 < min(steps_before_reads) < max(steps_before_reads) == 20
    # One array for each caption length holds the indices and tokens of all steps.
    assert 0 < len(uploads) <= 4 and all(array.dtype == np.int32 and array[:, 0].size < 200 for array in uploads)


def test_inference_dispatches_batches_before_it_reads_results(events):
    mesh = DeviceMesh()
    runner = ShardedBatchRunner(
        lambda scale, rows, index: scale * rows + index, mesh, [mesh.device_count, 2 * mesh.device_count]
    )
    batches = [np.arange(size, dtype=np.float32) for size in (2 * mesh.device_count,) * 4 + (1,)]
    source = (events.append("batch") or batch for batch in batches)
    results = list(runner.run_batches(mesh.replicate_tree(np.float32(3)), source))
    assert_equal(results, [3 * batch + index for index, batch in enumerate(batches)])
    assert events[:4] == ["batch", "batch", "batch", "read"]
