"""The `Identity` of a model, so that what was saved beside it opens only beside it."""

import dataclasses
import json
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, UInt32

from jaxslide.core import axes
from jaxslide.core.config import stored_fields
from jaxslide.model.gemma import Gemma
from jaxslide.model.hooks import Sites, input_of
from jaxslide.model.vision import Vision
from jaxslide.storage.identity import Identity, behaviour, digest
from jaxslide.storage.trees import named_leaves

_MAX_VALUES_AT_ONCE = 1 << 28
_CHUNK = 256
_SCALES = (1e2, 1e4)  # Gemma's residual stream grows this large, and a hook may have a threshold


def identity_of(model: Gemma, batch_size: int, length: int) -> Identity:
    """All that decides the model's logits for text, in batches of this shape."""
    return stored_fields(model.config) | {
        "dtype": model.dtype.name,
        "model": fingerprint(model),
        "hooks": _behaviour_of_hooks(model, batch_size, length) if model.hooks else None,
    }


def identity_of_tower(vision: Vision) -> Identity:
    settings = json.dumps(dataclasses.asdict(vision.config))
    return {"vision tower": digest(settings + _fingerprint(named_leaves(vision.params)))}


def fingerprint(model: Gemma) -> str:
    """A hash of every bit of every weight. It is summed on the device, the same on any mesh."""
    weights = named_leaves(model.params)
    if model.adapter is not None:
        weights |= named_leaves(model.adapter.params)
        weights["alpha"] = np.float32(model.adapter.alpha)
        if (earlier := model.adapter.beneath) is not None:
            weights |= named_leaves({"earlier": earlier.params})
    return _fingerprint(weights)


def _fingerprint(weights: dict[str, Any]) -> str:
    # One at a time: many all-reduces in flight can deadlock a mesh of virtual CPU devices.
    sums = {name: _checksum(leaf) for name, leaf in weights.items()}
    return digest(json.dumps(sums, sort_keys=True))


def _checksum(weight: Any) -> int:
    if weight.size <= _MAX_VALUES_AT_ONCE:
        return int(_share_of_checksum(weight))
    # A CPU would hold 32 bits for each value. A mesh splits no table of this size along axis 1.
    _, columns, *_ = weight.shape
    width = columns // math.gcd(columns, 32)
    starts = np.arange(0, columns, width, dtype=np.uint32)
    return sum(int(_share_of_checksum(weight, start, width)) for start in starts) % 2**32


@partial(axes.jit, static_argnames="width")
def _share_of_checksum(
    weight: Array, start: UInt32[ArrayLike, ""] | None = None, width: int = 0
) -> UInt32[Array, ""]:
    """The sum for all of a weight, or for `width` entries of axis 1 from `start` on."""
    if start is not None:
        weight = lax.dynamic_slice_in_dim(weight, start, width, axis=1)
    weight = weight.astype(jnp.int8) if weight.dtype == jnp.int4 else weight
    bits = lax.bitcast_convert_type(weight, f"uint{8 * weight.dtype.itemsize}").astype(jnp.uint32)
    for axis in range(weight.ndim):  # mix each entry with its place, so that order counts
        place = lax.broadcasted_iota(jnp.uint32, weight.shape, axis)
        if axis == 1 and start is not None:
            place += start
        bits = (bits + place) * np.uint32(0x9E3779B1)
        bits ^= bits >> 15
    return bits.sum(dtype=jnp.uint32)


def _behaviour_of_hooks(model: Gemma, batch_size: int, length: int) -> dict[str, Any]:
    """A few numbers that tell hooks apart, since code cannot be compared.

    They sum up what the hooks add to fixed random activations at each site, in several trials.
    """
    values, tolerances = [], []
    for site in sorted({site for hook in model.hooks for site in hook.sites}):
        # This generator's numbers never change. With the site as its seed, each has its own.
        random = np.random.RandomState(list(site.encode()))
        for time, scale, starts in _trials(length):
            shape = input_of(model.config, site, batch_size, time)[0].shape
            x = jnp.asarray(random.standard_normal(shape), jnp.float32)
            weights = jnp.asarray(random.standard_normal(shape), jnp.float32)
            sums = np.array([_effect(model, site, scale * x, weights, start) for start in starts])
            projections, squares, rounding = sums.T
            size = float(np.sqrt(squares.sum()))
            values += [float(projections @ random.standard_normal(len(starts))), size]
            tolerance = 2e-5 * size + 5e-7 * float(np.sqrt(rounding.sum()))
            tolerances += [tolerance, tolerance]
    return behaviour(values, tolerances)


def _trials(length: int) -> Iterator[tuple[int, float, range]]:
    """Each trial's chunk length, scale of activations, and the positions where its chunks begin."""
    time = min(length, _CHUNK)
    yield time, 1.0, range(0, length, time)  # every position
    yield 1, 1.0, range(min(length, 4))  # as in decoding
    for scale in _SCALES:
        yield time, scale, range(1)


def _effect(
    model: Gemma,
    site: str,
    x: Float[Array, "batch time width"],
    weights: Float[Array, "batch time width"],
    start: int,
) -> list[float]:
    """Three sums of the change that the hooks make to `x`.

    They are its projection on `weights`, its square, and the square of the values that it changes.
    """
    positions = jnp.broadcast_to(start + jnp.arange(x.shape[1], dtype=jnp.int32), x.shape[:2])
    with jax.default_matmul_precision("highest"):
        change = Sites(model.hooks).visit(site, x, positions, {}) - x
    terms = (change * weights, change * change, (change != 0) * x * x)
    return [float(np.asarray(each.sum(axis=-1)).sum(dtype=np.float64)) for each in terms]
