"""Products in which each row has a matrix of its own: that of an expert that its token chose.

A pair is a token with one of its experts. The CPU kernel groups the pairs by expert itself. XLA
needs fixed shapes, so there they are dealt into tiles of one expert each, and there are enough
tiles for any choice. `lax.ragged_dot` would multiply every row by every expert on a CPU and a GPU,
and takes no quantized stack.
"""

import functools
import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, Int

from jaxslide.core.quantization import INT4, scaled_groups
from jaxslide.ops import cpu, sums
from jaxslide.ops.backend import or_zeros, per_platform
from jaxslide.ops.products import FEW_ROWS, project

_MAX_TILE_ROWS = 256  # enough to keep a matrix unit busy, and more would only add padding


class Stack(NamedTuple):
    """One matrix for each expert. Quantized ones come with their `scale`."""

    weight: Array
    scale: Array | None = None

    def take(self, experts: Int[Array, " tiles"]) -> "Stack":
        return jax.tree.map(lambda part: jnp.take(part, experts, axis=0, mode="clip"), self)


@partial(jax.jit, static_argnames="dtype")
def project_by_expert(
    x: Float[Array, "*tokens copies inputs"],
    experts: Int[Array, "*tokens chosen"],
    stack: Stack,
    dtype: jnp.dtype,
) -> Float[Array, "*tokens chosen outputs"]:
    """Multiply each token by the matrix of each of its `experts`, as `project` does by one.

    `x` has one row for each of them, or one for all. An expert that the stack lacks gives zeros.
    """
    rows = x.reshape(-1, x.shape[-1])
    choices = experts.reshape(-1, experts.shape[-1])
    if stack.scale is None or stack.weight.dtype == INT4.dtype:
        y = _product(dtype, rows, choices, *stack)
    else:  # int8's scales apply to the result
        y = _product(dtype, rows, choices, stack.weight, None)
        y *= jnp.take(stack.scale.astype(y.dtype), choices.ravel(), axis=0, mode="clip")
    return y.reshape(*experts.shape, y.shape[-1])


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _product(
    dtype: jnp.dtype,
    x: Float[Array, "rows inputs"],
    experts: Int[Array, "tokens chosen"],
    weight: Array,
    scale: Array | None,
) -> Float[Array, "pairs outputs"]:
    plain = partial(_in_tiles, partial(_one_by_one, dtype, skips_empty=True))
    on_cpu = partial(cpu.project_by_expert, otherwise=plain)
    on_gpu = partial(_in_tiles, partial(_on_gpu, dtype))
    return per_platform(x, experts, weight, scale, cpu=on_cpu, gpu=on_gpu, default=plain)


@partial(_product.defjvp, symbolic_zeros=True)
def _differentiate_in_tiles(dtype: jnp.dtype, primals: tuple, tangents: tuple) -> tuple:
    """The product is linear in each of `x`, `weight` and `scale`. A frozen one has no term."""
    plain = partial(_in_tiles, partial(_one_by_one, dtype, skips_empty=True))
    on_gpu = partial(_in_tiles, partial(_one_by_one, dtype, skips_empty=False))
    terms = []
    for i, tangent in enumerate(tangents):
        if tangent is None or isinstance(tangent, SymbolicZero):
            continue

        def varied(operand: Array, i: int = i) -> Array:
            operands = (*primals[:i], operand, *primals[i + 1 :])
            return per_platform(*operands, gpu=on_gpu, default=plain)

        terms.append(jax.jvp(varied, (primals[i],), (tangent,))[1])
    return _product(dtype, *primals), functools.reduce(operator.add, terms)


def tile_shape(pairs: int, num_experts: int) -> tuple[int, int]:
    """How many tiles hold so many pairs whichever experts they have, and the rows of each.

    Each expert may leave one tile partly empty. A tile is no larger than an expert's even share, so
    the tiles have less than twice as many rows as there are pairs.
    """
    share = min(max(pairs // num_experts, 1), _MAX_TILE_ROWS)
    rows = 2 ** (share.bit_length() - 1)
    return (pairs + num_experts * (rows - 1)) // rows, rows


def _deal(
    experts: Int[Array, " pairs"], num_experts: int
) -> tuple[Int[Array, " pairs"], Int[Array, " tiles"]]:
    """Each pair's place among the rows of all tiles, and each tile's expert.

    A pair whose expert is not there is placed past the end. An empty tile has `num_experts`.
    """
    num_tiles, rows = tile_shape(len(experts), num_experts)
    is_there = (experts >= 0) & (experts < num_experts)
    if rows == 1:
        places = jnp.arange(num_tiles)
        owners = jnp.where(is_there, experts, num_experts)
    else:
        is_chosen = experts[:, None] == jnp.arange(num_experts)
        so_far = jnp.cumsum(is_chosen, axis=0)
        tiles_of_each = (so_far[-1] + rows - 1) // rows
        ends = jnp.cumsum(tiles_of_each)
        first_rows = (ends - tiles_of_each) * rows
        places = jnp.where(is_chosen, first_rows + so_far - 1, 0).sum(axis=1)
        owners = (jnp.arange(num_tiles)[:, None] >= ends).sum(axis=1)
    return jnp.where(is_there, places, num_tiles * rows), owners


def _in_tiles(
    multiply: Callable[[Array, Array, Stack], Array],
    x: Float[Array, "rows inputs"],
    experts: Int[Array, "tokens chosen"],
    weight: Array,
    scale: Array | None = None,
) -> Float[Array, "pairs outputs"]:
    """`multiply(tiles, owners, stack)` takes each tile times the matrix of its expert."""
    num_tiles, rows = tile_shape(experts.size, len(weight))
    places, owners = _deal(experts.ravel(), len(weight))
    sources = jnp.arange(experts.size) // (experts.size // len(x))
    take = partial(jnp.take, axis=0, mode="fill", fill_value=0)
    if rows > 1:
        sources = jnp.full(num_tiles * rows, len(x)).at[places].set(sources, mode="drop")
    tiles = take(x, sources.reshape(num_tiles, rows))
    y = multiply(tiles, owners, Stack(weight, scale))
    return take(y.reshape(num_tiles * rows, -1), places)


def _one_by_one(
    dtype: jnp.dtype,
    tiles: Float[Array, "tiles rows inputs"],
    owners: Int[Array, " tiles"],
    stack: Stack,
    skips_empty: bool,
) -> Float[Array, "tiles rows outputs"]:
    """A loop over the tiles, so that only one expert is ever widened."""

    @jax.checkpoint  # or the backward pass would keep each tile's matrix
    def multiply(stack: Stack, tile: Array, owner: Array) -> Array:
        def compute() -> Array:
            weight, scale = jax.tree.map(lambda part: part[0], stack.take(owner[None]))
            return project(tile, weight, dtype, scale)

        return or_zeros(owner < len(stack.weight), compute) if skips_empty else compute()

    return lax.map(lambda each: multiply(stack, *each), (tiles, owners))


def _on_gpu(
    dtype: jnp.dtype,
    tiles: Float[Array, "tiles rows inputs"],
    owners: Int[Array, " tiles"],
    stack: Stack,
) -> Float[Array, "tiles rows outputs"]:
    """Small tiles are one sum, into which XLA fuses the choice of the matrices.

    An empty tile is not skipped, since a branch would wait for the host.
    """
    if tiles.shape[1] > FEW_ROWS:
        return _one_by_one(dtype, tiles, owners, stack, skips_empty=False)
    weight, scale = stack.take(owners)
    if scale is None:
        return sums.gpu_product(tiles, weight, -1)
    matrices = scaled_groups(weight, scale).reshape(len(weight), -1, weight.shape[-1])
    return sums.gpu_product(tiles, matrices, -2)
