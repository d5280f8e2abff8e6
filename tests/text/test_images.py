import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from transformers.image_transforms import convert_to_rgb

from jaxslide.core.config import VisionConfig
from jaxslide.text.images import preprocess, read_image
from tests.support.checks import close
from tests.support.pictures import PAN_AND_SCAN, A, picture, processor


@pytest.mark.parametrize(
    ("size", "views"),
    [((500, 450), 1), ((700, 300), 3), ((300, 751), 3), ((2001, 260), 5), ((900, 200), 1)],
)
def test_pixels_and_crops_match_transformers(size, views):
    image = picture(*size).convert("RGB")
    ours = preprocess(image, VisionConfig(), pan_and_scan=True)
    assert ours.shape == (views, 3, 896, 896)
    close(ours, np.array(processor(896)(image, **PAN_AND_SCAN)["pixel_values"]), atol=1e-6)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("1", "png"), ("P", "gif"), ("RGBA", "png"), ("LA", "png"), ("CMYK", "jpg")],
)
def test_files_in_every_colour_mode(mode, suffix, tmp_path):
    clear = Image.new("RGBA", (1, 1))
    if "A" in mode and convert_to_rgb(clear).getpixel((0, 0)) != (255, 255, 255):
        pytest.skip("this transformers drops transparency, where later ones put white behind it")
    picture().convert(mode).save(path := tmp_path / f"é x.{suffix}")
    with Image.open(path) as image:
        expected = np.array(processor(64)(image)["pixel_values"])
    close(preprocess(path, VisionConfig(image_size=64, patch_size=4)), expected, atol=1e-6)


def test_exif_rotation_and_sixteen_bits(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    A.save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_array_equal(read_image(tmp_path / "turned.png"), np.rot90(A, -1))
    Image.fromarray(np.asarray(A.convert("L")).astype(np.uint16) * 257).save(tmp_path / "deep.png")
    assert read_image(tmp_path / "deep.png") == A.convert("L").convert("RGB")


def test_bad_files_are_explained(tmp_path):
    A.save(buffer := io.BytesIO(), "png")
    data = buffer.getvalue()

    def claiming(side):
        header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
        return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]

    for content, message in [
        (b"hello", "format is unknown"),
        (data[: len(data) // 2], "truncated"),
        (claiming(12_000), "Scale it down"),
        (claiming(100_000), "Scale it down"),
    ]:
        (tmp_path / "bad.png").write_bytes(content)
        with pytest.raises(ValueError, match=f"bad.png .*{message}"):
            read_image(tmp_path / "bad.png")
    with pytest.raises(ValueError, match="does not exist"):
        read_image(tmp_path / "absent.png")


@pytest.mark.parametrize(
    "name, dtype, white",
    [
        ("a.pgm", "uint16", 65535),
        ("a.tif", "float32", 1),
        ("a.tif", "float32", 255),
        ("a.tif", "int32", 65535),
    ],
)
def test_deep_grey_is_scaled(tmp_path, name, dtype, white):
    ramp = np.arange(256).reshape(16, 16)
    Image.fromarray((ramp * (white / 255)).astype(dtype)).save(tmp_path / name)
    assert (np.asarray(read_image(tmp_path / name))[..., 0] == ramp).all()


@pytest.mark.parametrize("values", [(-1, 1), (0, 3.5), (0, np.nan), (0, 1e6)])
def test_floats_of_no_usual_range_are_refused(values):
    with pytest.raises(ValueError, match="its values run from"):
        read_image(Image.fromarray(np.array([values], np.float32)))


def test_urls(tmp_path):
    Image.new("RGB", (2, 2), "red").save(tmp_path / "r d.png")
    data = base64.b64encode((tmp_path / "r d.png").read_bytes()).decode()
    for url in (f"data:image/png;base64,{data}", (tmp_path / "r d.png").as_uri()):
        assert read_image(url).getpixel((0, 0)) == (255, 0, 0)
    with pytest.raises(ValueError, match="^The data URL cannot be read"):
        read_image(f"data:image/png;base64,{data[:20]}")
    with pytest.raises(ValueError, match="never fetched"):
        read_image("https://example.invalid/red.png")
