"""The decoder's weights before any are loaded: random ones, or only their shapes."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from jaxslide.core import axes
from jaxslide.core.config import Config
from jaxslide.core.sharding import constrain
from jaxslide.model import precision
from jaxslide.model.hooks import Sites
from jaxslide.model.layers import Decoder
from jaxslide.ops.kv import Positions


@functools.partial(axes.jit, static_argnums=(0, 1, 2))
def random_params(config: Config, dtype: jnp.dtype, mesh: Mesh | None, key: Array) -> PyTree:
    def touch_every_weight(decoder: Decoder) -> None:
        x = decoder.embed(jnp.zeros((1, 1), jnp.int32))
        past, at = [None] * config.num_hidden_layers, Positions(jnp.zeros(1, int))
        decoder.logits(decoder(x, past, at, Sites()).hidden)

    params = Decoder(config, dtype).init(key, method=touch_every_weight)["params"]
    return constrain(jax.tree.map(lambda weight: weight.astype(dtype), params), mesh)


@functools.cache
def abstract_params(config: Config, dtype: jnp.dtype, quantize: str | None = None) -> PyTree:
    """The shape and dtype of every weight, without allocating any."""
    # All layers have the same weights, and tracing one is quicker than tracing 62.
    shallow = dataclasses.replace(config, layer_types=config.layer_types[:1])
    shapes = jax.eval_shape(lambda: random_params(shallow, dtype, None, jax.random.key(0)))
    if quantize:
        shapes = jax.eval_shape(lambda floats: precision.quantized(floats, quantize, dtype), shapes)
    return shapes | {f"layers_{i}": shapes["layers_0"] for i in range(config.num_hidden_layers)}
