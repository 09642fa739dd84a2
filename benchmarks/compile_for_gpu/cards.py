"""Gives JAX H100s that are not there. Programs can be compiled for them, but not run."""

from typing import Any

from jax.experimental import topologies
from jax.sharding import Mesh

from arobust.errors import UserError
from arobust.runtime import devices, failures

# NVIDIA's figures for the H100 SXM, under the names of XLA's GpuTargetConfigProto.
MEMORY_BYTES = 85_049_802_752
_H100 = {
    "platform_name": '"CUDA"',
    "device_description_str": '"NVIDIA H100 80GB HBM3"',
    "runtime_version": {"major": 13},
    "dnn_version_info": {"major": 9, "minor": 22},
    "gpu_device_info": {
        "cuda_compute_capability": {"major": 9},
        "core_count": 132,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.98,
        "device_memory_size": MEMORY_BYTES,
        "memory_bandwidth": 3_352_320_000_000,
        "l2_cache_size": 50 * 2**20,
        "shared_memory_per_core": 228 * 2**10,
        "shared_memory_per_block": 48 * 2**10,
        "shared_memory_per_block_optin": 227 * 2**10,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "threads_per_warp": 32,
        "threads_per_core_limit": 2048,
        "threads_per_block_limit": 1024,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
    },
}


def _text_proto(fields: dict[str, Any]) -> str:
    return " ".join(
        f"{name} {{ {_text_proto(value)} }}" if isinstance(value, dict) else f"{name}: {value}"
        for name, value in fields.items()
    )


def h100_mesh(cards: int) -> Mesh:
    """Returns the data mesh of one machine with this many H100s."""
    try:
        found = topologies.get_topology_desc(platform="cuda", target_config=_text_proto(_H100), topology=f"1x1x{cards}")
    except (RuntimeError, NotImplementedError) as error:
        raise UserError(
            f"XLA's GPU compiler did not load: {failures.first_line(error)}\n"
            "Install it with: pip install '.[gpu-compiler]'"
        ) from error
    return devices.data_mesh(found.devices)
