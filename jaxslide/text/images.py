"""Image files to pixels, as transformers' Pillow processor makes them."""

import base64
import io
import math
import os
import re
import warnings
from collections.abc import Sequence
from typing import BinaryIO
from urllib.parse import urlsplit
from urllib.request import url2pathname

import numpy as np
from jaxtyping import Float, Shaped, UInt8
from PIL import ExifTags, Image, ImageOps

from jaxslide.core import limits
from jaxslide.core.checks import check_count
from jaxslide.core.config import VisionConfig
from jaxslide.storage.paths import expand_path

Picture = str | os.PathLike[str] | Image.Image
"""The path of an image file, a data URL, or an image from Pillow."""

MAX_PIXELS = 2**27
_STRIP = 256  # rows
_DATA_URL = re.compile(r"data:[\w/+.;=-]*;base64,")
_WEB_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# Pan-and-scan's published settings.
_MIN_CROP = 256
_MAX_CROPS = 4
_MIN_RATIO = 1.2


def preprocess(
    picture: Picture, config: VisionConfig, pan_and_scan: bool = False
) -> Float[np.ndarray, "views 3 size size"]:
    """The whole image, followed by its crops if `pan_and_scan` finds it long enough for some."""
    image = read_image(picture)
    views = [image]
    if pan_and_scan:
        views += [image.crop(box) for box in _crops(*image.size)]
    size = (config.image_size, config.image_size)
    pixels = np.stack([np.asarray(view.resize(size, config.resample)) for view in views]) / 255
    pixels = (pixels - config.image_mean) / config.image_std
    return np.moveaxis(pixels, -1, 1).astype(np.float32)


def read_image(picture: Picture) -> Image.Image:
    """Load the image upright and in RGB, with white behind anything transparent."""
    if isinstance(picture, Image.Image):
        name = getattr(picture, "filename", "") or "The image"
    elif isinstance(picture, str | os.PathLike):
        name = os.fspath(picture)
    else:
        raise ValueError(f"An image is a path or a PIL image, not a {type(picture).__name__}.")
    if isinstance(picture, str) and re.match(r"(?!file:)[a-z][a-z\d]+://", picture):
        raise ValueError(f"{name:.80} is a URL, which is never fetched. Download it first.")
    if _DATA_URL.match(name):
        name = "The data URL"
    try:
        if isinstance(picture, Image.Image):
            return _as_rgb(picture)
        with _open(os.fspath(picture)) as file, warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # ours is the limit
            return _as_rgb(Image.open(file))
    except FileNotFoundError:
        raise ValueError(f"{name} does not exist. Give the path of a local image file.") from None
    except Image.DecompressionBombError:
        raise ValueError(f"{name} has over {MAX_PIXELS:,} pixels. Scale it down first.") from None
    except (OSError, SyntaxError, EOFError, ValueError) as error:
        is_unknown = isinstance(error, Image.UnidentifiedImageError)
        cause = "its format is unknown" if is_unknown else error
        raise ValueError(
            f"{name} cannot be read as an image: {cause}. Save it again as PNG or JPEG."
        ) from None


def check_sent_images(pictures: Sequence[object]) -> None:
    """Check images from the network. They must be data URLs in a common format, within limits."""
    check_count("The number of images", len(pictures), 0, limits.MAX_REQUEST_IMAGES)
    sizes = [_size_of_sent(picture) for picture in pictures]
    for size in sizes:
        if math.prod(size) > limits.MAX_SENT_IMAGE_PIXELS or max(size) > limits.MAX_SENT_IMAGE_SIDE:
            raise _too_large_to_send()
    if sum(map(math.prod, sizes)) > limits.MAX_REQUEST_PIXELS:
        raise _too_large_to_send()


def _size_of_sent(picture: object) -> tuple[int, int]:
    if not isinstance(picture, str) or not _DATA_URL.match(picture):
        raise ValueError(
            "An image must be a data URL, like data:image/png;base64,... No path is opened, and no "
            "URL is fetched."
        )
    try:
        with Image.open(_open(picture), formats=_WEB_FORMATS) as image:
            return image.size
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_large_to_send() from None
    except (OSError, ValueError):
        raise ValueError(f"An image must be the base64 of {', '.join(_WEB_FORMATS)}.") from None


def _too_large_to_send() -> ValueError:
    return ValueError(
        f"The limit is {limits.MAX_SENT_IMAGE_PIXELS:,} pixels in an image, "
        f"{limits.MAX_SENT_IMAGE_SIDE:,} on a side, and {limits.MAX_REQUEST_PIXELS:,} in all of a "
        "call's images. Scale them down."
    )


def bytes_of(location: str) -> bytes:
    """The contents of a file or a data URL."""
    with _open(location) as file:
        return file.read()


def _open(location: str) -> BinaryIO:
    if header := _DATA_URL.match(location):
        return io.BytesIO(base64.b64decode(location[header.end() :]))
    if location.startswith("file://"):
        location = url2pathname(urlsplit(location).path)
    return expand_path(location).open("rb")


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:  # known from the header, before decoding
        raise Image.DecompressionBombError
    if not image.width * image.height:
        raise ValueError("it has no pixels")
    has_16_bits = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:  # it would copy any image
        image = ImageOps.exif_transpose(image)
    if has_16_bits:  # Pillow would clip these to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        image = Image.fromarray(_as_bytes(np.asarray(image)))
    return _on_white(image) if image.has_transparency_data else image.convert("RGB")


def _on_white(image: Image.Image) -> Image.Image:
    """Paste the image on white, a strip at a time, since that takes three more copies."""
    result = Image.new("RGB", image.size)
    for top in range(0, image.height, _STRIP):
        strip = image.crop((0, top, image.width, min(top + _STRIP, image.height))).convert("RGBA")
        white = Image.new("RGBA", strip.size, "white")
        result.paste(Image.alpha_composite(white, strip).convert("RGB"), (0, top))
    return result


def _as_bytes(grey: Shaped[np.ndarray, "height width"]) -> UInt8[np.ndarray, "height width"]:
    """Scale floats or 32-bit integers by a guess, since their files do not say what is white."""
    low, high = grey.min(), grey.max()
    for white in (1, 255, 65535):
        slack = 0.1 * white  # filters overshoot a little
        if -slack <= low and high <= white + slack:
            if white == 255 and high < 8 and grey.dtype.kind == "f":
                break  # likelier to be HDR than nearly black
            return np.rint(np.clip(grey / white, 0, 1) * 255).astype(np.uint8)
    raise ValueError(f"its values run from {low:g} to {high:g}, and not from 0 to 1, 255 or 65535")


def _crops(width: int, height: int) -> list[tuple[int, int, int, int]]:
    """The boxes of pan-and-scan, which cut the long side into nearly square parts."""
    short, long = sorted((width, height))
    count = min(math.floor(long / short + 0.5), long // _MIN_CROP)
    count = min(max(count, 2), _MAX_CROPS)
    step = math.ceil(long / count)
    if long / short < _MIN_RATIO or min(step, short) < _MIN_CROP:
        return []
    spans = [(start, min(start + step, long)) for start in range(0, long, step)]
    if width >= height:
        return [(left, 0, right, height) for left, right in spans]
    return [(0, top, width, bottom) for top, bottom in spans]
