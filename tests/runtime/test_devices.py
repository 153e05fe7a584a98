"""Data-parallel training gives the same results on any number of devices."""

import jax
import numpy as np
import optax
import pytest
from support import CAPTIONERS, assert_close, create_random_batch, create_random_variables, disable_dropout

from caption_jax.runtime.mesh import DATA_AXIS, DeviceMesh
from caption_jax.runtime.state_layout import StateLayout
from caption_jax.training.objectives import CrossEntropy, HardAttention
from caption_jax.training.parallel_step import compile_step
from caption_jax.training.step import TrainState, compute_global_gradients, train_step


def create_padded_batch():
    """Return a batch of seven images and one padding row."""
    batch = create_random_batch(8)
    batch.lengths[7] = 0
    return batch


def shard_for_pmap(batch):
    return jax.tree.map(lambda leaf: leaf.reshape(4, 2, *leaf.shape[1:]), batch)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sat_soft", "sca_cnn", "aoanet"])
def test_gradients_on_one_device_equal_those_on_four_and_under_pmap(name):
    module = disable_dropout(CAPTIONERS[name])
    padded_batch = create_padded_batch()
    batch = jax.tree.map(lambda leaf: leaf[:7], padded_batch)
    objective = CrossEntropy(module, label_smoothing=0.1, doubly_stochastic=0.2)
    state = TrainState.create(create_random_variables(module), optax.sgd(1.0), objective)

    def compute_on_mesh(mesh, batch):
        replicated_state = mesh.replicate_tree(jax.device_get(state))
        return mesh.map_step(compute_global_gradients)(replicated_state, objective, mesh.shard_batch(batch))

    def compute_loss(params):
        return objective(state.replace(params=params).variables, batch, jax.random.key(0), {})[0].mean()

    expected = compute_on_mesh(DeviceMesh(1), batch)
    assert expected[1]["loss"].count == batch.lengths.sum()
    assert_close(compute_on_mesh(DeviceMesh(4), padded_batch), expected)

    compute_with_pmap = jax.pmap(compute_global_gradients, DATA_AXIS, in_axes=(None, None, 0))
    pmap_results = compute_with_pmap(state, objective, shard_for_pmap(padded_batch))
    assert_close(jax.tree.map(lambda leaf: np.asarray(leaf)[3], pmap_results), expected)
    assert_close(expected[0], jax.jit(jax.grad(compute_loss))(state.params))


@pytest.mark.slow
def test_sharded_state_gets_the_replicated_update_in_a_quarter_of_the_memory():
    module, mesh = CAPTIONERS["aoanet"], DeviceMesh(4)
    objective = CrossEntropy(module)
    # The update is linear in the clipped gradient, so it shows an error in the gradient or in its norm.
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(1.0, momentum=0.9))
    initial_state = jax.device_get(TrainState.create(create_random_variables(module), optimizer, objective))
    inputs = mesh.shard_batch((create_padded_batch(), np.arange(4, dtype=np.int32)))
    results, device_bytes = [], []
    for layout in (StateLayout(mesh), StateLayout(mesh, is_sharded=True)):
        state, metrics, vote_sum = compile_step(layout)(layout.place_tree(initial_state), objective, inputs)
        results.append(layout.fetch_tree((state, metrics, vote_sum)))
        device_bytes.append(sum(leaf.addressable_data(0).nbytes for leaf in jax.tree.leaves(state)))
    assert_close(*results)
    assert results[1][2] == 6 and device_bytes[1] < 0.27 * device_bytes[0]


@pytest.mark.slow
def test_reinforce_baseline_is_averaged_over_devices():
    module = disable_dropout(CAPTIONERS["sat_hard"]).clone(expectation_rate=0.0)
    objective, batch = HardAttention(module), create_padded_batch()
    state = TrainState.create(create_random_variables(module), optax.sgd(0.1), objective)
    run_step = jax.pmap(train_step, DATA_AXIS, in_axes=(None, None, 0))
    state, metrics = jax.device_get(run_step(state, objective, shard_for_pmap(batch)))
    assert (metrics["loss"].count == batch.lengths.sum()).all()
    assert_close(state.objective_state["baseline"], np.full(4, 0.1 * metrics["loss"].mean()[0]))
