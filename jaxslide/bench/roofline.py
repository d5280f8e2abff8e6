"""The roofline: a device's measured bandwidth and arithmetic, and the speed that they allow."""

import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxslide.core.config import Config, LayerConfig, layer_configs
from jaxslide.ops.products import project

_PROBE_BYTES = 2**30  # more than any cache on a chip


class Limits(NamedTuple):
    bytes_per_second: float
    flops_per_second: float

    def decoding(self, config: Config, rows: int, context: int, bytes_read: float) -> float:
        """Tokens/s if a step did nothing but read `bytes_read`, or nothing but multiply."""
        keys = [min(window or context, context) for window in config.windows]
        flops = rows * (_flops(config, keys) + 2 * config.vocab_size * config.hidden_size)
        return rows / max(bytes_read / self.bytes_per_second, flops / self.flops_per_second)

    def prefill(self, config: Config, length: int) -> float:
        """Tokens/s if prefill made only its products, over only the keys that are visible."""
        reaches = [min(window or length, length) for window in config.windows]
        # The first tokens see fewer keys than a layer reaches, so this is the mean over tokens.
        keys = [reach - reach**2 / (2 * length) for reach in reaches]
        return self.flops_per_second / _flops(config, keys)


def layer_weights(config: Config) -> int:
    """The number of weights in the matrices of all layers."""

    def in_layer(layer: LayerConfig) -> int:
        own_kv_heads = layer.num_key_value_heads if layer.keys_from is None else 0
        attention = 2 * (layer.num_attention_heads + own_kv_heads) * layer.head_dim
        return layer.hidden_size * (attention + 3 * layer.intermediate_size)

    return sum(map(in_layer, layer_configs(config)))


def _flops(config: Config, keys: Sequence[float]) -> float:
    """The arithmetic for one token that attends to so many `keys` in each layer."""
    widths = [layer.num_attention_heads * layer.head_dim for layer in layer_configs(config)]
    attention = sum(4 * width * count for width, count in zip(widths, keys, strict=True))
    return 2 * layer_weights(config) + attention


def measure(dtype: jnp.dtype) -> Limits:
    """One device's best rates: for one row times a large matrix, and for two square matrices."""
    side = 2048 if jax.default_backend() == "cpu" else 8192
    square = jnp.ones((side, side), dtype)
    seconds_to_multiply = _fastest(lambda: project(square, square, dtype))
    tall = jnp.ones((_PROBE_BYTES // 4 // side, side), jnp.float32)
    row = square[:1]
    # Which of the two streams faster depends on the device.
    seconds_to_read = min(_fastest(lambda: jnp.inner(row, tall)), _fastest(tall.sum))
    return Limits(tall.nbytes / seconds_to_read, 2 * side**3 / seconds_to_multiply)


def _fastest(run: Callable[[], Array]) -> float:
    """The least seconds for a call. Calls are queued in fours, so that the device does not idle."""
    times = []
    for _ in range(6):
        start = time.perf_counter()
        jax.block_until_ready([run() for _ in range(4)])
        times.append((time.perf_counter() - start) / 4)
    return min(times)


def device_name() -> str:
    """JAX calls every processor "cpu", so on Linux its name comes from /proc/cpuinfo."""
    device = jax.devices()[0]
    cpuinfo = Path("/proc/cpuinfo")
    if device.platform != "cpu" or not cpuinfo.exists():
        return device.device_kind
    found = re.search(r"model name\s*: (.+)", cpuinfo.read_text())
    return found[1] if found else device.device_kind
