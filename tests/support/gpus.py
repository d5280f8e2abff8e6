"""NVIDIA cards for XLA's GPU compiler, which needs JAX's plugin but no card or driver.

Nothing is autotuned this way, so a real card may choose other kernels for its products.
"""

import importlib.util
from collections import namedtuple

import jax
import pytest
from jax.experimental import topologies

Card = namedtuple("Card", "name major minor sms lanes threads shared_kib l2_mib ghz gb_per_s gib")
CARDS = {
    "t4": Card("Tesla T4", 7, 5, 40, 64, 1024, 64, 4, 1.59, 320, 15),
    "l4": Card("NVIDIA L4", 8, 9, 58, 128, 1536, 100, 48, 2.04, 300, 22),
    "a100": Card("NVIDIA A100", 8, 0, 108, 64, 2048, 164, 40, 1.41, 1555, 39),
    "h100": Card("NVIDIA H100", 9, 0, 132, 128, 2048, 228, 50, 1.98, 3352, 79),
}
NO_AUTOTUNING = {"xla_gpu_autotune_level": 0}  # which Colab's compiler has to be told
needs_compiler = pytest.mark.skipif(
    not any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13)),
    reason="needs the cuda or cuda13 extra",
)


def default_dtype(card):
    return "float32" if card == "t4" else "bfloat16"


def _text_proto(fields):
    return " ".join(
        f"{name} {{ {_text_proto(value)} }}" if isinstance(value, dict) else f"{name}: {value}"
        for name, value in fields.items()
    )


def devices(key, count=1):
    card = CARDS[key]
    name = f'"{card.name}"'
    capability = {"major": card.major, "minor": card.minor}
    if card.major >= 9:
        capability["feature_extension"] = "ACCELERATED_FEATURES"
    reserved = 1024 if card.major >= 8 else 0  # of each block's shared memory, from Ampere on
    info = {
        "cuda_compute_capability": capability,
        "core_count": card.sms,
        "fpus_per_core": card.lanes,
        "clock_rate_ghz": card.ghz,
        "memory_bandwidth": card.gb_per_s * 10**9,
        "device_memory_size": card.gib * 2**30,
        "l2_cache_size": card.l2_mib * 2**20,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": card.threads,
        "shared_memory_per_core": card.shared_kib * 1024,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": card.shared_kib * 1024 - reserved,
        **{f"registers_per_{unit}_limit": 2**16 for unit in ("core", "block")},
        **{f"block_dim_limit_{axis}": 2**31 - 1 if axis == "x" else 65535 for axis in "xyz"},
    }
    if jax.__version_info__ >= (0, 8):  # Colab's compiler refuses these
        info |= {
            "name": name,
            "mem_clock_ghz": 2.6,
            "max_blocks_per_multiprocessor": 32,
            "reserved_shared_memory_per_block": reserved,
            **{f"thread_dim_limit_{axis}": 64 if axis == "z" else 1024 for axis in "xyz"},
            **{
                f"{part}_version": '"13.0.0"'
                for part in ("driver", "runtime", "compile_time_toolkit")
            },
            "dnn_version": '"9.26.0"',
            "cub_version": '"3.1.2"',
        }
    target = {
        "platform_name": '"CUDA"',
        "device_description_str": name,
        "gpu_device_info": info,
        "dnn_version_info": {"major": 9, "minor": 26},
    }
    config = _text_proto(target)
    return topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=f"1x1x{count}"
    ).devices
