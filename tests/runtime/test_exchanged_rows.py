"""Rows that are divided among hosts arrive at the devices that use them."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from caption_jax.runtime.exchanged_rows import ExchangedRows, plan_exchange
from caption_jax.runtime.mesh import DATA_AXIS, DeviceMesh


def exchange_with_numpy(plan, table, host_count, device_count):
    """Follow the documented routes: device `h * local + l` sends block `g` to device `g * local + l`."""
    slots, local_count = table[plan.supplied_rows.reshape(device_count, -1)], device_count // host_count
    sent_slots = plan.sent_slots.reshape(device_count, host_count, -1)
    for device, positions in enumerate(plan.received_positions.reshape(device_count, -1)):
        host, local = divmod(device, local_count)
        received = np.concatenate(
            [slots[source][sent_slots[source, host]] for source in range(local, device_count, local_count)]
        )
        yield from np.where(positions >= 0, received[positions], 0)


@given(st.integers(1, 4), st.integers(1, 3), st.integers(1, 60), st.integers(1, 300), st.booleans(), st.integers(0, 99))
def test_plan_reads_only_owned_rows_and_delivers_all(host_count, local_count, batch_size, row_count, is_skewed, seed):
    generator, device_count = np.random.default_rng(seed), host_count * local_count
    owners = generator.integers(1 if is_skewed else host_count, size=row_count)
    indices, table = generator.integers(-1, row_count, (device_count * batch_size, 2)), 1 + np.arange(row_count)
    plan = plan_exchange(indices, owners, host_count, device_count)
    for host, rows in enumerate(np.split(plan.supplied_rows, host_count)):
        assert (owners[rows[rows >= 0]] == host).all()
    assert list(exchange_with_numpy(plan, table, host_count, device_count)) == (indices.ravel() + 1).tolist()


def test_step_receives_the_rows_of_a_global_batch():
    mesh, generator = DeviceMesh(), np.random.default_rng(0)
    table = {"regions": generator.random((9, 3, 2)).astype(np.float16), "mask": generator.random((9, 3)) < 0.5}
    indices, host_count = generator.integers(-1, 9, (3 * mesh.device_count, 2)), -(-mesh.device_count // 2)
    plan = plan_exchange(indices, generator.integers(host_count, size=9), host_count, mesh.device_count)
    rows = ExchangedRows({name: array[plan.supplied_rows] for name, array in table.items()}, *plan[1:])
    for name, array in mesh.map_shards(lambda rows: rows.exchange_arrays(DATA_AXIS))(mesh.shard_batch(rows)).items():
        np.testing.assert_array_equal(array, np.concatenate([table[name], np.zeros_like(table[name][:1])])[indices])
