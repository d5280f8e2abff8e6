"""How versions 1 and 2 of a saved cache describe their model, read as an `Identity`."""

import dataclasses
import hashlib
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.dtypes import prng_key
from jax.extend.core import Literal
from jaxtyping import Array

from jaxslide.checkpoints.formats import hf_config
from jaxslide.model.gemma import Gemma
from jaxslide.model.hooks import TRIAL_TIMES, HookFunction, input_of
from jaxslide.storage.identity import Identity


def identity_from_version_2(saved: dict[str, Any], model: Gemma, batch_size: int) -> Identity:
    """It knew hooks by a hash of their jaxprs. If `model`'s have that, they need no other test."""
    config = dataclasses.asdict(hf_config.parse_config(saved["config"]))
    identity = config | {"dtype": saved["config"]["dtype"], "model": saved["fingerprint"]}
    if saved.get("hooks") != _hash_of_hooks(model, batch_size):
        identity["hooks"] = "others"
    return identity


def _hash_of_hooks(model: Gemma, batch_size: int) -> str | None:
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
