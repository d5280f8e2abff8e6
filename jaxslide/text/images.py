"""Image files to pixels, as transformers' Pillow processor makes them."""

import math
import os
import warnings
from pathlib import Path

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageOps

from jaxslide.core.config import VisionConfig

Picture = str | os.PathLike[str] | Image.Image
"""The path of an image file, or an image from Pillow."""

MAX_PIXELS = 2**27
_MIN_CROP, _MAX_CROPS, _MIN_RATIO = 256, 4, 1.2  # pan-and-scan's published settings


def preprocess(
    picture: Picture, config: VisionConfig, pan_and_scan: bool = False
) -> Float[np.ndarray, "views 3 size size"]:
    """The whole image, followed by its crops if `pan_and_scan` finds it long enough for some."""
    image = read_image(picture)
    views = [image, *(map(image.crop, _crops(*image.size)) if pan_and_scan else ())]
    size = (config.image_size, config.image_size)
    pixels = np.stack([np.asarray(view.resize(size, config.resample)) for view in views]) / 255
    pixels = (pixels - config.image_mean) / config.image_std
    return np.moveaxis(pixels, -1, 1).astype(np.float32)


def read_image(picture: Picture) -> Image.Image:
    """Upright and in RGB, with white behind anything transparent."""
    if isinstance(picture, Image.Image):
        name = getattr(picture, "filename", "") or "The image"
    elif isinstance(picture, str | os.PathLike):
        name = os.fspath(picture)
    else:
        raise ValueError(f"An image is a path or a PIL image, not a {type(picture).__name__}.")
    try:
        if isinstance(picture, Image.Image):
            return _as_rgb(picture)
        with Path(picture).expanduser().open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # ours is the limit
            return _as_rgb(Image.open(file))
    except FileNotFoundError:
        raise ValueError(f"{name} does not exist. Give the path of a local image file.") from None
    except Image.DecompressionBombError:
        raise ValueError(f"{name} has over {MAX_PIXELS:,} pixels. Scale it down first.") from None
    except (OSError, SyntaxError, EOFError, ValueError) as error:
        cause = (
            "its format is unknown" if isinstance(error, Image.UnidentifiedImageError) else error
        )
        raise ValueError(
            f"{name} cannot be read as an image: {cause}. Save it again as PNG or JPEG."
        ) from None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:  # known from the header, before decoding
        raise Image.DecompressionBombError
    if not image.width * image.height:
        raise ValueError("it has no pixels")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow would clip these to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _crops(width: int, height: int) -> list[tuple[int, int, int, int]]:
    long, short = max(width, height), min(width, height)
    count = min(max(min(math.floor(long / short + 0.5), long // _MIN_CROP), 2), _MAX_CROPS)
    step = math.ceil(long / count)
    if long / short < _MIN_RATIO or min(step, short) < _MIN_CROP:
        return []
    spans = [(start, min(start + step, long)) for start in range(0, long, step)]
    return [(a, 0, b, height) if width >= height else (0, a, width, b) for a, b in spans]
