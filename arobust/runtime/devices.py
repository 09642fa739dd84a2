"""The data mesh: weights are copied to every device, and batches are split among them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jaxlib
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from arobust.errors import UserError
from arobust.runtime import hosts, tuning

_LEAST_SPLIT_SIZE = 16


def data_mesh(devices: Sequence[jax.Device] | None = None) -> Mesh:
    """Returns a mesh with the single axis "data", by default over this host's devices."""
    # Not `jax.make_mesh`, whose explicit axes make ordinary indexing an error in users' models.
    return Mesh(np.array(devices or jax.local_devices()), ("data",))


def mesh_for(image_size: int, batch_size: int = 0) -> Mesh:
    """Returns the mesh for a job: the devices of all hosts, in the order of the hosts.

    If arobust itself made two CPU devices, it uses one when the batch does not divide, or the images are too small
    to gain from two.
    """
    if jax.process_count() > hosts.count():
        raise UserError(
            f"This machine is one of {jax.process_count()} in a pod, and each would work alone.\n"
            "Add --cluster=gcetpu or gketpu, or call jax.distributed.initialize. For `verify`, set JAX_PLATFORMS=cpu."
        )
    by_host = [jax.local_devices()]
    if hosts.count() > 1:
        by_host = [[device for device in jax.devices() if device.process_index == i] for i in range(hosts.count())]
    if len({len(own) for own in by_host}) > 1:
        raise UserError(f"The hosts have {[len(own) for own in by_host]} devices. Give every host the same number.")
    suits_split = image_size >= _LEAST_SPLIT_SIZE and batch_size % sum(map(len, by_host)) == 0
    most = 1 if tuning.has_split_cpu() and not suits_split else None
    return data_mesh([device for own in by_host for device in own[:most]])


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def batched(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec("data"))


def is_own(rows: np.ndarray, batch_size: int, mesh: Mesh) -> np.ndarray:
    """Returns, for each of these rows of a batch, whether it lies on one of this host's devices."""
    return rows * hosts.count() // batch_size == hosts.index() if mesh.is_multi_process else np.ones(len(rows), bool)


def put(tree: Any, sharding: NamedSharding, *, may_alias: bool | None = None) -> Any:
    """Places arrays on the devices. Every host passes whole arrays, and only its own devices' part is read."""
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding, may_alias=may_alias)

    def put_one(value: Any) -> jax.Array:
        value = value if isinstance(value, jax.Array) else np.asarray(value)
        return jax.make_array_from_callback(value.shape, sharding, lambda part: value[part].copy())

    return jax.tree.map(put_one, tree)


def put_shares(tree: Any, mesh: Mesh) -> Any:
    """Assembles a batch on the devices from the rows that each host passes as its share."""
    return jax.make_array_from_process_local_data(batched(mesh), tree)


def fetch(tree: Any, rows: np.ndarray | None = None) -> Any:
    """Returns NumPy copies of batched arrays, or of the given ascending `rows`. Every host must call it."""
    arrays, structure = jax.tree.flatten(tree)
    mesh, size = arrays[0].sharding.mesh, len(arrays[0])
    if not mesh.is_multi_process:
        return jax.tree.map(lambda array: array.copy() if rows is None else array[rows], jax.device_get(tree))
    rows = np.arange(size) if rows is None else rows
    places = rows[is_own(rows, size, mesh)] % (size // hosts.count())

    def own_rows(array: jax.Array) -> np.ndarray:
        shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start)
        return np.concatenate([shard.data for shard in shards])[places]

    by_host = hosts.gather([own_rows(array) for array in arrays])
    return jax.tree.unflatten(structure, [np.concatenate(parts) for parts in zip(*by_host, strict=True)])


def is_cpu(mesh: Mesh) -> bool:
    return mesh.devices.flat[0].platform == "cpu"


def is_gpu(mesh: Mesh) -> bool:
    return mesh.devices.flat[0].platform == "gpu"


def least_memory(mesh: Mesh) -> int:
    """Returns the bytes that JAX may use on the smallest device of the mesh. Every host must call it."""
    # Some accelerators report no limit, and few have less than 4 GiB.
    own = min((device.memory_stats() or {}).get("bytes_limit", 4 * 2**30) for device in mesh.local_devices)
    return min(hosts.gather(own)) if mesh.is_multi_process else own


def describe(mesh: Mesh) -> str:
    """Returns the number and kind of the devices, such as "2 x cpu"."""
    return f"{mesh.size} x {mesh.devices.flat[0].device_kind}"


def compile_for(
    mesh: Mesh,
    function: Callable,
    *,
    at_highest: bool = True,
    built_in: bool = False,
    is_minor: bool = False,
    **options: Any,
) -> jax.stages.Wrapped:
    """Jits a function of batches. With `at_highest`, it multiplies at full float32 precision whatever is set.

    Without, a GPU multiplies in TF32 and a TPU in bfloat16, which is several times faster. A function that
    `is_minor` takes little of the time, so a CPU optimises it less, and compiles it in half the time.
    """
    function = jax.default_matmul_precision("highest")(function) if at_highest else function
    for_xla = compiler_options(mesh, alone=True, built_in=built_in)
    if is_minor and is_cpu(mesh):
        for_xla["xla_backend_optimization_level"] = 1
        for_xla |= {"xla_cpu_use_fusion_emitters": False} if jaxlib.__version__.startswith("0.10.") else {}
    return jax.jit(function, out_shardings=batched(mesh), compiler_options=for_xla, **options)


def compiler_options(mesh: Mesh, *, alone: bool = False, built_in: bool = False) -> dict[str, Any]:
    """Returns XLA's options for a program on this mesh.

    With `alone`, a single CPU device uses all cores. `built_in` says that the network is one of arobust's own.
    """
    if is_gpu(mesh) and not built_in:
        # This pass makes one kernel of a norm. Fusing those takes the compiler hours unless each stands between
        # optimization barriers, as the zoo's do.
        return {"xla_disable_hlo_passes": "triton-softmax-rewriter"}
    if not is_cpu(mesh):
        return {}
    # XLA uses only half of an AVX-512 register unless asked. Other processors ignore this.
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    if alone and mesh.size == 1 and tuning.usable_cores() > 1 and jaxlib.__version__.startswith("0.10."):
        # That version's YNNPACK convolutions use one core. This leaves the library only the matrix products.
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    return options
