"""The ways to run one model on this device: each precision, with each kernel."""

import itertools
import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array

from jaxslide.core.config import Config, layer_configs
from jaxslide.core.quantization import INT4, INT8
from jaxslide.core.sharding import shardings
from jaxslide.core.terminal import as_flag
from jaxslide.model.gemma import Gemma
from jaxslide.model.weights import abstract_params, draw_in_blocks
from jaxslide.ops import backend
from jaxslide.ops.kernels import kernels_for

_LARGEST_WEIGHT = 0.02 * math.sqrt(3)  # uniform, with the usual initial deviation of 0.02
# In a larger stack all experts are alike. That changes no speed, and saves a CPU many minutes.
_LARGE_STACK = 2**27
# It leaves the last chosen expert so small a share that a check survives rounding's choice of it.
_ROUTER_GAIN = 150


class Variant(NamedTuple):
    """One way to run a model. Each field has the name of its flag."""

    dtype: str
    quantize: str | None = None
    quantize_cache: str | None = None
    attention: str = "portable"

    @property
    def precision(self) -> "Variant":
        """The same variant with the portable kernel."""
        return self._replace(attention="portable")

    @property
    def flags(self) -> str:
        """The flags that choose this variant on the command line."""
        given = {name: value for name, value in self._asdict().items() if value}
        if self.attention == "portable":
            del given["attention"]
        return " ".join(f"{as_flag(name)} {value}" for name, value in given.items())


def variants(config: Config, stored: str | None) -> list[Variant]:
    """The variants to try. Those nearest the default are first, so a short run tries each option.

    Weights that are already quantized, in the scheme `stored`, run only in that scheme.
    """
    native = backend.default_dtype().name
    other = "float32" if native == "bfloat16" else "bfloat16"
    precisions = [
        Variant(native, stored),
        Variant(native, stored or "int8"),
        Variant(native, stored or "int4"),
        Variant(native, stored or "int8", "int8"),
        Variant(other, stored),
    ]
    # A kernel is worth trying if any layer can use it. The others take the portable path.
    narrowest_head = min(layer.head_dim for layer in layer_configs(config))
    found = [
        precision._replace(attention=kernel)
        for precision in dict.fromkeys(precisions)
        for kernel in kernels_for(jnp.dtype(precision.dtype), narrowest_head)
    ]

    def changes(variant: Variant) -> int:
        return sum([variant.precision != precisions[0], variant.attention != "portable"])

    return sorted(found, key=lambda variant: (variant.dtype != native, changes(variant)))


def random_model(config: Config, variant: Variant, mesh: Mesh | None) -> Gemma:
    """Random weights, made one at a time in their own precision and place.

    `Gemma.random` would need the whole model in floats first, and a long compilation.
    """
    shapes = abstract_params(config, jnp.dtype(variant.dtype), variant.quantize)
    placements = jax.tree.map(lambda _: None, shapes) if mesh is None else shardings(shapes, mesh)
    seeds = itertools.count()
    is_centered = layer_configs(config)[0].zero_centered_norms

    def make(
        path: tuple, leaf: jax.ShapeDtypeStruct, placement: jax.sharding.Sharding | None
    ) -> Array:
        if path[-1].key == "scale" and path[-2].key == "router":
            return jnp.full(leaf.shape, _ROUTER_GAIN, leaf.dtype, device=placement)
        if path[-1].key == "scale":
            largest = 8 if leaf.dtype == INT4.scale_dtype else 127
            return jnp.full(leaf.shape, _LARGEST_WEIGHT / largest, leaf.dtype, device=placement)
        if leaf.ndim == 1:
            gain = 1.0
            if path[-2].key == "k_norm":  # as trained: with a gain of 1, unscaled scores saturate
                gain = min(math.sqrt(config.query_pre_attn_scalar / leaf.size), 1)
            return jnp.full(leaf.shape, gain - is_centered, leaf.dtype, device=placement)
        return _random_matrix(jax.random.key(next(seeds)), leaf.shape, leaf.dtype, placement)

    params = jax.tree.map_with_path(make, shapes, placements)
    return Gemma(params, config, mesh=mesh, attention=variant.attention)


@partial(jax.jit, static_argnums=(1, 2, 3))
def _random_matrix(
    key: Array, shape: tuple[int, ...], dtype: jnp.dtype, placement: jax.sharding.Sharding | None
) -> Array:
    def draw(key: Array, shape: tuple[int, ...]) -> Array:
        integers = jax.random.bits(key, shape, jnp.uint8).view(jnp.int8)
        if dtype == INT4.dtype:
            return jnp.rint(integers / 18).astype(dtype)
        if dtype == INT8.dtype:
            return integers
        return (integers * (_LARGEST_WEIGHT / 127)).astype(dtype)

    if len(shape) > 2 and math.prod(shape) > _LARGE_STACK:
        matrix = jnp.broadcast_to(draw(key, shape[1:]), shape)
    else:
        matrix = draw_in_blocks(draw, key, shape)
    return matrix if placement is None else jax.lax.with_sharding_constraint(matrix, placement)
