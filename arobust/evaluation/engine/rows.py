"""Moves single rows of a batch to and from the devices, so that the rest of it stays where it is.

Rows travel in chunks of one fixed shape, which hold equally many for each device, so nothing is compiled again.
"""

import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from arobust.runtime import devices

_CHUNKS_IN_A_BATCH = 8


def write(batch: jax.Array, rows: np.ndarray, read: Callable[[np.ndarray], np.ndarray]) -> jax.Array:
    """Returns `batch`, which it uses up, with new values in the ascending `rows`. Every host must call it.

    `read` gives the values for some of the rows. Each host is asked only for those on its own devices.
    """
    mesh = batch.sharding.mesh  # type: ignore[attr-defined]
    for carried, places, local_rows in _chunks(rows, len(batch), mesh):
        values, own = (
            np.zeros((len(local_rows), *batch.shape[1:]), batch.dtype),
            devices.is_own(carried, len(batch), mesh),
        )
        values[places[own]] = read(carried[own])
        batch = _programs(mesh)[0](batch, *devices.put((local_rows, values), devices.batched(mesh)))
    return batch


def read(batch: jax.Array, rows: np.ndarray) -> np.ndarray:
    """Returns the ascending `rows` of `batch`. Every host must call it."""
    mesh, values = batch.sharding.mesh, np.empty((len(rows), *batch.shape[1:]), batch.dtype)  # type: ignore[attr-defined]
    for carried, places, local_rows in _chunks(rows, len(batch), mesh):
        chunk = _programs(mesh)[1](batch, devices.put(local_rows, devices.batched(mesh)))
        values[np.searchsorted(rows, carried)] = devices.fetch(chunk, places)
    return values


def _chunks(rows: np.ndarray, size: int, mesh: Mesh) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yields the rows in each chunk, their places in it, and for every place its row within the device's own part.

    An empty place has a row that is out of bounds.
    """
    per_device = size // mesh.size
    width = max(per_device // _CHUNKS_IN_A_BATCH, min(per_device, 4))
    device, local = np.divmod(rows, per_device)
    number, rank = np.divmod(np.arange(len(rows)) - np.searchsorted(device, device), width)
    for chosen in (number == each for each in np.unique(number)):
        places, local_rows = (device * width + rank)[chosen], np.full(mesh.size * width, per_device, np.int32)
        local_rows[places] = local[chosen]
        yield rows[chosen], places, local_rows


@functools.cache
def _programs(mesh: Mesh) -> tuple[Callable, Callable]:
    on_each_device = functools.partial(
        jax.shard_map, mesh=mesh, in_specs=PartitionSpec("data"), out_specs=PartitionSpec("data")
    )
    scatter = on_each_device(lambda part, rows, values: part.at[rows].set(values, mode="drop"))
    gather = on_each_device(lambda part, rows: part.at[rows].get(mode="clip"))
    split = devices.batched(mesh)
    return jax.jit(scatter, donate_argnums=0, out_shardings=split), jax.jit(gather, out_shardings=split)
