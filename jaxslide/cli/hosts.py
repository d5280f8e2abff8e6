"""`--hosts`: one command on several machines."""

import os
import sys

import jax

from jaxslide.storage.hosts import Hosts


def join_hosts(cluster: str | tuple[str, int, int] | None) -> Hosts:
    """Wait for the other hosts, before anything touches a device. Only the first prints results."""
    if isinstance(cluster, tuple):
        jax.distributed.initialize(
            *cluster, coordinator_bind_address=cluster[0], cluster_detection_method="deactivate"
        )
    elif cluster:
        try:
            jax.distributed.initialize(local_device_ids=_gpus_of_a_lone_task())
        except ValueError as error:
            raise ValueError(
                f"--hosts auto found no cluster ({error}). Give FIRST_HOST:PORT,COUNT,INDEX."
            ) from None
    hosts = Hosts(jax.process_count() if cluster else 1)
    if not hosts.is_first:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return hosts


def _gpus_of_a_lone_task() -> list[int] | None:
    """JAX gives each Slurm task one GPU. A task that has a node to itself should take them all."""
    tasks, nodes = (os.environ.get(f"SLURM_{name}") for name in ("NTASKS", "STEP_NUM_NODES"))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not tasks or tasks != nodes or not visible or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    return list(range(len(visible.split(","))))
