"""Whole sequences that are read without a cache to write: by training, `score` and `activations`.

Only these can be packed, and only these take a `Batch`'s images, which are padded for each row so
that one program serves any number of them.
"""

from typing import Any

import jax
import numpy as np

from jaxslide.core.checks import as_array, require
from jaxslide.model.gemma import Gemma
from jaxslide.model.prompt import Ids, Prompt
from jaxslide.model.vision import (
    Pixels,
    RowPixels,
    check_pixels,
    encode_images,
    encode_rows,
    require_vision,
)


def read_rows(
    model: Gemma,
    ids: Ids,
    mask: Ids | None,
    images: Pixels | RowPixels | None,
    segments: Ids | None = None,
) -> Prompt:
    """A caller's rows, checked against `model`, with their images in either layout encoded."""
    if np.ndim(images) == 5:  # type: ignore[arg-type]
        return with_features(model, check_rows(model, ids, mask, images, segments), images)
    features = encode_images(model.vision, images, model.mesh)
    vision = None if model.vision is None else model.vision.config
    return Prompt.create(ids, mask, model.config.vocab_size, vision, features, segments)


def check_rows(
    model: Gemma, ids: Ids, mask: Ids | None, images: Any, segments: Ids | None
) -> Prompt:
    """The rows, if they have enough `images` each. These are not encoded yet."""
    config = require_vision(model.vision).config
    pixels = as_pixels(images)
    check_pixels(pixels, config, ["rows", "max_images"], "make_batch")
    rows = Prompt.create(ids, mask, model.config.vocab_size, config, None, segments)
    if len(pixels) != rows.batch_size:
        raise ValueError(f"images has {len(pixels)} rows, and the tokens have {rows.batch_size}.")
    counts = rows.count_images(config)
    have_enough = require(
        counts <= pixels.shape[1],
        lambda row: ValueError(
            f"Row {row} has tokens for {counts[row]} images, and images has {pixels.shape[1]} for "
            "each row. Give one for each run of image tokens."
        ),
    )
    return rows.valid_if(have_enough.all())  # later rows would get others' images


def with_features(model: Gemma, rows: Prompt, images: Any) -> Prompt:
    """Rows from `check_rows`, with their images encoded by a tower that takes no gradient."""
    vision = require_vision(model.vision)
    pixels = as_pixels(images)
    if not pixels.size:
        return rows
    counts = rows.count_images(vision.config)
    return rows.replace(images=encode_rows(vision, pixels, counts, model.mesh))


def as_pixels(images: Any) -> Any:
    """An array. One that is on a device stays there, since pixels are large."""
    return images if isinstance(images, jax.Array) else as_array(images)
