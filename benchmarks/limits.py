"""What the device can do, and what a model asks of it."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


class Limits:
    def __init__(self, source: str | None = None) -> None:
        self.source = source

    def device(self) -> dict[str, Any]:
        """The best rates of a large matrix times a vector, and times a matrix."""
        import jax
        import jax.numpy as jnp

        on_cpu = jax.default_backend() == "cpu"
        dtype, side = ("float32", 2048) if on_cpu else ("bfloat16", 8192)
        tall, square = jnp.ones((2**17, side), dtype), jnp.ones((side, side), dtype)
        vector, product = square[:1], jax.jit(jnp.inner)
        name = _processor() if on_cpu else jax.devices()[0].device_kind
        return {
            "name": f"{name}, JAX {jax.__version__}",
            "bytes": tall.nbytes / _fastest(lambda: product(vector, tall)),
            "flops": 2 * side**3 / _fastest(lambda: product(square, square)),
        }

    def model(self) -> dict[str, Any]:
        import jax

        import jaxslide

        model = jaxslide.load(self.source, dtype="bfloat16")
        config = model.config
        sizes = {name: sum(w.size for w in jax.tree.leaves(p)) for name, p in model.params.items()}
        return {
            "layers": sum(size for name, size in sizes.items() if name.startswith("layers")),
            "head": sizes["embed_tokens"],
            "vocab": config.vocab_size,
            "windows": config.windows,
            "query_width": config.num_attention_heads * config.head_dim,
        }


def _processor() -> str:
    """Ratios to the peers depend on it, and JAX calls them all "cpu"."""
    info = Path("/proc/cpuinfo")
    found = info.exists() and re.search(r"model name\s*: (.+)", info.read_text())
    return found[1] if found else "CPU"


def _fastest(run: Callable[[], Any]) -> float:
    times = []
    for _ in range(12):
        start = time.perf_counter()
        [run() for _ in range(4)][-1].block_until_ready()
        times.append((time.perf_counter() - start) / 4)
    return min(times)


def decode_limit(device: dict, model: dict, bytes_per_weight: float, rows: int) -> float:
    """Tokens/s if a step did nothing but read each weight once, or multiply by it."""
    weights = model["layers"] + model["head"]
    reading, multiplying = bytes_per_weight / device["bytes"], 2 * rows / device["flops"]
    return rows / (weights * max(reading, multiplying))


def prefill_limit(device: dict, model: dict, length: int) -> float:
    """Tokens/s if prefill did nothing but its products, over only the keys that are visible."""
    reaches = [min(window or length, length) for window in model["windows"]]
    keys = sum(reach - reach**2 / (2 * length) for reach in reaches)
    return device["flops"] / (2 * model["layers"] + 4 * model["query_width"] * keys)
