"""Operations without weights that a CPU's compiler needs in another form."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxslide.ops.backend import or_zeros, per_platform

_ARGMAX_BLOCK = 512


def argmax(scores: Float[Array, "*rows size"]) -> Int[Array, "*rows"]:
    *rows, size = scores.shape
    plain, block = partial(jnp.argmax, axis=-1), int(np.gcd(size, _ARGMAX_BLOCK))

    def on_cpu(scores: Array) -> Array:
        # XLA vectorises a maximum and not its place, so only the best block is searched for that.
        blocks = scores.reshape(*rows, size // block, block)
        best = plain(blocks.max(axis=-1))
        within = jnp.take_along_axis(blocks, best[..., None, None], axis=-2, mode="clip")
        return best * block + plain(within[..., 0, :])

    if size <= _ARGMAX_BLOCK:
        return plain(scores).astype(jnp.int32)
    return per_platform(scores, cpu=on_cpu, default=plain).astype(jnp.int32)


def cos_and_sin(
    angles: Float[Array, "*shape"], mesh: Mesh | None
) -> tuple[Float[Array, "*shape"], Float[Array, "*shape"]]:
    def plain(angles: Array) -> tuple[Array, Array]:
        return jnp.cos(angles), jnp.sin(angles)

    def on_cpu(angles: Array) -> tuple[Array, Array]:
        # Outside a branch they are fused into their users, and computed again for each head.
        return or_zeros(~jnp.isnan(angles).all(), partial(plain, angles))

    if mesh is not None:  # the branch's condition would be an all-reduce in every layer
        return plain(angles)
    return per_platform(angles, cpu=on_cpu, default=plain)
