"""Lowers a training step for a mesh of accelerators, and estimates the memory of one of them."""

import math
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from ml_collections import ConfigDict

from caption_jax import ops
from caption_jax.runtime.mesh import DATA_AXIS, DeviceMesh
from caption_jax.runtime.state_layout import StateLayout
from caption_jax.training.abstract_step import AbstractStep, resize_batch
from caption_jax.training.initial_state import create_train_state
from caption_jax.training.parallel_step import compile_step


def count_bytes(tree: Any) -> int:
    """Return the total size of a pytree of arrays or shapes."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _trace_step(layout: StateLayout, state: Any, step: AbstractStep, rows_per_device: int) -> Any:
    mesh = layout.mesh

    def attach_shardings(tree: Any, get_sharding: Any) -> Any:
        shapes = jax.eval_shape(lambda arrays: arrays, tree)
        return jax.tree.map(lambda leaf: leaf.update(sharding=get_sharding(leaf.shape)), shapes)

    batch = resize_batch(step.batch, mesh.device_count * rows_per_device), np.zeros(mesh.device_count, np.int32)
    with ops.use_backend("tpu"):
        return compile_step(layout).trace(
            attach_shardings(state, layout.get_sharding),
            attach_shardings(step.objective, lambda _: NamedSharding(mesh.mesh, PartitionSpec())),
            attach_shardings(batch, lambda _: NamedSharding(mesh.mesh, PartitionSpec(DATA_AXIS))),
        )


def compute_device_budget(config: ConfigDict, step: AbstractStep, device_count: int, batch_size: int) -> dict[str, int]:
    """Lower a step for TPUs, and measure one device's share of it.

    Args:
        config: The run's config.
        step: The step's inputs.
        device_count: The number of devices on all hosts.
        batch_size: The number of rows in a global batch.

    Returns:
        The keys of `plan_training` that concern the model and one device.
    """
    microbatch_count = config.get("microbatches", 1)
    rows_per_device = microbatch_count * math.ceil(batch_size / (device_count * microbatch_count))
    state = jax.eval_shape(
        lambda variables: create_train_state(config, variables, step.objective, step.frozen, 1, 1), step.variables
    )
    layout = StateLayout(DeviceMesh.create_abstract(device_count), config.sharding == "fsdp")
    _trace_step(layout, state, step, rows_per_device).lower(lowering_platforms=("tpu",))
    # Only a device that exists can compile, so one local device stands in for each of the mesh.
    memory = _trace_step(StateLayout(DeviceMesh(1)), state, step, rows_per_device).lower().compile().memory_analysis()
    shards = [
        leaf.update(shape=layout.get_sharding(leaf.shape).shard_shape(leaf.shape)) for leaf in jax.tree.leaves(state)
    ]
    parts = {
        "state_bytes_per_device": count_bytes(shards),
        "frozen_bytes_per_device": count_bytes(step.objective),
        "batch_bytes_per_device": rows_per_device * count_bytes(step.batch),
        # A sharded state is gathered for the step.
        "working_bytes_per_device": memory.temp_size_in_bytes + layout.is_sharded * count_bytes(state.variables),
    }
    return {
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(state.variables["params"])),
        "trainable_parameters": sum(leaf.size for leaf in state.params.values()),
        "batch_per_device": rows_per_device,
        **parts,
        "memory_bytes_per_device": sum(parts.values()),
    }
