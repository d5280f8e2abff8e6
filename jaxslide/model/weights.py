"""The decoder's weights: random ones, their shapes, and their precision."""

import functools
from collections.abc import Iterable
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
    matrix_shape,
    quantization_of,
    scheme_for,
    scheme_of,
)
from jaxslide.core.sharding import constrain
from jaxslide.model.hooks import Sites
from jaxslide.model.layers import Decoder
from jaxslide.ops import backend
from jaxslide.ops.kv import KV, Positions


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
            "Gemma 3's activations overflow float16. Use bfloat16, which takes the same memory, "
            "or float32."
        )


def cast(tree: PyTree, dtype: jnp.dtype) -> PyTree:
    """Every float in `dtype`, except int4's scales."""

    def cast_leaf(path: tuple, leaf: Array) -> Array:
        is_kept = path[-1].key == "scale" and leaf.dtype == INT4.scale_dtype
        return leaf if is_kept or jnp.issubdtype(leaf.dtype, jnp.integer) else leaf.astype(dtype)

    return jax.tree.map_with_path(cast_leaf, tree)


def expanded(weight: Array, scale: Array | None) -> Float[Array, "outputs inputs"]:
    return weight if scale is None else scheme_of(weight).expand(weight, scale)


def quantized(params: PyTree, quantize: str, dtype: jnp.dtype, mesh: Mesh | None = None) -> PyTree:
    """With every matrix in integers, beside its scales. One at a time, to save memory."""
    weights = flatten_dict(params)
    is_begun = quantization_of(weights.values()) == quantize
    for *path, name in list(weights):
        weight, scale = weights[(*path, name)], weights.get((*path, "scale"))
        if name == "weight" and weight.ndim > 1 and (scale is None or not is_begun):
            rounded = _rounded(weight, scale, path[-1], quantize, dtype, mesh)[path[-1]]
            weights |= {(*path, part): array for part, array in rounded.items()}
    return unflatten_dict(weights)


@partial(axes.jit, static_argnums=(2, 3, 4, 5))
def _rounded(
    weight: Array,
    scale: Array | None,
    module: str,
    quantize: str,
    dtype: jnp.dtype,
    mesh: Mesh | None,
) -> dict[str, dict[str, Array]]:
    scheme = scheme_for(quantize, module, matrix_shape(weight))
    integers, scale = scheme.quantize(expanded(weight, scale))
    parts = {"weight": integers, "scale": scale.astype(scheme.scale_dtype or dtype)}
    return constrain({module: parts}, mesh)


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
        x = decoder.embed(jnp.zeros((1, 1), jnp.int32))
        at = Positions(jnp.zeros(1, jnp.int32))
        for index in layers:
            block = decoder.layers[index]
            owns_keys = block.config.keys_from is None
            chunk = None if owns_keys else KV.zeros(block.config, 1, 1, dtype)
            block(x, chunk, None, at, Sites())
        decoder.logits(decoder.norm(x))

    params = Decoder(config, dtype).init(key, method=use_each_weight)["params"]
    return jax.tree.map(lambda weight: weight.astype(dtype), params)
