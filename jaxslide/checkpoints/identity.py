"""Telling one model from another, so that what was saved beside it opens only beside it."""

import dataclasses
import hashlib
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, UInt32

from jaxslide.checkpoints.formats import hf_config
from jaxslide.core.errors import CheckpointError
from jaxslide.model.gemma import Gemma
from jaxslide.storage.manifest import MANIFEST
from jaxslide.storage.names import named_leaves


def identity(model: Gemma) -> dict[str, Any]:
    """What tells this model from another, in a form that can be stored."""
    return {
        "config": hf_config.config_json(model.config, model.dtype.name, ()),
        "fingerprint": fingerprint(model),
    }


def mismatch(model: Gemma, saved: Any) -> str | None:
    """How `model` differs from the one whose `identity` was saved, if it does."""
    try:
        theirs = dataclasses.asdict(hf_config.parse_config(saved["config"]))
        theirs["dtype"], their_fingerprint = saved["config"]["dtype"], saved["fingerprint"]
    except (KeyError, TypeError, AttributeError):
        raise CheckpointError(f"{MANIFEST} is damaged: it does not describe a model.") from None
    for name, ours in {**dataclasses.asdict(model.config), "dtype": model.dtype.name}.items():
        if theirs[name] != ours:
            return f"its {name} was {theirs[name]}, not {ours}"
    return None if their_fingerprint == fingerprint(model) else "its weights differ"


def fingerprint(model: Gemma) -> str:
    """A hash of every bit of every weight. It is summed on the device, the same on any mesh."""
    weights = named_leaves(model.params)
    if model.adapter is not None:
        weights |= named_leaves(model.adapter.params) | {"alpha": np.float32(model.adapter.alpha)}
    # One at a time: many all-reduces in flight can deadlock a mesh of virtual CPU devices.
    sums = {name: int(_checksum(leaf)) for name, leaf in weights.items()}
    return hashlib.sha256(json.dumps(sums, sort_keys=True).encode()).hexdigest()


@jax.jit
def _checksum(weight: Array) -> UInt32[Array, ""]:
    weight = weight.astype(jnp.int8) if weight.dtype == jnp.int4 else weight
    bits = lax.bitcast_convert_type(weight, f"uint{8 * weight.dtype.itemsize}").astype(jnp.uint32)
    for axis in range(weight.ndim):  # mix each entry with its place, so that order counts
        bits = (bits + lax.broadcasted_iota(jnp.uint32, weight.shape, axis)) * np.uint32(0x9E3779B1)
        bits ^= bits >> 15
    return bits.sum(dtype=jnp.uint32)
