"""Which token takes which row of the images' features. The mask and chunking follow from that."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jaxslide.core.buckets import bucket
from jaxslide.core.checks import is_traced
from jaxslide.core.config import VisionConfig
from jaxslide.model.prompt import Padded
from jaxslide.model.vision.encoder import Features


class Images(struct.PyTreeNode):
    """`index` counts through the tokens of all the images, and is -1 at text."""

    features: Float[Array, "images tokens hidden"]
    index: Int[Array, "batch time"]

    @property
    def size(self) -> int:
        return self.features.shape[1]

    @property
    def behind(self) -> Int[Array, "batch time"]:
        """How many tokens of the same image come before each token."""
        return jnp.where(self.index < 0, 0, self.index % self.size)

    @property
    def ahead(self) -> Int[Array, "batch time"]:
        return jnp.where(self.index < 0, 0, self.size - 1 - self.behind)

    def fill(self, x: Float[Array, "batch time hidden"]) -> Float[Array, "batch time hidden"]:
        rows = jnp.take(self.features.reshape(-1, x.shape[-1]), self.index, axis=0, mode="clip")
        return jnp.where(self.index[:, :, None] < 0, x, rows)


def check_images(tokens: Padded, config: VisionConfig, count: int) -> Bool[Array | np.ndarray, ""]:
    """Raise unless `tokens` hold `count` whole images. Under a trace, return whether they do."""
    xp: Any = jnp if is_traced(tokens) else np
    size, token = config.mm_tokens_per_image, config.image_token_index
    order = xp.argsort(~tokens.mask, axis=1, stable=True)
    is_image = xp.take_along_axis(tokens.mask & (tokens.ids == token), order, axis=1)
    seen = xp.cumsum(is_image, axis=1)
    goes_on = xp.pad(is_image, ((0, 0), (0, 1)))[:, 1:]
    whole = (~is_image | (goes_on == (seen % size > 0))).all(axis=1)
    matches = is_image.sum() == count * size
    if xp is np and not whole.all():
        raise ValueError(
            f"Row {whole.argmin()} cuts an image, or joins two: each is exactly {size} tokens of "
            f"id {token} in a row, given in one call. End the chunk before or after the image."
        )
    if xp is np and not matches:
        raise ValueError(
            f"The tokens have room for {is_image.sum() // size} images, and {count} were given. "
            "Pass one for each run of image tokens, in order of appearance."
        )
    return whole.all() & matches


def place_images(
    packed_ids: Int[Array, "batch time"],
    image_token: int | None,
    features: Float[Array, "images tokens hidden"] | None,
) -> Images | None:
    if features is None or image_token is None:
        return None
    is_image = jnp.equal(packed_ids, image_token)
    index = jnp.cumsum(is_image, dtype=jnp.int32).reshape(is_image.shape) - 1
    return Images(features, jnp.where(is_image, index, -1))


def stacked(features: Sequence[Features]) -> Float[Array, "images tokens hidden"] | None:
    """Filled up to a power of two, so that few counts compile."""
    spare = bucket(len(features)) - len(features)
    return jnp.stack([*features, *[features[0]] * spare]) if features else None
