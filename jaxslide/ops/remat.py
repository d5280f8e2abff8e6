"""Recomputing a layer in the backward pass, instead of keeping its activations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxslide.ops.backend import per_platform


def recomputed(block: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.checkpoint` for `block(x, weights, *rest) -> (x, ...)`. It saves memory on a CPU too."""

    def run(*inputs: Any) -> Any:
        # A custom rule sees only its arguments, and a hook may close over what is being trained.
        closed, closed_over = jax.closure_convert(block, *inputs)
        return _with_recomputing_rule(closed)(*inputs, *closed_over)

    return run


def _with_recomputing_rule(block: Callable[..., Any]) -> Callable[..., Any]:
    def pull_back(inputs: tuple, cotangents: tuple) -> tuple:
        """Each form keeps the compiler from reusing the forward pass, or from starting early."""
        x, weights, *rest = inputs

        @jax.jit  # traced once for all the forms
        def gradients(x: Array, weights: PyTree) -> tuple:
            return jax.vjp(block, x, weights, *rest)[1](cotangents)

        def behind_a_barrier() -> tuple:
            # The weights too, or their widened copies from the forward pass would be kept.
            return gradients(*lax.optimization_barrier((x, weights, cotangents[0]))[:2])

        def on_cpu() -> tuple:
            # Its compiler drops barriers before it schedules.
            return gradients(jnp.where(jnp.isnan(cotangents[0]), cotangents[0], x), weights)

        def on_gpu() -> tuple:
            # Outside a branch, the buffers of every layer's loops are made at once, by one kernel.
            zeros = partial(jax.tree.map, jax.custom_derivatives.zero_from_primal, inputs)
            return lax.cond(lax.optimization_barrier(True), partial(gradients, x, weights), zeros)

        return per_platform(cpu=on_cpu, gpu=on_gpu, default=behind_a_barrier)

    wrapped = jax.custom_vjp(block)
    wrapped.defvjp(lambda *inputs: (block(*inputs), inputs), pull_back)
    return wrapped
