"""Encoded images, placed among the tokens of a prompt."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int


class PlacedImages(struct.PyTreeNode):
    """Which token takes which row of the images' features.

    Attributes:
        features: The encoded images.
        index: Counts through the tokens of all the images, and is -1 at text.
    """

    features: Float[Array, "images tokens hidden"]
    index: Int[Array, "batch time"]

    @property
    def tokens_per_image(self) -> int:
        return self.features.shape[1]

    @property
    def ahead(self) -> Int[Array, "batch time"]:
        """How many tokens of the same image come after each token."""
        size = self.tokens_per_image
        return jnp.where(self.index < 0, 0, size - 1 - self.index % size)

    def fill(self, x: Float[Array, "batch time hidden"]) -> Float[Array, "batch time hidden"]:
        """The embeddings `x`, with the images' features at their tokens."""
        rows = jnp.take(self.features.reshape(-1, x.shape[-1]), self.index, axis=0, mode="clip")
        return jnp.where(self.index[:, :, None] < 0, x, rows)
