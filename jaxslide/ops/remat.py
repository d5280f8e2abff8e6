"""Recomputing a layer in the backward pass, instead of keeping its activations."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxslide.ops.backend import per_platform


def recomputed(block: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.checkpoint` for a function `(x, *rest) -> (x, ...)`, which saves memory on a CPU too."""

    def run(*inputs: Any) -> Any:
        # A custom rule sees only its arguments, and a hook may close over what is being trained.
        closed, closed_over = jax.closure_convert(block, *inputs)
        return _with_recomputing_rule(closed)(*inputs, *closed_over)

    return run


def _with_recomputing_rule(block: Callable[..., Any]) -> Callable[..., Any]:
    def pull_back(inputs: tuple, cotangents: tuple) -> tuple:
        inputs = per_platform(inputs, cotangents[0], cpu=_wait_on_cpu, default=_wait)
        return jax.vjp(block, *inputs)[1](cotangents)

    wrapped = jax.custom_vjp(block)
    wrapped.defvjp(lambda *inputs: (block(*inputs), inputs), pull_back)
    return wrapped


def _wait(inputs: tuple, cotangent: Array) -> tuple:
    # The weights wait too, or XLA would keep the widened copies that the forward pass made of them.
    return lax.optimization_barrier((inputs, cotangent))[0]


def _wait_on_cpu(inputs: tuple, cotangent: Array) -> tuple:
    # The CPU compiler drops barriers before it schedules, and would recompute all layers at once.
    x, *rest = inputs
    return jnp.where(jnp.isnan(cotangent), cotangent, x), *rest
