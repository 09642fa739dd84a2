"""The data mesh: weights are copied to every device, and batches are split among them."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from arobust import process


def data_mesh(devices: Sequence[jax.Device] | None = None) -> Mesh:
    # Not `jax.make_mesh`, whose explicit axes make ordinary indexing an error in users' models.
    return Mesh(np.array(devices or jax.local_devices()), ("data",))


def training_mesh(batch_size: int) -> Mesh:
    """All devices. But a CPU that we split unasked is no reason to refuse an odd batch."""
    mesh = data_mesh()
    return data_mesh(jax.local_devices()[:1]) if process.has_split_cpu() and batch_size % mesh.size else mesh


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
