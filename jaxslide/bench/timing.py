"""The timed cases: decoding a few or many rows at a short or long context, and prefill."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxslide.bench.footprint import weights_read
from jaxslide.bench.roofline import Limits
from jaxslide.core.quantization import device_bytes
from jaxslide.decoding.generate import generate
from jaxslide.decoding.loop import advance, start
from jaxslide.decoding.settings import RowSettings
from jaxslide.model.cache import KVCache
from jaxslide.model.gemma import Gemma, make_prompt
from jaxslide.ops import backend

MANY_ROWS = 32
_SHORT_CONTEXT = 128
_MAX_STEPS = 64
_REPEATS = 3
_SECONDS_PER_REPEAT = 0.5
_REPLY = 2 + _REPEATS * _MAX_STEPS  # the room that the timed steps need


class Case(NamedTuple):
    """`rows` that hold `context` tokens each, in a cache of `capacity`."""

    kind: str
    rows: int
    context: int
    capacity: int

    @property
    def name(self) -> str:
        if self.kind == "prefill":
            return f"Prefill, {self.context:,} tokens"
        return f"Decode, {self.rows} row{'s' if self.rows > 1 else ''} at {self.context:,}"


def cases(model: Gemma) -> list[Case]:
    """The cases that suit the device. Long is 32K on an accelerator, or as much as it holds."""
    on_cpu = jax.default_backend() == "cpu"
    memory = backend.device_memory(model.mesh)
    longest = min(4096 if on_cpu else 32768, model.config.max_position_embeddings)

    def fits(rows: int, capacity: int) -> bool:
        cache = jax.eval_shape(partial(model.init_cache, rows, capacity))
        return memory is None or cache.nbytes < 0.7 * memory.free * _num_devices(model)

    found = []
    for rows in (1, MANY_ROWS):
        capacity = longest
        while capacity > 512 and not fits(rows, capacity):
            capacity //= 2
        if rows == 1:
            found.append(Case("prefill", 1, min(2048 if on_cpu else 4096, capacity // 2), capacity))
        # Both contexts use one capacity, and so one compilation.
        long = max(capacity - 256, capacity // 2)
        contexts = sorted({min(_SHORT_CONTEXT, long), long})
        found += [Case("decode", rows, context, capacity) for context in contexts]
    return found


def tokens_per_second(model: Gemma, case: Case, quantize_cache: str | None) -> float:
    """The median of a few runs, after one that compiles."""
    new_cache = partial(model.init_cache, case.rows, case.capacity, quantize=quantize_cache)
    if case.kind == "prefill":
        return _time_prefill(model, case, new_cache)
    return _time_decoding(model, case, new_cache())


def limit(model: Gemma, case: Case, quantize_cache: str | None, one_device: Limits) -> float:
    """The tokens per second that the devices' bandwidth and arithmetic would allow."""
    limits = Limits(*(rate * _num_devices(model) for rate in one_device))
    if case.kind == "prefill":
        return limits.prefill(model.config, case.context)
    filled = partial(model.init_cache, case.rows, case.context, quantize=quantize_cache)
    rings = jax.tree.leaves(jax.eval_shape(filled).layers)
    bytes_read = weights_read(model, case.rows)
    bytes_read += sum(device_bytes(leaf.shape, leaf.dtype) for leaf in rings)
    return limits.decoding(model.config, case.rows, case.context, bytes_read)


def _time_prefill(model: Gemma, case: Case, new_cache: Callable[[], KVCache]) -> float:
    prompt = np.random.default_rng(0).integers(model.config.vocab_size, size=(1, case.context))

    def seconds() -> float:
        cache = jax.block_until_ready(new_cache())
        began = time.perf_counter()
        jax.block_until_ready(generate(model, prompt, max_new_tokens=0, cache=cache, donate=True))
        return time.perf_counter() - began

    seconds()  # compiles
    times = [seconds()]
    if times[0] < 4 * _SECONDS_PER_REPEAT:  # a slow case is not repeated
        times += [seconds() for _ in range(_REPEATS - 1)]
    return case.context / statistics.median(times)


def _time_decoding(model: Gemma, case: Case, cache: KVCache) -> float:
    # A step's time does not depend on the values of the keys, so only the lengths are set.
    cache = cache.replace(lengths=cache.lengths + case.context)
    prompt = make_prompt(model, [[]] * case.rows)
    settings = RowSettings.from_keywords(model, case.rows, max_new_tokens=_REPLY, stop_tokens=())
    state = start(model, prompt, settings, cache=cache, donate=True)

    def seconds_per_step(steps: int) -> float:
        nonlocal state
        began = time.perf_counter()
        state = advance(model, state, steps)
        is_valid = np.array(state.cache.valid).all()  # waits for the device
        seconds = time.perf_counter() - began
        if not is_valid:
            raise ValueError("The model's output is not finite. Check its weights.")
        return seconds / steps

    seconds_per_step(1)
    most = min(_MAX_STEPS, (case.capacity - case.context - 2) // _REPEATS)
    steps = int(np.clip(_SECONDS_PER_REPEAT / seconds_per_step(1), 1, most))
    return case.rows / statistics.median(seconds_per_step(steps) for _ in range(_REPEATS))


def _num_devices(model: Gemma) -> int:
    return 1 if model.mesh is None else model.mesh.size
