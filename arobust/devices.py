"""The data mesh: weights are copied to every device, and batches are split among them."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from arobust import process

_LEAST_SPLIT_SIZE = 16


def data_mesh(devices: Sequence[jax.Device] | None = None) -> Mesh:
    # Not `jax.make_mesh`, whose explicit axes make ordinary indexing an error in users' models.
    return Mesh(np.array(devices or jax.local_devices()), ("data",))


def mesh_for(image_size: int, batch_size: int = 0) -> Mesh:
    """All devices. But a CPU that we split unasked stays whole for an odd batch, and for images too small to gain."""
    mesh = data_mesh()
    suits_split = image_size >= _LEAST_SPLIT_SIZE and batch_size % mesh.size == 0
    return data_mesh(jax.local_devices()[:1]) if process.has_split_cpu() and not suits_split else mesh


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def batched(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec("data"))


def is_cpu(mesh: Mesh) -> bool:
    return mesh.devices.flat[0].platform == "cpu"


def describe(mesh: Mesh) -> str:
    return f"{mesh.size} x {mesh.devices.flat[0].device_kind}"


def compiler_options(mesh: Mesh) -> dict[str, int]:
    # XLA uses only half of an AVX-512 register unless asked. Other processors ignore this.
    return {"xla_cpu_prefer_vector_width": 512} if is_cpu(mesh) else {}
