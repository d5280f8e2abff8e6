"""The roofline: a device's measured bandwidth and arithmetic, and the speed that they allow."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxslide.core.config import Config, LayerConfig, key_owners, layer_configs
from jaxslide.ops.products import project

_PROBE_BYTES = 2**30  # more than any cache on a chip


class Limits(NamedTuple):
    bytes_per_second: float
    flops_per_second: float

    def decoding(self, config: Config, rows: int, context: int, bytes_read: float) -> float:
        """Tokens/s if a step did nothing but read `bytes_read`, or nothing but multiply."""
        flops = 2.0 * config.vocab_size * config.hidden_size
        for layer in layer_configs(config):
            flops += _flops(layer, keys=min(layer.window or context, context))
        seconds = max(bytes_read / self.bytes_per_second, rows * flops / self.flops_per_second)
        return rows / seconds

    def prefill(self, config: Config, length: int) -> float:
        """Tokens/s if prefill made only its products, over only the keys that are visible."""
        flops = 0.0
        for layer in key_owners(config).values():
            reach = min(layer.window or length, length)
            # The first tokens see fewer keys than a layer reaches, so this is the mean over tokens.
            flops += _flops(layer, keys=reach - reach**2 / (2 * length))
        return self.flops_per_second / flops


def layer_weights(config: Config) -> int:
    """The number of weights that a token is multiplied by in all layers."""
    return sum(map(_weights_in, layer_configs(config)))


def _weights_in(layer: LayerConfig) -> int:
    heads = 2 * layer.num_attention_heads
    if layer.keys_from is None:
        heads += layer.num_key_value_heads * (1 if layer.keys_as_values else 2)
    # A per-layer input passes through a gate, a projection, and its share of the model's one.
    widths = heads * layer.head_dim + 3 * layer.intermediate_size + 3 * layer.per_layer_input_size
    widths += layer.num_experts + 3 * layer.top_k_experts * layer.moe_intermediate_size
    return layer.hidden_size * widths


def _flops(layer: LayerConfig, keys: float) -> float:
    """The arithmetic of a layer for one token that attends to so many `keys`."""
    return 2 * _weights_in(layer) + 4 * layer.num_attention_heads * layer.head_dim * keys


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
