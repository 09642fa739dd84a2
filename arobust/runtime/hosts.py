"""Lets several processes run one job. Each process is called a host here, though a machine may have several.

All of them run the same code on their share of each batch. Only the first, the leader, reads or writes the run
directory, so the others need no access to it. A function here that talks to the others must be called by all of them,
in the same order. With a single process, nothing is sent.
"""

import ipaddress
import logging
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import jax
import numpy as np
from flax import serialization
from jax.experimental import multihost_utils

from arobust.errors import UserError, unknown
from arobust.runtime import failures, slurm, tuning

logger = logging.getLogger(__name__)

T = TypeVar("T")

CLUSTERS = ("slurm", "gcetpu", "gketpu")  # JAX's names
_LARGEST_MESSAGE = 2**25  # bytes; a longer one goes in parts, since it passes through the devices' memory
_SHUTDOWN_SECONDS = 5


def join(*, cluster: str | None, address: str | None, processes: int | None, process_id: int | None) -> None:
    """Connects to the other hosts. Call it before using any device. A cluster is detected only if one is named."""
    if cluster is not None and cluster not in CLUSTERS:
        raise unknown("cluster", cluster, CLUSTERS)
    if cluster is None and None in (address, processes, process_id):
        raise UserError("Give all of --coordinator_address, --num_processes and --process_id, or give --cluster.")
    if processes is not None and not 0 <= (process_id or 0) < processes:
        raise UserError(f"--process_id counts from 0 and is below --num_processes. They are {process_id}, {processes}.")
    # A coordinator on loopback need not listen on the machine's other interfaces.
    bind_address = address if address is not None and _is_loopback(address) else None
    logger.info("Waiting for the other hosts%s.", f" at {address}" if address else "")
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from `stopping`
    own_gpus = slurm.own_gpus(os.environ) if cluster == "slurm" else None
    try:
        jax.distributed.initialize(
            address,
            processes,
            process_id,
            local_device_ids=own_gpus,
            cluster_detection_method=cluster or "deactivate",
            coordinator_bind_address=bind_address,
        )
    except (ValueError, KeyError, RuntimeError) as error:
        hint = f"Start the command from within the {cluster} job" if cluster else "Check the address and its port"
        raise UserError(f"Cannot join the other hosts: {failures.quote(error)}\n{hint}.") from error
    if tuning.keeps_compiled_programs() and count() > 1:
        # Only the leader fills the cache. On GPUs, the others would compile and wait for it for ever.
        jax.config.update("jax_enable_compilation_cache", False)
    # The first exchange opens the connections, and times out unless all hosts come to it at about the same time.
    highest(0)
    if not is_leader() and not logger.isEnabledFor(logging.DEBUG):
        logging.getLogger("arobust").setLevel(logging.ERROR)


def _is_loopback(address: str) -> bool:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise UserError(f"--coordinator_address is {address!r}. Give the first host and a free port, as in node0:1234.")
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def leave(status: int) -> NoReturn:
    """Ends a process whose job has failed. At an ordinary exit, JAX would wait minutes for hosts that are gone."""
    sys.stdout.flush()
    sys.stderr.flush()
    shutdown = threading.Thread(target=jax.distributed.shutdown, daemon=True)
    shutdown.start()
    shutdown.join(_SHUTDOWN_SECONDS)
    os._exit(status)


def count() -> int:
    # `process_count` alone would claim the accelerator, which a sweep must leave to its runs.
    return jax.process_count() if jax.distributed.is_initialized() else 1


def index() -> int:
    return jax.process_index() if count() > 1 else 0


def is_leader() -> bool:
    return index() == 0


def highest(*numbers: int) -> list[int]:
    """Returns the maximum of each of `numbers` over all hosts. Every host must call it."""
    own = np.array(numbers, np.int32)
    return (own if count() == 1 else multihost_utils.process_allgather(own).max(0)).tolist()


def gather(value: T) -> list[T]:
    """Returns every host's `value`, in host order. A value is an array, a JSON scalar, or lists and dicts of those."""
    if count() == 1:
        return [value]
    message = serialization.msgpack_serialize(value)
    lengths = multihost_utils.process_allgather(np.int32(len(message)))
    messages = multihost_utils.process_allgather(_padded(message, int(lengths.max())))
    return [serialization.msgpack_restore(row[:size].tobytes()) for row, size in zip(messages, lengths, strict=True)]


def on_each(function: Callable[[], T]) -> T:
    """Calls `function` on every host. If it raises on one, all of them stop with that error's message.

    `function` must not itself talk to other hosts.
    """
    try:
        result = function()
    except Exception as error:
        gather(failures.explain(error) or f"{error!r}\nIts log has the traceback.")
        raise
    for host, message in enumerate(gather("")):
        if message:
            raise UserError(f"On host {host}: {message}")
    return result


def from_leader(function: Callable[[], T]) -> T:
    """Calls `function` on the leader alone, and gives every host its result (a value as for `gather`) or error."""
    if count() == 1:
        return function()
    result: Any = on_each(function if is_leader() else lambda: None)
    message = serialization.msgpack_serialize(result)
    length, parts = gather(len(message))[0], []
    for start in range(0, length, _LARGEST_MESSAGE):
        size = min(length - start, _LARGEST_MESSAGE)
        part = multihost_utils.broadcast_one_to_all(_padded(message[start : start + size], size))
        parts.append(part[:size].tobytes())
    return result if is_leader() else serialization.msgpack_restore(b"".join(parts))


def check_same(values: dict[str, Any]) -> None:
    """Raises unless every host passes the same values. Hosts that disagree would hang, or train on a mixture."""
    leaders, *others = gather({name: repr(value) for name, value in values.items()})
    for host, theirs in enumerate(others, 1):
        for name in leaders:
            if theirs.get(name) != leaders[name]:
                raise UserError(
                    f"The hosts disagree about {name}: host 0 has {leaders[name]} and host {host} {theirs.get(name)}.\n"
                    "Give all of them the same command, data and version of arobust."
                )


def _padded(message: bytes, size: int) -> np.ndarray:
    """Pads a message to a power of two that holds `size` bytes, since each new length compiles a program."""
    return np.frombuffer(message.ljust(1 << max(size - 1, 255).bit_length(), b"\0"), np.uint8)
