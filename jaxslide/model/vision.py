"""The vision half of a model: pixels to features, and features to their tokens in a prompt."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PyTree

from jaxslide.core import axes
from jaxslide.core.checks import as_array
from jaxslide.core.config import VisionConfig
from jaxslide.core.sharding import place
from jaxslide.model.siglip import ImageEncoder
from jaxslide.model.weights import check_roles

Pixels = Float[Array | np.ndarray, "images 3 size size"]
"""Preprocessed images, as `encode_with_images` returns them."""
Features = Float[Array, "tokens hidden"]
"""One image as the decoder reads it."""


class Vision(struct.PyTreeNode):
    """The weights of the tower and the projector."""

    params: PyTree = struct.field(repr=False)
    config: VisionConfig = struct.field(pytree_node=False)


def require_vision(vision: Vision | None) -> Vision:
    if vision is None:
        raise ValueError(
            "This model was loaded for text only, so it cannot take images. Load a 4B, 12B or 27B "
            "checkpoint with vision=True (--vision)."
        )
    return vision


def is_same_vision(first: Vision | None, second: Vision | None) -> bool:
    """Whether both encode an image to the same features."""
    if first is None or second is None or first.config != second.config:
        return False
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return all(a is b or (a.dtype == b.dtype and jnp.array_equal(a, b)) for a, b in pairs)


@axes.on_any_mesh
def encode_images(
    vision: Vision | None, pixels: Pixels | None, mesh: Mesh | None
) -> list[Features]:
    """Encode one image at a time, so that neither memory nor compiling depends on their number."""
    if pixels is None:
        return []
    vision = require_vision(vision)
    array = as_array(pixels)
    size = vision.config.image_size
    if array.shape[1:] != (3, size, size) or not jnp.issubdtype(array.dtype, jnp.floating):
        raise ValueError(
            f"images must be preprocessed floats of shape [images, 3, {size}, {size}], not "
            f"{array.dtype}{list(array.shape)}. encode_with_images makes them from files."
        )
    hidden_size = vision.params["multi_modal_projector"]["mm_input_projection_weight"].shape[1]
    encoder = ImageEncoder(vision.config, hidden_size, mesh).bind({"params": vision.params})
    return [place(encoder(jnp.asarray(image, jnp.float32)), mesh) for image in array]


@functools.cache
def abstract_vision(config: VisionConfig, hidden_size: int, dtype: jnp.dtype) -> Vision:
    """The shape and dtype of every weight, without allocating any."""
    pixels = jax.ShapeDtypeStruct((3, config.image_size, config.image_size), jnp.float32)
    shapes = jax.eval_shape(ImageEncoder(config, hidden_size).init, jax.random.key(0), pixels)
    check_roles(shapes["params"])
    return Vision(jax.tree.map(lambda leaf: leaf.update(dtype=dtype), shapes["params"]), config)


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
