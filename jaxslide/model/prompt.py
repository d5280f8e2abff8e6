"""`Prompt`: the ids, mask, images and segments that a caller gives, checked and in one layout.

An image is a run of image tokens that all see each other, so it has to be read all at once. This
module owns that rule: it checks that images are whole, and says where a sequence may be cut.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxslide.core.buckets import bucket, resize_columns
from jaxslide.core.checks import array_module, as_array, require
from jaxslide.core.config import VisionConfig
from jaxslide.model.vision import Features, PlacedImages

Ids = Array | np.ndarray | Sequence[Any]
"""An integer array [batch, time], or one list of ids for each row."""


class Prompt(struct.PyTreeNode):
    """A batch of checked ids. The arrays are NumPy's unless the caller is tracing.

    Attributes:
        ids: The ids, with padding anywhere.
        mask: False on padding.
        valid: False for a row that failed a check under a trace, where nothing can raise.
        images: The encoded images in order of appearance, if there are any.
        image_token: The id that images fill, if the model takes them.
        segments: The number of each token's document, if a row may have several.
    """

    ids: Int[Array | np.ndarray, "batch time"]
    mask: Bool[Array | np.ndarray, "batch time"]
    valid: Bool[Array | np.ndarray, " batch"]
    images: Float[Array, "images tokens hidden"] | None = None
    image_token: int | None = struct.field(pytree_node=False, default=None)
    segments: Int[Array | np.ndarray, "batch time"] | None = None

    @classmethod
    def create(
        cls,
        ids: Ids,
        mask: Ids | None,
        vocab_size: int,
        vision: VisionConfig | None = None,
        images: Sequence[Features] | None = (),
        segments: Ids | None = None,
    ) -> "Prompt":
        """With None for `images`, the ids may hold any number, whose features are added later."""
        ids, mask = _as_padded_arrays(ids, mask)
        if segments is not None:
            segments = _as_segments(segments, ids.shape)
            mask = mask & (segments != 0)
        image_token = None if vision is None else vision.image_token_index
        valid = _check_vocabulary(ids, mask, vocab_size, image_token)
        if vision is not None:
            num_images = None if images is None else len(images)
            valid = valid & _check_images(ids, mask, vision, num_images)
        if segments is not None:
            valid = valid & _check_segments(segments, ids, mask, image_token)
        return cls(ids.astype(np.int32), mask, valid, _stack(images or ()), image_token, segments)

    @property
    def batch_size(self) -> int:
        return self.ids.shape[0]

    @property
    def width(self) -> int:
        return self.ids.shape[1]

    @property
    def lengths(self) -> Int[Array | np.ndarray, " batch"]:
        """How many tokens each row has, without its padding."""
        return self.mask.sum(axis=1, dtype=np.int32)

    def resized(self, width: int) -> "Prompt":
        ids = resize_columns(self.ids, width)
        mask = resize_columns(self.mask, width)
        segments = None if self.segments is None else resize_columns(self.segments, width)
        return self.replace(ids=ids, mask=mask, segments=segments)

    def followed_by(self, other: "Prompt") -> "Prompt":
        """Both prompts, row by row, with all the padding at the end. `other` is only text."""
        xp = array_module(self, other)
        ids = xp.concatenate([self.ids, other.ids], axis=1)
        mask = xp.concatenate([self.mask, other.mask], axis=1)
        joined = self.replace(ids=_padding_last(ids, mask), mask=_padding_last(mask, mask))
        return joined.valid_if(other.valid)

    def valid_if(self, ok: Bool[Array | np.ndarray, "*rows"] | np.bool_) -> "Prompt":
        """Mark the rows that fail a further check."""
        valid = self.valid & ok
        return Prompt(self.ids, self.mask, valid, self.images, self.image_token, self.segments)

    def refusing_images(self, image_token: int | None, message: str) -> "Prompt":
        """Raise `message` if there is an image, whose tokens this caller would read as text."""
        if image_token is None:
            return self
        has_image = (self.mask & (self.ids == image_token)).any(axis=1)
        is_text = require(~has_image, lambda _: ValueError(message))
        return self.valid_if(is_text)

    def packed_ids(self) -> Int[Array, "batch time"]:
        return pack(self.ids, self.mask)

    def origins(self) -> Int[Array, "batch time"] | None:
        """The column of `packed_ids` at which each token's document begins, if rows are packed."""
        if self.segments is None:
            return None
        is_first = _differs_from_previous(pack(self.segments, self.mask))
        return lax.cummax(is_first * jnp.arange(self.width, dtype=jnp.int32), axis=1)

    def follows_a_token(self) -> Bool[Array, "batch time"]:
        """False at the first token of a row or of a document, which nothing predicts."""
        places = jnp.cumsum(self.mask, axis=1) - 1
        origins = self.origins()
        return places > (0 if origins is None else unpack(origins, self.mask))

    def count_images(self, config: VisionConfig) -> Int[Array | np.ndarray, " batch"]:
        is_image = self.mask & (self.ids == config.image_token_index)
        return is_image.sum(axis=1, dtype=np.int32) // config.mm_tokens_per_image

    def placed_images(self) -> PlacedImages | None:
        """The images, laid out like `packed_ids`."""
        if self.images is None or self.image_token is None:
            return None
        is_image = self.packed_ids() == self.image_token
        index = jnp.cumsum(is_image, dtype=jnp.int32).reshape(is_image.shape) - 1
        return PlacedImages(self.images, jnp.where(is_image, index, -1))


def check_sequence(
    ids: Any, vocab_size: int, vision: VisionConfig | None, num_images: int
) -> list[int]:
    """Check the ids of one prompt that is to get a reply, and whose images are not encoded yet."""
    row, mask = _as_padded_arrays([ids], None)
    if not row.size:
        raise ValueError("The prompt is empty. Give it at least the BOS token.")
    _check_vocabulary(row, mask, vocab_size, None if vision is None else vision.image_token_index)
    if vision is not None:
        _check_images(row, mask, vision, num_images)
        if row[0, -1] == vision.image_token_index:
            raise ValueError("The prompt ends in an image. End it with a token of text.")
    return row[0].tolist()


def pack(
    values: Int[Array | np.ndarray, "batch time"], mask: Bool[Array | np.ndarray, "batch time"]
) -> Int[Array, "batch time"]:
    """Move each row's values under `mask` to its front, and put zeros after them.

    This is a scatter, since a sort would take a TPU long to compile.
    """
    batch, time = values.shape
    places = jnp.where(mask, jnp.cumsum(mask, axis=1) - 1, time)
    return jnp.zeros_like(values).at[jnp.arange(batch)[:, None], places].set(values, mode="drop")


def unpack(
    values: Shaped[Array, "batch time *rest"], mask: Bool[Array | np.ndarray, "batch time"]
) -> Shaped[Array, "batch time *rest"]:
    """Undo `pack`: each token's values where the caller put the token, and zeros on padding."""
    mask = mask.reshape(mask.shape + (1,) * (values.ndim - 2))
    places = jnp.cumsum(mask, axis=1) - 1
    return jnp.where(mask, jnp.take_along_axis(values, places, axis=1, mode="clip"), 0)


@partial(jax.jit, static_argnames="image_token")
def cut_outside_images(
    tokens: Int[Array, "batch capacity"],
    lengths: Int[Array, " batch"],
    cuts: Int[Array, " batch"],
    image_token: int | None,
) -> Int[Array, " batch"]:
    """Move each cut that would split an image back to that image's start."""
    positions = jnp.arange(tokens.shape[1] + 1, dtype=jnp.int32)
    is_image = jnp.pad(tokens == image_token, ((0, 0), (1, 1)))
    splits_image = is_image[:, :-1] & is_image[:, 1:] & (positions < lengths[:, None])
    return jnp.where(~splits_image & (positions <= cuts[:, None]), positions, 0).max(axis=1)


def has_image(
    tokens: Int[Array, "batch capacity"],
    starts: Int[Array, " batch"],
    ends: Int[Array, " batch"],
    image_token: int | None,
) -> Bool[Array, " batch"]:
    """Whether each row has part of an image in `tokens[start:end]`."""
    positions = jnp.arange(tokens.shape[1])
    is_inside = (positions >= starts[:, None]) & (positions < ends[:, None])
    return (is_inside & (tokens == image_token)).any(axis=1)


def image_starts(ids: Sequence[int], image_token: int | None) -> list[int]:
    """The position of each image's first token."""
    pairs = zip([-1, *ids], ids, strict=False)
    return [
        position
        for position, (previous, token) in enumerate(pairs)
        if token == image_token and previous != image_token
    ]


def _as_padded_arrays(ids: Ids, mask: Ids | None) -> tuple[Any, Any]:
    """The ids and their mask, as two arrays of shape [batch, time]."""
    if any(isinstance(leaf, str) for leaf in jax.tree.leaves(ids)):
        raise ValueError("Expected token ids, not text. For text, use jaxslide.complete.")
    if isinstance(ids, Sequence):
        array, is_real = _pad_rows([as_array(row) for row in ids])
    else:
        array = as_array(ids)
        is_real = np.ones(array.shape, bool)
    if array.ndim != 2 or not len(array):
        raise ValueError(
            f"Token ids must have shape [batch, time], not {list(array.shape)}. "
            "For one sequence, pass [ids]."
        )
    if array.size and array.dtype.kind not in "iu":
        raise ValueError(f"Token ids must be integers, not {array.dtype}.")
    if mask is None:
        return array, is_real

    given = as_array(mask)
    if given.shape != array.shape or given.dtype.kind not in "biu":
        raise ValueError(
            f"mask must be boolean with the ids' shape {list(array.shape)}, False on padding, "
            f"not {given.dtype}{list(given.shape)}."
        )
    return array, is_real & (given != 0)


def _pad_rows(rows: list[Any]) -> tuple[Any, Bool[np.ndarray, "batch time"]]:
    if not rows or any(row.ndim != 1 for row in rows):
        raise ValueError(
            "Token ids must have shape [batch, time]: a list of ids for each row. "
            "For one sequence, pass [ids]."
        )
    lengths = np.array([len(row) for row in rows])
    width = int(lengths.max())
    rows = [row if len(row) else row.astype(int) for row in rows]  # NumPy makes floats of []
    padded = as_array([resize_columns(row[None], width)[0] for row in rows])
    return padded, np.arange(width) < lengths[:, None]


def _check_vocabulary(ids: Any, mask: Any, vocab_size: int, image_token: int | None) -> Any:
    is_known = (ids >= 0) & (ids < vocab_size)
    if image_token is not None:  # it is never looked up, so it may lie beyond the embedding
        is_known = is_known | (ids == image_token)
    is_unknown = mask & ~is_known

    def unknown_id(row: int) -> ValueError:
        column = is_unknown[row].argmax()
        return ValueError(
            f"Token id {ids[row, column]} (row {row}, column {column}) is outside the "
            f"vocabulary of {vocab_size}. Check that the tokenizer belongs to this model."
        )

    return require(~is_unknown.any(axis=1), unknown_id)


def _check_images(ids: Any, mask: Any, config: VisionConfig, num_images: int | None) -> Any:
    """Whether the ids hold only whole images, and `num_images` of them if that is given.

    If not, no row can be trusted to have its own images, so there is one answer for the batch.
    """
    size = config.mm_tokens_per_image
    token = config.image_token_index
    is_image = _padding_last(mask & (ids == token), mask)
    next_is_image = resize_columns(is_image[:, 1:], is_image.shape[1])
    image_is_unfinished = is_image.cumsum(axis=1) % size > 0
    are_whole = require(
        (~is_image | (next_is_image == image_is_unfinished)).all(axis=1),
        lambda row: ValueError(
            f"Row {row} cuts an image, or joins two: each is exactly {size} tokens of "
            f"id {token} in a row, given in one call. End the chunk before or after the image."
        ),
    )
    if num_images is None:
        return are_whole.all()
    count_matches = require(
        is_image.sum() == num_images * size,
        lambda _: ValueError(
            f"The tokens have room for {is_image.sum() // size} images, and {num_images} were "
            "given. Pass one for each run of image tokens, in order of appearance."
        ),
    )
    return are_whole.all() & count_matches


def _as_segments(segments: Ids, shape: tuple[int, ...]) -> Any:
    is_ragged = isinstance(segments, Sequence)
    array = _pad_rows([as_array(row) for row in segments])[0] if is_ragged else as_array(segments)
    if array.shape != shape or array.dtype.kind not in "iu":
        raise ValueError(
            f"segments must be integers with the ids' shape {list(shape)}, 0 on padding, not "
            f"{array.dtype}{list(array.shape)}."
        )
    return array.astype(np.int32)


def _check_segments(segments: Any, ids: Any, mask: Any, image_token: int | None) -> Any:
    """Whether each of a row's segments is one run of tokens, with none but whole images."""
    xp = array_module(segments, ids, mask)
    numbers = _padding_last(segments * mask, mask)
    is_first = _differs_from_previous(numbers)
    num_distinct = _differs_from_previous(xp.sort(numbers, axis=1)).sum(axis=1)
    valid = require(
        (is_first.sum(axis=1) == num_distinct) & (numbers >= 0).all(axis=1),
        lambda row: ValueError(
            f"Row {row} has a segment that is negative, or in two places. Give each document a "
            "number of its own from 1 up, and padding 0."
        ),
    )
    if image_token is None:
        return valid
    is_image = _padding_last(mask & (ids == image_token), mask)
    return valid & require(
        ~(is_first & is_image & ~_differs_from_previous(is_image)).any(axis=1),
        lambda row: ValueError(f"Row {row} has an image in two segments. Keep each in one."),
    )


def _differs_from_previous(values: Any) -> Any:
    """True in each row's first column too."""
    xp = array_module(values)
    return xp.pad(values[:, 1:] != values[:, :-1], ((0, 0), (1, 0)), constant_values=True)


def _padding_last(values: Any, mask: Any) -> Any:
    xp = array_module(values, mask)
    return xp.take_along_axis(values, xp.argsort(~mask, axis=1, stable=True), axis=1)


def _stack(images: Sequence[Features]) -> Float[Array, "images tokens hidden"] | None:
    """The images in one array, filled up to a power of two so that few counts compile."""
    if not images:
        return None
    filling = [images[0]] * (bucket(len(images)) - len(images))
    return jnp.stack([*images, *filling])
