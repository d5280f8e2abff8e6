"""Telling one model from another, so that what was saved beside it opens only beside it."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.dtypes import prng_key
from jax.extend.core import Literal
from jaxtyping import Array, UInt32

from jaxslide.checkpoints.formats import hf_config
from jaxslide.core.errors import CheckpointError
from jaxslide.model.gemma import Gemma
from jaxslide.model.hooks import TRIAL_TIMES, HookFunction, input_of
from jaxslide.storage.manifest import MANIFEST
from jaxslide.storage.names import named_leaves


def identity(model: Gemma, batch_size: int) -> dict[str, Any]:
    """What tells this model from another, in a form that can be stored."""
    return {
        "config": hf_config.config_json(model.config, model.dtype.name, ()),
        "fingerprint": fingerprint(model),
        "hooks": hooks_fingerprint(model, batch_size),
    }


def mismatch(model: Gemma, batch_size: int, saved: Any) -> str | None:
    """How `model` differs from the one whose `identity` was saved, if it does."""
    try:
        theirs = dataclasses.asdict(hf_config.parse_config(saved["config"]))
        theirs["dtype"], their_fingerprint = saved["config"]["dtype"], saved["fingerprint"]
    except (KeyError, TypeError, AttributeError):
        raise CheckpointError(f"{MANIFEST} is damaged: it does not describe a model.") from None
    for name, ours in {**dataclasses.asdict(model.config), "dtype": model.dtype.name}.items():
        if theirs[name] != ours:
            return f"its {name} was {theirs[name]}, not {ours}"
    if their_fingerprint != fingerprint(model):
        return "its weights differ"
    if saved.get("hooks") != hooks_fingerprint(model, batch_size):
        return "its hooks differ, or were traced by another version of JAX"
    return None


def fingerprint(model: Gemma) -> str:
    """A hash of every bit of every weight. It is summed on the device, the same on any mesh."""
    weights = named_leaves(model.params)
    if model.adapter is not None:
        weights |= named_leaves(model.adapter.params) | {"alpha": np.float32(model.adapter.alpha)}
    # One at a time: many all-reduces in flight can deadlock a mesh of virtual CPU devices.
    sums = {name: int(_checksum(leaf)) for name, leaf in weights.items()}
    return hashlib.sha256(json.dumps(sums, sort_keys=True).encode()).hexdigest()


def hooks_fingerprint(model: Gemma, batch_size: int) -> str | None:
    """A hash of each hook's site, jaxpr and constants, or None if there are no hooks."""
    digest = hashlib.sha256()
    at_sites = [(site, hook.function) for hook in model.hooks for site in hook.sites]
    for site, function in sorted(at_sites, key=lambda pair: pair[0]):
        for time in TRIAL_TIMES:
            jaxpr = _traced(function, input_of(model.config, site, batch_size, time))
            digest.update(re.sub(r" at 0x[0-9a-f]+", "", f"{site} {jaxpr}").encode())
            for constant in _constants(jaxpr):
                if isinstance(constant, Array) and jnp.issubdtype(constant.dtype, prng_key):
                    constant = jax.random.key_data(constant)
                digest.update(np.asarray(constant).tobytes())
    return digest.hexdigest() if at_sites else None


def _traced(function: HookFunction, inputs: tuple[Any, Any]) -> Any:
    """With the arrays of a pytree as constants, just like those of a closure."""
    return jax.make_jaxpr(lambda x, positions: function(x, positions))(*inputs)


def _constants(jaxpr: Any) -> Iterator[Any]:
    """The values that a jaxpr's text leaves out, also in the jaxprs inside it."""
    yield from getattr(jaxpr, "consts", ())
    for equation in getattr(jaxpr, "eqns", ()):
        yield from (each.val for each in equation.invars if isinstance(each, Literal))
        for parameter in equation.params.values():
            for inner in parameter if isinstance(parameter, tuple | list) else [parameter]:
                yield from _constants(inner)


@jax.jit
def _checksum(weight: Array) -> UInt32[Array, ""]:
    weight = weight.astype(jnp.int8) if weight.dtype == jnp.int4 else weight
    bits = lax.bitcast_convert_type(weight, f"uint{8 * weight.dtype.itemsize}").astype(jnp.uint32)
    for axis in range(weight.ndim):  # mix each entry with its place, so that order counts
        bits = (bits + lax.broadcasted_iota(jnp.uint32, weight.shape, axis)) * np.uint32(0x9E3779B1)
        bits ^= bits >> 15
    return bits.sum(dtype=jnp.uint32)
