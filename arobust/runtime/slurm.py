"""Finds which GPUs are a Slurm task's own.

JAX gives each task the GPU with the number of its rank on the node. That is right only if every task sees all of the
node's GPUs, and there is a task for each.
"""

from collections.abc import Mapping


def own_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """Returns the task's GPUs as numbers among those that it sees, or None to leave the choice to JAX."""
    visible = len([name for name in environment.get("CUDA_VISIBLE_DEVICES", "").split(",") if name])
    if not visible or "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    tasks, nodes = (int(environment.get(name, 1)) for name in ("SLURM_NTASKS", "SLURM_STEP_NUM_NODES"))
    tasks_here = -(-tasks // nodes)
    if visible == 1 or tasks_here == 1 or environment.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2] == str(visible):
        return list(range(visible))
    share, rank = visible // tasks_here, int(environment.get("SLURM_LOCALID", 0))
    return list(range(rank * share, (rank + 1) * share)) or None
