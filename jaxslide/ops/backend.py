"""What is specific to one back end, each trick with its reason.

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
from jaxtyping import Array, Float, Int, Shaped

from jaxslide.core import ring
from jaxslide.core.arrays import pad_axis, round_up
from jaxslide.ops import cpu

ACCELERATOR_CHUNK = 1024


def _gpu_generation() -> float | None:
    """An NVIDIA GPU's compute capability."""
    capability = str(getattr(jax.devices()[0], "compute_capability", ""))
    return float(capability) if capability[:1].isdigit() else None


def default_dtype() -> jnp.dtype:
    """bfloat16 where the hardware multiplies it natively: not on CPUs, nor on GPUs like the T4."""
    is_native = jax.devices()[0].platform != "cpu" and (_gpu_generation() or 8) >= 8
    return jnp.dtype(jnp.bfloat16 if is_native else jnp.float32)


def cudnn_head_limit() -> int:
    """The widest head that cuDNN's fused attention takes on this device."""
    generation = _gpu_generation() or 0
    return 256 if generation >= 9 else 128 if generation >= 8 else 0


def prefill_chunk() -> int:
    """Prompt tokens per pass: enough to keep the device busy, and little padding at the end."""
    return 256 if jax.default_backend() == "cpu" else ACCELERATOR_CHUNK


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


@partial(jax.jit, static_argnames="dtype")
def project(
    x: Float[Array, "*rows inputs"], weight: Shaped[Array, "outputs inputs"], dtype: jnp.dtype
) -> Float[Array, "*rows outputs"]:
    """`x @ weight.T`, with the product in `dtype` and the result in float32."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    portable = partial(dot, dtype=dtype, axes=(-1, -1))
    y: Any = lax.platform_dependent(rows, weight, cpu=cpu.project, default=portable)
    return y.reshape(*x.shape[:-1], len(weight))


def take_rows(
    table: Shaped[Array, "vocab width"], ids: Int[Array, "*rows"]
) -> Shaped[Array, "*rows width"]:
    portable = partial(jnp.take, axis=0, mode="clip")

    def take_on_tpu(table: Array, ids: Array) -> Array:
        # A single row is taken as a slice, for which an int8 table is first copied to other tiles.
        several = pad_axis(ids.ravel(), round_up(ids.size, 8), axis=0)
        return portable(table, several)[: ids.size].reshape(*ids.shape, table.shape[1])

    return lax.platform_dependent(table, ids, cpu=cpu.take_rows, tpu=take_on_tpu, default=portable)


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
