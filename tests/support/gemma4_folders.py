"""The tiny Gemma 4 in the folders that transformers and Google write."""

import copy
import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.tiny import VOCAB

_MEDIA = ("boi_token_id", "eoi_token_id", "image_token_id", "video_token_id", "audio_token_id")
_IDS = {name: VOCAB - 1 - place for place, name in enumerate(_MEDIA)}
TEXT_IDS = VOCAB - len(_MEDIA)
_LAYER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWERS = {
    "vision_config": _LAYER
    | {"intermediate_size": 8, "num_key_value_heads": 2, "head_dim": 4, "patch_size": 2}
    | {"position_embedding_size": 4, "use_clipped_linears": True},
    "audio_config": _LAYER | {"subsampling_conv_channels": [8, 4], "output_proj_dims": 8},
}
_EMBEDDERS = {
    "vision_config": {"patch_size": 2, "mm_embed_dim": 8, "output_proj_dims": 8},
    "audio_config": {"audio_embed_dim": 4},
}


def write_multimodal(spec, folder, unified=False):
    """transformers saves `spec` with towers, or with the 12B's embedders, in its newest form."""
    torch = pytest.importorskip("torch")
    import transformers

    text = {k: copy.deepcopy(v) for k, v in spec.config.items() if k != "model_type"}
    if unified:
        config = transformers.Gemma4UnifiedConfig(
            text_config=text, **copy.deepcopy(_EMBEDDERS), **_IDS
        )
    else:
        config = transformers.Gemma4Config(text_config=text, **copy.deepcopy(_TOWERS), **_IDS)
    model = transformers.AutoModelForCausalLM.from_config(config)
    weights = {name.removeprefix("model."): torch.tensor(w) for name, w in spec.weights.items()}
    model.model.language_model.load_state_dict(weights)
    model.save_pretrained(folder)
    return folder


def as_published(spec, folder):
    """Give that folder Google's config, and the unused keys of layers that share, as NaN."""
    top = json.loads((folder / "config.json").read_text())
    del top["text_config"]["per_layer_config"]
    for name in ("global_head_dim", "num_global_key_value_heads"):
        top["text_config"][name] = spec.config[name]
    (folder / "config.json").write_text(json.dumps(top))

    weights = load_file(folder / "model.safetensors")
    count = spec.config["num_hidden_layers"]
    for layer in range(count - spec.config["num_kv_shared_layers"], count):
        for module in ("k_proj", "v_proj", "k_norm"):
            like = spec.weights[f"model.layers.0.self_attn.{module}.weight"]
            name = f"model.language_model.layers.{layer}.self_attn.{module}.weight"
            weights[name] = np.full_like(like, np.nan)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
