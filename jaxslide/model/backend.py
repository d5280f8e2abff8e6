"""Everything that is specific to one back end, each trick with its reason.

`lax.platform_dependent` chooses when a program is lowered, so no CPU trick reaches another device.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Float

from jaxslide.core import ring


def default_dtype() -> jnp.dtype:
    """bfloat16 where the hardware multiplies it natively: not on CPUs, nor on GPUs like the T4."""
    device = jax.devices()[0]
    capability = str(getattr(device, "compute_capability", ""))
    is_old_gpu = capability[:1].isdigit() and float(capability) < 8
    return jnp.dtype(jnp.float32 if device.platform == "cpu" or is_old_gpu else jnp.bfloat16)


def prefill_chunk() -> int:
    """Prompt tokens per pass: enough to keep the device busy, and little padding at the end."""
    return 256 if jax.default_backend() == "cpu" else 1024


def steps_per_piece() -> int:
    """Decoding steps between two looks at a stream: an accelerator would idle during each look."""
    return 1 if jax.default_backend() == "cpu" else 8


def dot(a: Array, b: Array, dtype: jnp.dtype, *, axes: tuple[int, int]) -> Float[Array, "..."]:
    """Multiply two stacks of matrices along `axes`, with inputs in `dtype` and sums in float32."""
    stack = tuple(range(a.ndim - 2))
    return lax.dot_general(
        a.astype(dtype),
        b.astype(dtype),
        (((axes[0] % a.ndim,), (axes[1] % b.ndim,)), (stack, stack)),
        # By default, TPUs and GPUs round float32 inputs to fewer bits.
        precision=lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT,
        preferred_element_type=jnp.float32,
    )


@jax.jit
def project(
    x: Float[Array, "*rows inputs"], weight: Float[Array, "outputs inputs"]
) -> Float[Array, "*rows outputs"]:
    """`x @ weight.T`, with the product in the weight's dtype and the result in float32."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    y: Any = lax.platform_dependent(rows, weight, cpu=_project_on_cpu, default=_project)
    return y.reshape(*x.shape[:-1], len(weight))


def _project(x: Array, weight: Array) -> Array:
    return dot(x, weight, weight.dtype, axes=(-1, -1))


def _project_on_cpu(x: Array, weight: Array) -> Array:
    rows = len(x)
    if weight.dtype != jnp.float32:
        # XLA's fast kernels for narrow types need two rows; one row is ten times slower.
        return _project(jnp.pad(x, ((0, int(rows == 1)), (0, 0))), weight)[:rows]
    if 1 < rows <= 32:
        # With the weight on the left it is streamed, not repacked: twice as fast for few rows.
        x = jnp.pad(x, ((0, -rows % 4), (0, 0)))
        return lax.optimization_barrier(_project(weight, x)).T[:rows]
    # Fused into the next norm, the product becomes a scalar loop.
    return lax.optimization_barrier(_project(x, weight))


def recomputed(block: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.checkpoint` for a function `(x, *rest) -> (x, ...)`, which saves memory on a CPU too."""

    def pull_back(inputs: tuple, cotangents: tuple) -> tuple:
        x, *rest = inputs
        x = lax.platform_dependent(x, cotangents[0], cpu=_wait_on_cpu, default=_wait)
        return jax.vjp(block, x, *rest)[1](cotangents)

    wrapped = jax.custom_vjp(block)
    wrapped.defvjp(lambda *inputs: (block(*inputs), inputs), pull_back)
    return wrapped


def _wait(x: Array, cotangent: Array) -> Array:
    return lax.optimization_barrier((x, cotangent))[0]


def _wait_on_cpu(x: Array, cotangent: Array) -> Array:
    # The CPU compiler drops barriers before it schedules, and would recompute all layers at once.
    return jnp.where(jnp.isnan(cotangent), cotangent, x)


@partial(jax.jit, static_argnames="wraps")
def write_slots(buffer: Array, chunk: Array, starts: Array, counts: Array, wraps: bool) -> Array:
    """`ring.write` for a layer's keys or values."""
    write = partial(ring.write, axis=2, wraps=wraps)

    def write_on_tpu(*arguments: Array) -> Array:
        # Given all rows at once or a free choice of layout, the TPU compiler writes slot-major,
        # and then copies the whole buffer in every step to read it head-major.
        written = write(*arguments, row_by_row=True)
        return with_layout_constraint(written, Layout(tuple(range(written.ndim))))

    return lax.platform_dependent(buffer, chunk, starts, counts, tpu=write_on_tpu, default=write)
