"""Small test images, and transformers' own preprocessing of them."""

import base64
import io

import numpy as np
from PIL import Image

PAN_AND_SCAN = {
    "do_pan_and_scan": True,
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}


def picture(width=40, height=30, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 7, 4), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.NEAREST)


A, B, C = (picture(seed=seed).convert("RGB") for seed in range(3))


def processor(size):
    from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

    return Gemma3ImageProcessorPil(size={"height": size, "width": size})


def data_url(image, format="PNG"):
    image.save(file := io.BytesIO(), format)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def showing(url):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    return [{"role": "user", "content": parts}]
