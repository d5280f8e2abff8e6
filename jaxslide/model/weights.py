"""A model's weights: their precision, their shapes, and random ones."""

import functools
import math
from collections.abc import Callable, Iterable
from functools import partial

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from jaxslide.core import axes
from jaxslide.core.config import Config, layer_configs
from jaxslide.core.quantization import (
    INT4,
    INT8,
    Shape,
    matrix_shape,
    quantization_of,
    scale_name,
    scheme_of,
)
from jaxslide.core.roles import Role, roles_of
from jaxslide.core.sharding import constrain
from jaxslide.model.hooks import Sites
from jaxslide.model.layers import Decoder
from jaxslide.ops import backend
from jaxslide.ops.kv import KV, Positions
from jaxslide.ops.products import look_up

_HUGE = 2**31  # values, as in the per-layer table. A float32 copy of so many is worth avoiding


def resolve_dtype(dtype: DTypeLike | None) -> jnp.dtype:
    if dtype is None:
        return backend.default_dtype()
    try:
        resolved = jnp.dtype(dtype)
    except TypeError:
        resolved = None
    if resolved is not None and resolved.name in ("float32", "bfloat16"):
        return resolved
    refuse_float16(resolved)
    raise ValueError(f"dtype must be 'float32' or 'bfloat16', not {dtype!r}.")


def refuse_float16(dtype: jnp.dtype | None) -> None:
    if dtype == jnp.float16:
        raise ValueError(
            "Gemma's activations overflow float16. Use bfloat16, which takes the same memory, "
            "or float32."
        )


def cast(tree: PyTree, dtype: jnp.dtype) -> PyTree:
    """Cast every float to `dtype`, except int4's scales."""

    def cast_leaf(path: tuple, leaf: Array) -> Array:
        is_int4_scale = path[-1].key == "scale" and leaf.ndim > 1 and leaf.dtype == INT4.scale_dtype
        is_integer = jnp.issubdtype(leaf.dtype, jnp.integer)
        return leaf if is_int4_scale or is_integer else leaf.astype(dtype)

    return jax.tree.map_with_path(cast_leaf, tree)


def expanded(weight: Array, scale: Array | None) -> Float[Array, "*stack outputs inputs"]:
    """A matrix in floats. A quantized one comes with its `scale`."""
    return weight if scale is None else scheme_of(weight).expand(weight, scale)


def without_indexed_tables(params: PyTree) -> PyTree:
    """The weights that a step reads whole. Of a table that is not also the head, it reads a row."""
    indexed = ["embed_tokens_per_layer", *(["embed_tokens"] if "lm_head" in params else [])]
    return {name: module for name, module in params.items() if name not in indexed}


def check_roles(params: PyTree) -> None:
    """Raise for a matrix that has no role. Placing a tree does not, as it takes any array."""
    roles_of(flatten_dict(params, sep="."))


def quantized(params: PyTree, quantize: str, dtype: jnp.dtype, mesh: Mesh | None = None) -> PyTree:
    """Round each matrix to integers, and put its scales beside it.

    One matrix is rounded at a time, to save memory. If the model has this precision already, only
    the matrices that are still floats are rounded.
    """
    weights = flatten_dict(params, sep=".")
    has_precision = quantization_of(weights.values()) == quantize
    for name, role in roles_of(weights).items():
        scale = weights.get(scale_name(name))
        if role.narrowest is None or (has_precision and scale is not None):
            continue
        rounded = _round(weights[name], scale, role, quantize, dtype, mesh)[role.module]
        weights[name] = rounded["weight"]
        weights[scale_name(name)] = rounded["scale"]
    return unflatten_dict(weights, sep=".")


@partial(axes.jit, static_argnames=("role", "quantize", "dtype", "mesh"))
def _round(
    weight: Array,
    scale: Array | None,
    role: Role,
    quantize: str,
    dtype: jnp.dtype,
    mesh: Mesh | None,
) -> dict[str, dict[str, Array]]:
    """The result lies under the name of the role's module, by which it is placed."""
    *_, outputs, inputs = matrix_shape(weight)
    scheme = role.scheme(quantize, inputs)
    if math.prod(weight.shape) < _HUGE or scheme != INT8 or mesh is not None:
        integers, scale = scheme.quantize(expanded(weight, scale))
    else:  # a CPU would hold all of it in float32, even to take a slice
        rows = jnp.arange(outputs).reshape(math.gcd(outputs, 256), -1)
        blocks = jax.lax.map(lambda ids: INT8.quantize(look_up(weight, scale, ids)), rows)
        integers, scale = (part.reshape(outputs, *part.shape[2:]) for part in blocks)
    parts = {"weight": integers, "scale": scale.astype(scheme.scale_dtype or dtype)}
    return constrain({role.module: parts}, mesh)


@partial(axes.jit, static_argnames=("config", "dtype", "mesh"))
def random_params(config: Config, dtype: jnp.dtype, mesh: Mesh | None, key: Array) -> PyTree:
    return constrain(_initialize(config, dtype, range(config.num_hidden_layers), key), mesh)


@functools.cache
def abstract_params(config: Config, dtype: jnp.dtype, quantize: str | None = None) -> PyTree:
    """The shape and dtype of every weight, without allocating any."""
    # Equal layers have equal shapes, so only the first of each kind is traced.
    layers = layer_configs(config)
    firsts = [layers.index(layer) for layer in layers]
    shapes = jax.eval_shape(lambda: _initialize(config, dtype, set(firsts), jax.random.key(0)))
    if quantize:
        shapes = jax.eval_shape(lambda floats: quantized(floats, quantize, dtype), shapes)
    return shapes | {f"layers_{i}": shapes[f"layers_{first}"] for i, first in enumerate(firsts)}


def _initialize(config: Config, dtype: jnp.dtype, layers: Iterable[int], key: Array) -> PyTree:
    """Random weights for the `layers` with these indices, and for all that is outside a layer."""

    def use_each_weight(decoder: Decoder) -> None:
        tokens = jnp.zeros((1, 1), jnp.int32)
        x = decoder.embed(tokens)
        per_layer = decoder.per_layer_inputs(tokens, x)
        at = Positions(jnp.zeros(1, jnp.int32))
        for index in layers:
            block = decoder.layers[index]
            owns_keys = block.config.keys_from is None
            chunk = None if owns_keys else KV.zeros(block.config, 1, 1, dtype)
            block(x, per_layer[index], chunk, None, at, Sites())
        decoder.logits(decoder.norm(x))

    params = Decoder(config, dtype).init(key, method=use_each_weight)["params"]
    check_roles(params)
    if table := params.get("embed_tokens_per_layer"):
        normal = partial(jax.nn.initializers.normal(0.02), dtype=dtype)
        table["weight"] = draw_in_blocks(normal, key, table["weight"].shape)
    return jax.tree.map(lambda weight: weight.astype(dtype), params)


def draw_in_blocks(draw: Callable[[Array, Shape], Array], key: Array, shape: Shape) -> Array:
    """`draw(key, shape)` for an array of any size. At once, a CPU needs 16 bytes for each value."""
    if math.prod(shape) < _HUGE:
        return draw(key, shape)
    count = math.gcd(shape[0], 256)
    block = (shape[0] // count, *shape[1:])
    return jax.lax.map(lambda key: draw(key, block), jax.random.split(key, count)).reshape(shape)
