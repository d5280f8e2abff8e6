"""The vision half of a model: pixels to features, and features to their tokens in a prompt."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PyTree

from jaxslide.core import axes
from jaxslide.core.checks import as_array
from jaxslide.core.config import VisionConfig
from jaxslide.core.sharding import place
from jaxslide.model.siglip import ImageEncoder
from jaxslide.model.weights import check_roles
from jaxslide.ops.backend import or_zeros

Pixels = Float[Array | np.ndarray, "images 3 size size"]
"""Preprocessed images, as `encode_with_images` returns them."""
RowPixels = Float[Array | np.ndarray, "batch max_images 3 size size"]
"""Each row's preprocessed images and then padding, as in a `Batch`."""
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
    check_pixels(array, vision.config, ["images"], "encode_with_images")
    encoder = _bind(vision, mesh)
    return [place(encoder(jnp.asarray(image, jnp.float32)), mesh) for image in array]


@functools.partial(axes.jit, static_argnames="mesh")
def encode_rows(
    vision: Vision, pixels: RowPixels, counts: Int[Array, " batch"], mesh: Mesh | None
) -> Float[Array, "images tokens hidden"]:
    """The first `counts` images of each row in order of appearance, and then zeros.

    The tower is frozen here. It encodes one image at a time, and none of the padding.
    """
    vision, pixels = lax.stop_gradient((vision, pixels))
    is_real = jnp.arange(pixels.shape[1]) < counts[:, None]
    rows, columns = jnp.nonzero(is_real, size=is_real.size)
    are_needed = jnp.arange(is_real.size) < is_real.sum()

    def encode(item: tuple[Array, Array, Array]) -> Features:
        needed, row, column = item
        image = jnp.asarray(pixels[row, column], jnp.float32)
        return or_zeros(needed, lambda: _bind(vision, mesh)(image))

    return lax.map(encode, (are_needed, rows, columns))


def check_pixels(pixels: Any, config: VisionConfig, leading: list[str], maker: str) -> None:
    """Raise unless `pixels` are images, in axes with the `leading` names."""
    shape = (3, config.image_size, config.image_size)
    if pixels.shape[len(leading) :] != shape or not jnp.issubdtype(pixels.dtype, jnp.floating):
        expected = ", ".join(map(str, [*leading, *shape]))
        raise ValueError(
            f"images must be preprocessed floats of shape [{expected}], not "
            f"{pixels.dtype}{list(pixels.shape)}. {maker} makes them from files."
        )


def _bind(vision: Vision, mesh: Mesh | None) -> ImageEncoder:
    hidden_size = vision.params["multi_modal_projector"]["mm_input_projection_weight"].shape[1]
    return ImageEncoder(vision.config, hidden_size, mesh).bind({"params": vision.params})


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
