"""Room for new tokens: further rows at the end of each table that has a row for every id."""

from functools import partial

import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, PyTree

from jaxslide.core import axes
from jaxslide.core.buckets import round_up
from jaxslide.core.config import GEMMA_3, Config
from jaxslide.core.quantization import matrix_shape, scheme_of
from jaxslide.core.sharding import constrain
from jaxslide.model.weights import expanded
from jaxslide.ops.products import look_up

TABLES = ("embed_tokens", "embed_tokens_per_layer", "lm_head")
MAX_VOCAB_SIZE = 2**22
_BLOCK = 64

Rows = dict[str, Float[Array, "new_tokens _width"]]
"""The new tokens' rows, by the name of their table."""


def ids_in_use(config: Config) -> int:
    """The id that a tokenizer gives its first new token. Gemma 3's larger models have 63 spare."""
    is_padded = config.model_type == GEMMA_3 and config.vocab_size == 262208
    return 262145 if is_padded else config.vocab_size


def widened(params: PyTree, size: int, mesh: Mesh | None) -> PyTree:
    """The weights with `size` rows in each table. The new rows are the mean of the old ones.

    A new token's logit is then the mean logit, so it takes almost no probability from the others.
    """
    count, _ = matrix_shape(params["embed_tokens"]["weight"])
    return params if size == count else params | _widened(_tables(params), size, mesh)


@partial(axes.jit, static_argnames=("size", "mesh"))
def _widened(tables: PyTree, size: int, mesh: Mesh | None) -> PyTree:
    def widen(table: dict[str, Array]) -> dict[str, Array]:
        count, width = matrix_shape(table["weight"])
        rows = jnp.broadcast_to(_mean_row(table), (size - count, width))
        new, axis = {"weight": rows}, 0
        if "scale" in table:
            scheme = scheme_of(table["weight"])
            new["weight"], new["scale"] = scheme.quantize(rows)
            axis = scheme.output_axis
        return {
            part: jnp.concatenate([old, new[part].astype(old.dtype)], axis)
            for part, old in table.items()
        }

    return constrain({name: widen(table) for name, table in tables.items()}, mesh)


def _mean_row(table: dict[str, Array]) -> Float[Array, " width"]:
    """The rows are added in a fixed order, so that a run can resume on any other mesh."""
    count, width = matrix_shape(table["weight"])

    def add_block(sums: Array, ids: Array) -> tuple[Array, None]:
        rows = look_up(table["weight"], table.get("scale"), ids)
        return sums + jnp.where(ids[:, None] < count, rows, 0), None

    blocks = jnp.arange(round_up(count, _BLOCK)).reshape(-1, _BLOCK)
    sums, _ = lax.scan(add_block, jnp.zeros((_BLOCK, width), jnp.float32), blocks)
    return sum(jnp.unstack(sums), start=jnp.float32(0)) * (1 / count)


def last_rows(params: PyTree, count: int) -> Rows:
    """The last `count` rows of each table, in float32. With a count of 0, there are no tables."""
    return _last_rows(_tables(params), count) if count else {}


@partial(axes.jit, static_argnames="count")
def _last_rows(tables: PyTree, count: int) -> Rows:
    size, _ = matrix_shape(tables["embed_tokens"]["weight"])
    ids = jnp.arange(size - count, size)
    return {name: look_up(each["weight"], each.get("scale"), ids) for name, each in tables.items()}


@partial(axes.jit, static_argnames="dtype")
def with_last_rows(
    table: dict[str, Array], rows: Float[Array, "new_tokens width"], dtype: jnp.dtype
) -> dict[str, Array]:
    """The table in floats of `dtype`, with `rows` in place of its last ones."""
    weight = expanded(table["weight"], table.get("scale")).astype(dtype)
    return {"weight": weight.at[-len(rows) :].set(rows.astype(dtype))}


def _tables(params: PyTree) -> PyTree:
    return {name: params[name] for name in TABLES if name in params}
