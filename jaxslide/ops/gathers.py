"""Gathering one layer's weights, which a training state splits further than a model does."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, PyTree

from jaxslide.core.sharding import constrain
from jaxslide.ops.backend import per_platform


def gathered(variables: PyTree, x: Float[Array, "batch time hidden"], mesh: Mesh | None) -> PyTree:
    """The Flax `variables` of the layer that is about to read `x`, placed as a model's are."""
    if mesh is None:
        return variables

    def gather(variables: PyTree) -> PyTree:
        return {
            collection: constrain({"layers_0": weights}, mesh)["layers_0"]
            for collection, weights in variables.items()
        }

    def on_cpu(variables: PyTree) -> PyTree:
        # Its compiler starts at once all gathers that do not have to wait for something.
        never = (x < -jnp.inf).any()
        return lax.cond(never, partial(jax.tree.map, jnp.zeros_like), gather, variables)

    # The weights beneath an adapter are frozen and so in place, and a branch would copy them.
    trained = {"lora": variables["lora"]} if variables.get("lora") else variables
    return {**variables, **per_platform(trained, cpu=on_cpu, default=gather)}
