"""What `--hosts` asks of JAX. No cluster is contacted."""

from types import SimpleNamespace

import jax
import pytest

from jaxslide.cli.compilations import remember_compilations
from jaxslide.cli.setup import join_hosts


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [0, 1, 2]),
        ({"SLURM_NTASKS": "6"}, None),  # JAX's own rule: one GPU for each task
        ({"JAX_LOCAL_DEVICE_IDS": "1"}, None),
        ({"CUDA_VISIBLE_DEVICES": ""}, None),
        ({"SLURM_NTASKS": "", "SLURM_STEP_NUM_NODES": ""}, None),
    ],
)
def test_a_slurm_task_that_is_alone_on_its_node_takes_every_gpu(monkeypatch, changes, expected):
    job = {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "2", "CUDA_VISIBLE_DEVICES": "4,5,7"}
    for name, value in (job | changes).items():
        monkeypatch.setenv(name, value)
    asked = {}
    monkeypatch.setattr(jax.distributed, "initialize", asked.update)
    join_hosts("auto")
    assert asked == {"local_device_ids": expected}


@pytest.mark.parametrize("hosts", [1, 2])
def test_only_a_single_host_keeps_programs_in_a_folder_of_its_own(monkeypatch, hosts):
    settings = {"jax_compilation_cache_dir": None}
    with monkeypatch.context() as patch:
        patch.setattr(jax, "config", SimpleNamespace(values=settings, update=settings.__setitem__))
        patch.setattr(jax, "process_count", lambda: hosts)
        remember_compilations()
    assert bool(settings["jax_compilation_cache_dir"]) == (hosts == 1)
