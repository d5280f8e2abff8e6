"""The vision half of a Hugging Face checkpoint: its settings and its tensors."""

import dataclasses
from functools import partial

import jax.numpy as jnp
import numpy as np

from jaxslide.checkpoints.checkpoint import StoredVision
from jaxslide.checkpoints.formats.hf_config import GELU_TANH, Json, number, section, size
from jaxslide.checkpoints.validation import checked_tensors
from jaxslide.core.config import VisionConfig
from jaxslide.core.errors import CheckpointError
from jaxslide.model.vision import abstract_vision
from jaxslide.storage.tensors import Tensor, Tensors
from jaxslide.storage.trees import named_leaves

PREPROCESSOR, PROCESSOR = "preprocessor_config.json", "processor_config.json"
# name: (transformers' default, the most that is accepted)
_TOWER = {
    "hidden_size": (768, 2**16),
    "intermediate_size": (3072, 2**18),
    "num_hidden_layers": (12, 512),
    "num_attention_heads": (12, 1024),
    "image_size": (224, 2**13),
    "patch_size": (16, 2**13),
}
_TOKENS = ("image_token", "boi_token", "eoi_token")
_PATCHES = "vision_tower.embeddings.patch_embedding.weight"


def parse_config(top: Json, preprocessor: Json) -> VisionConfig:
    tower = section(top, "vision_config")
    if (activation := tower.get("hidden_act")) not in (None, *GELU_TANH):
        raise CheckpointError(f"The tower's hidden_act is {activation!r}, not {GELU_TANH[0]}.")
    settings: Json = {name: size(tower, name, *bounds) for name, bounds in _TOWER.items()}
    settings["mm_tokens_per_image"] = size(top, "mm_tokens_per_image", 256, 2**16)
    for name in _TOKENS:
        default = size(top, f"{name}_id", getattr(VisionConfig, f"{name}_index"), 2**22)
        settings[f"{name}_index"] = size(top, f"{name}_index", default, 2**22)
    for name in ("image_mean", "image_std"):
        if (values := preprocessor.get(name)) is not None:
            settings[name] = tuple(np.broadcast_to(np.array(values, float), 3).tolist())
    if (resample := preprocessor.get("resample")) is not None:
        settings["resample"] = resample
    return VisionConfig(layer_norm_eps=number(tower, "layer_norm_eps", 1e-6), **settings)


def validated(config: VisionConfig, hidden_size: int, tensors: Tensors, where: str) -> StoredVision:
    # Gemma never uses SigLIP's pooling head.
    tensors = {name: each for name, each in tensors.items() if "vision_tower.head." not in name}
    expected = named_leaves(abstract_vision(config, hidden_size, jnp.dtype("float32")).params)
    patches, shape = tensors.get(_PATCHES), expected[_PATCHES].shape
    channels_last = (shape[0], *shape[2:], 3)  # as MLX stores it
    if patches and patches.shape != shape and patches.shape == channels_last:
        tensors[_PATCHES] = Tensor(shape, patches.dtype, partial(_channels_first, patches))
    return StoredVision(config, checked_tensors(tensors, expected, where))


def _channels_first(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(np.moveaxis(tensor.read(), -1, 1))


def config_json(text: Json, config: VisionConfig) -> Json:
    """The config of a multimodal model around the config of its text decoder."""
    settings = dataclasses.asdict(config)
    tower = {name: settings[name] for name in (*_TOWER, "layer_norm_eps")}
    return {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        **{name: text[name] for name in ("dtype", "eos_token_id", "tie_word_embeddings")},
        **{name: value for name, value in settings.items() if "token" in name},
        "text_config": {name: value for name, value in text.items() if name != "architectures"},
        "vision_config": {"model_type": "siglip_vision_model", **tower, "vision_use_head": False},
    }


def preprocessor_json(config: VisionConfig) -> Json:
    return {
        "image_processor_type": "Gemma3ImageProcessor",
        "processor_class": "Gemma3Processor",
        "size": {"height": config.image_size, "width": config.image_size},
        "image_seq_length": config.mm_tokens_per_image,
        **{name: getattr(config, name) for name in ("image_mean", "image_std", "resample")},
    }
