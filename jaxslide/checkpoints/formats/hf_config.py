"""Hugging Face's config.json, in every spelling that transformers has had.

It has the architecture, and the preprocessor's file says how images are prepared. `top` is always
the whole of a config.json, which in a multimodal model has the decoder's settings in a section.
"""

import dataclasses
import math
import re
from typing import Any, NamedTuple

import numpy as np

from jaxslide.core.config import (
    EXPERT_FIELDS,
    GEMMA_3,
    GEMMA_4,
    GLOBAL,
    LOCAL,
    Config,
    VisionConfig,
    interleave,
)
from jaxslide.core.errors import CheckpointError

Json = dict[str, Any]

PREPROCESSOR = "preprocessor_config.json"
PROCESSOR = "processor_config.json"
GEMMA_4_VOCAB_SIZE = 262144
COMPRESSED = "compressed-tensors"

# The decoder that each model_type has. Those without "_text" are multimodal.
DECODERS = {
    "gemma3": GEMMA_3,
    "gemma3_text": GEMMA_3,
    "gemma4": GEMMA_4,
    "gemma4_text": GEMMA_4,
    "gemma4_unified": GEMMA_4,
    "gemma4_unified_text": GEMMA_4,
}
# The model_type of each drafter, and that of the text_config in it.
ASSISTANTS = {"gemma4_assistant": "gemma4_text", "gemma4_unified_assistant": "gemma4_unified_text"}

# name: (transformers' default, the most that is accepted). Sparse configs rely on the defaults.
_SIZES = {
    "vocab_size": (262208, 2**22),
    "hidden_size": (2304, 2**16),
    "intermediate_size": (9216, 2**18),
    "num_hidden_layers": (26, 512),
    "num_attention_heads": (8, 1024),
    "num_key_value_heads": (4, 1024),
    "head_dim": (256, 4096),
    "sliding_window": (4096, 2**24),
    "max_position_embeddings": (131072, 2**24),
}
# Where transformers' defaults for Gemma 4 are not those for Gemma 3.
_GEMMA_4_DEFAULTS = {
    "vocab_size": GEMMA_4_VOCAB_SIZE,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": GEMMA_4_VOCAB_SIZE,
    "rope_parameters": {
        LOCAL: {"rope_type": "default"},
        GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25},
    },
}
_UNIFIED_DEFAULTS = {"sliding_window": 1024, "max_position_embeddings": 262144}
# The sizes that a Gemma 4's global layers may have of their own, with `Config`'s names for them.
_GLOBAL_SIZES = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
_TOWER_SIZES = {
    "hidden_size": (768, 2**16),
    "intermediate_size": (3072, 2**18),
    "num_hidden_layers": (12, 512),
    "num_attention_heads": (12, 1024),
    "image_size": (224, 2**13),
    "patch_size": (16, 2**13),
}
_IMAGE_TOKENS = ("image_token", "boi_token", "eoi_token")
_MUST_BE_OFF = {
    "use_bidirectional_attention": "it is an encoder, like EmbeddingGemma, and cannot generate",
    "attention_bias": "Gemma has no attention biases",
    "attn_logit_softcapping": "Gemma has no attention soft cap (set it to null to ignore it)",
}
_OF_THE_TOWER = re.compile(
    r"(text|vision|audio)_config|.*_tokens_per_image|(image|video|audio|[be]o[ia])_token_"
)
# One names code that is not copied, and the others describe the weights as they were.
_NOT_KEPT = ("auto_map", "per_layer_config", "quantization_config")
_GELU_TANH = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")


def parse_config(top: Json) -> Config:
    _refuse_look_alikes(top)
    text = section(top, "text_config") if is_multimodal(top["model_type"]) else top
    is_gemma_4 = DECODERS[top["model_type"]] == GEMMA_4
    if is_gemma_4 and text.get("use_bidirectional_attention") == "vision":
        text = text | {"use_bidirectional_attention": None}  # only an image's tokens look ahead
    _refuse_unsupported(text)
    is_tied = top.get("tie_word_embeddings") is not False
    if is_gemma_4:
        fields = _gemma_4_fields(text, is_unified="unified" in top["model_type"])
    else:
        fields = _common_fields(text, ("default", "linear"))
        fields["query_pre_attn_scalar"] = _number(text, "query_pre_attn_scalar", 256)
    return Config(tie_word_embeddings=is_tied, **fields)


def media_left_behind(top: Json) -> list[str]:
    """Which of "vision" and "audio" the model has parts for that jaxslide does not read."""
    if DECODERS.get(top.get("model_type", "")) != GEMMA_4:
        return []
    return [medium for medium in ("vision", "audio") if top.get(f"{medium}_config")]


def is_multimodal(model_type: object) -> bool:
    return model_type in tuple(DECODERS) and not str(model_type).endswith("_text")


def _common_fields(text: Json, rope_types: tuple[str, ...]) -> Json:
    """The fields of `Config` that both generations spell alike."""
    sizes = {name: _size(text, name, *bounds) for name, bounds in _SIZES.items()}
    num_layers = sizes.pop("num_hidden_layers")
    global_rope = _rope(text, GLOBAL, _number(text, "rope_theta", 1e6), rope_types)
    local_rope = _rope(text, LOCAL, _number(text, "rope_local_base_freq", 1e4), rope_types)
    return sizes | {
        "layer_types": _layer_types(text, num_layers),
        "rope_theta": global_rope.base,
        "rope_scaling_factor": global_rope.factor,
        "partial_rotary_factor": global_rope.share,
        "rope_local_base_freq": local_rope.base,
        "rope_local_scaling_factor": local_rope.factor,
        "rms_norm_eps": _number(text, "rms_norm_eps", 1e-6),
        "final_logit_softcapping": _number(text, "final_logit_softcapping", 0) or None,
    }


def _gemma_4_fields(text: Json, is_unified: bool) -> Json:
    defaults = _GEMMA_4_DEFAULTS | (_UNIFIED_DEFAULTS if is_unified else {})
    text = text | {name: value for name, value in defaults.items() if text.get(name) is None}
    fields = _common_fields(text, ("default", "linear", "proportional"))
    fields["layer_types"] = (*fields["layer_types"][:-1], GLOBAL)  # as transformers forces it

    # The 12B's class has no per-layer embeddings, whatever its config says.
    per_layer_size = 0 if is_unified else _count(text, "hidden_size_per_layer_input", 2**16)
    if per_layer_size and text["vocab_size_per_layer_input"] != fields["vocab_size"]:
        raise CheckpointError(
            f"vocab_size_per_layer_input is {text['vocab_size_per_layer_input']}, which is not "
            f"supported: each of the {fields['vocab_size']} tokens needs a per-layer embedding."
        )
    return fields | {
        "model_type": GEMMA_4,
        "query_pre_attn_scalar": 1.0,
        "attention_k_eq_v": bool(text.get("attention_k_eq_v")),
        "num_kv_shared_layers": _count(text, "num_kv_shared_layers", 512),
        "use_double_wide_mlp": bool(text.get("use_double_wide_mlp")),
        "hidden_size_per_layer_input": per_layer_size,
        **_global_sizes(text, fields),
        **_expert_sizes(text),
    }


def _expert_sizes(text: Json) -> Json:
    if not text.get("enable_moe_block"):
        return {}
    if lacking := [name for name in EXPERT_FIELDS if not text.get(name)]:
        raise CheckpointError(f"It sets enable_moe_block, and lacks {lacking[0]}. Fetch it again.")
    return {name: _count(text, name, 2**16) for name in EXPERT_FIELDS}


def _global_sizes(text: Json, fields: Json) -> Json:
    """Google's files have a key for each size, and transformers now lists them for each layer."""
    if "per_layer_config" in text:
        given = _overrides_of_global_layers(section(text, "per_layer_config"), fields)
    else:
        given = {"global_head_dim": 512} | text
        if not text.get("attention_k_eq_v"):
            given["num_global_key_value_heads"] = None
    return {
        name: _size(given, name, *_SIZES[local_name])
        for local_name, name in _GLOBAL_SIZES.items()
        if given.get(name) is not None
    }


def _overrides_of_global_layers(listed: Json, fields: Json) -> Json:
    """What `per_layer_config` changes, with `Config`'s names. It must treat global layers alike."""
    layer_types = fields["layer_types"]
    for key in listed:
        if not str(key).isdecimal() or int(key) >= len(layer_types):
            raise CheckpointError(f"per_layer_config has {key!r}, which is the number of no layer.")
    overrides = {int(key): section(listed, key) for key in listed}
    of_last = overrides.get(len(layer_types) - 1, {})
    global_sizes = {name: of_last[name] for name in _GLOBAL_SIZES if name in of_last}
    for index, layer_type in enumerate(layer_types):
        expected = fields | global_sizes if layer_type == GLOBAL else fields
        for name, value in (fields | overrides.get(index, {})).items():
            if value != expected.get(name):
                raise CheckpointError(
                    f"per_layer_config gives layer {index} {name}={value!r}, which is not "
                    "supported: it may set only head_dim and num_key_value_heads, alike in all "
                    "global layers."
                )
    return {_GLOBAL_SIZES[name]: value for name, value in global_sizes.items()}


def _refuse_look_alikes(top: Json) -> None:
    model_type = top.get("model_type")
    if model_type in tuple(ASSISTANTS):
        raise CheckpointError(
            f"It is an assistant ({model_type}), a drafter that reads another model's cache. Give "
            'it to load_draft (--draft), with the model whose name lacks the "-assistant".'
        )
    if model_type not in tuple(DECODERS):
        raise CheckpointError(
            f"Its model_type is {model_type!r}, and jaxslide runs only Gemma 3 and Gemma 4 "
            f"({', '.join(DECODERS)}). Use one of those, or transformers for this one."
        )
    if settings := quantization_settings(top):
        method = settings.get("quant_method", "MLX")
        if method != COMPRESSED:
            what = "Google's 2-, 4- and 8-bit form for phones" if method == "gemma" else method
            raise CheckpointError(
                f"It is already quantized ({what}). Use the unquantized checkpoint, or one in "
                "Google's w4a16 or Q4_0 forms."
            )
    for name in top.get("architectures") or ():
        if str(name).endswith("Classification"):
            raise CheckpointError(
                f"It is a {name}, which has no language head. Use its base model."
            )


def quantization_settings(top: Json) -> Json:
    """What the config says of weights that are quantized already. It is empty if they are not."""
    for key in ("quantization", "quantization_config"):
        if settings := top.get(key) or section(top, "text_config").get(key):
            return settings if isinstance(settings, dict) else {"quant_method": settings}
    return {}


def _refuse_unsupported(text: Json) -> None:
    for key, reason in _MUST_BE_OFF.items():
        if text.get(key):
            raise CheckpointError(f"It sets {key}={text[key]}, which is not supported: {reason}.")
    if (activation := text.get("hidden_activation")) not in (None, *_GELU_TANH):
        raise CheckpointError(f"hidden_activation is {activation!r}; Gemma's is {_GELU_TANH[0]}.")


def section(parent: Json, key: str) -> Json:
    """A nested object, or an empty one if it is missing."""
    value = parent.get(key) or {}
    if not isinstance(value, dict):
        raise CheckpointError(f"{key} must be a JSON object, not {value!r}.")
    return value


def _number(parent: Json, key: str, default: float) -> float:
    value = parent.get(key)
    if value is None:
        return float(default)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise CheckpointError(f"{key} must be a positive number, not {value!r}.")
    return float(value)


def _size(parent: Json, key: str, default: int, limit: int) -> int:
    value = _number(parent, key, default)
    if not value.is_integer() or value > limit:
        raise CheckpointError(f"{key} must be a whole number up to {limit}, not {parent[key]}.")
    return int(value)


def _count(parent: Json, key: str, limit: int) -> int:
    """A size that may be 0, as it is by default."""
    return _size(parent, key, 0, limit) if parent.get(key) else 0


def _layer_types(text: Json, num_layers: int) -> tuple[str, ...]:
    if (layer_types := text.get("layer_types")) is None:
        period = _size(text, "_sliding_window_pattern", 6, 2**24)
        return interleave(num_layers, _size(text, "sliding_window_pattern", period, 2**24))
    if not isinstance(layer_types, list) or len(layer_types) != num_layers:
        raise CheckpointError(f"layer_types must have one entry for each of {num_layers} layers.")
    return tuple(map(str, layer_types))


class _Rope(NamedTuple):
    """RoPE's base, the divisor of positions, and the share of a head's pairs that turn."""

    base: float
    factor: float
    share: float


def _rope(text: Json, layer_type: str, base: float, kinds: tuple[str, ...]) -> _Rope:
    """The settings for one type of layer, whose rope_type must be one of `kinds`."""
    settings: Json = {}
    for key in ("rope_parameters", "rope_scaling"):
        given = section(text, key)
        if LOCAL in given or GLOBAL in given:
            given = section(given, layer_type)
        elif layer_type == LOCAL:
            continue  # settings that name no layer type are the global layers'
        for name, value in given.items():
            settings["rope_type" if name == "type" else name] = value
    kind = settings.get("rope_type") or "default"
    if kind not in kinds:
        supported = " and ".join(map(repr, kinds[1:]))
        raise CheckpointError(f"RoPE scaling of type {kind!r} is not supported, only {supported}.")
    if kind == "linear" and "factor" not in settings:
        raise CheckpointError("Its linear RoPE scaling has no factor. Gemma 3's is 8.")
    if "factor" in settings and "rope_type" not in settings:
        raise CheckpointError("Its RoPE scaling has a factor and no rope_type. Add 'linear'.")
    share = _number(text | settings, "partial_rotary_factor", 1)
    if share != 1 and (kind != "proportional" or layer_type == LOCAL):
        raise CheckpointError(
            "partial_rotary_factor is not supported, except in the 'proportional' RoPE of Gemma "
            "4's global layers."
        )
    factor = 1.0 if kind == "default" else _number(settings, "factor", 1)
    return _Rope(_number(settings, "rope_theta", base), factor, share)


def config_json(config: Config, dtype: str, stop_tokens: tuple[int, ...]) -> Json:
    """The config of a text decoder, in spellings that old and new transformers read alike."""
    is_gemma_4 = config.model_type == GEMMA_4
    return {
        "architectures": ["Gemma4ForCausalLM" if is_gemma_4 else "Gemma3ForCausalLM"],
        "model_type": config.model_type,
        "dtype": dtype,
        "eos_token_id": list(stop_tokens),
        "tie_word_embeddings": config.tie_word_embeddings,
        **{name: getattr(config, name) for name in _SIZES},
        "layer_types": list(config.layer_types),
        **(_gemma_4_json(config) if is_gemma_4 else _gemma_3_json(config)),
    }


def _gemma_3_json(config: Config) -> Json:
    scalar = config.query_pre_attn_scalar
    global_scaling = _scaling_json(config.rope_scaling_factor)
    local_scaling = _scaling_json(config.rope_local_scaling_factor)
    return {
        "query_pre_attn_scalar": int(scalar) if float(scalar).is_integer() else scalar,
        "rms_norm_eps": config.rms_norm_eps,
        "hidden_activation": _GELU_TANH[0],
        "final_logit_softcapping": config.final_logit_softcapping,
        "rope_theta": config.rope_theta,
        "rope_local_base_freq": config.rope_local_base_freq,
        "rope_scaling": None if config.rope_scaling_factor == 1 else global_scaling,
        "rope_parameters": {
            GLOBAL: {"rope_theta": config.rope_theta, **global_scaling},
            LOCAL: {"rope_theta": config.rope_local_base_freq, **local_scaling},
        },
    }


def _gemma_4_json(config: Config) -> Json:
    cap = config.final_logit_softcapping
    global_rope = _scaling_json(config.rope_scaling_factor) | {
        "rope_type": "proportional",
        "rope_theta": float(config.rope_theta),
        "partial_rotary_factor": float(config.partial_rotary_factor),
    }
    local_rope = _scaling_json(config.rope_local_scaling_factor)
    local_rope["rope_theta"] = float(config.rope_local_base_freq)
    settings = {
        "rms_norm_eps": config.rms_norm_eps,
        "hidden_activation": _GELU_TANH[0],
        "final_logit_softcapping": None if cap is None else float(cap),  # transformers checks types
        "rope_parameters": {GLOBAL: global_rope, LOCAL: local_rope},
        "global_head_dim": config.global_head_dim or config.head_dim,
        "num_global_key_value_heads": config.num_global_key_value_heads,
        "attention_k_eq_v": config.attention_k_eq_v,
        "num_kv_shared_layers": config.num_kv_shared_layers,
        "use_double_wide_mlp": config.use_double_wide_mlp,
        "hidden_size_per_layer_input": config.hidden_size_per_layer_input,
        "vocab_size_per_layer_input": config.vocab_size,
        "enable_moe_block": config.num_experts > 0,
        **{name: getattr(config, name) or None for name in EXPERT_FIELDS},
    }
    # Every reader knows Google's keys. Only the newer form can say that a size is not a global
    # layer's own, or give it KV heads of its own without attention_k_eq_v.
    sizes = {name: getattr(config, field) for name, field in _GLOBAL_SIZES.items()}
    if not sizes["head_dim"] or (sizes["num_key_value_heads"] and not config.attention_k_eq_v):
        own = {name: size for name, size in sizes.items() if size}
        layers = enumerate(config.layer_types)
        settings["per_layer_config"] = {str(i): own for i, kind in layers if kind == GLOBAL}
    return settings


def _scaling_json(factor: float) -> Json:
    if factor == 1:
        return {"rope_type": "default"}
    return {"rope_type": "linear", "factor": factor}


def with_source_keys(ours: Json, source: Json) -> Json:
    """Add to `ours` what else the source's config.json says, such as ids and others' notes."""
    if source.get("text_config") and "text_config" not in ours:  # the tower has been left behind
        outer = {key: value for key, value in source.items() if not _OF_THE_TOWER.match(key)}
        source = section(source, "text_config") | outer
    merged = {key: value for key, value in source.items() if key not in _NOT_KEPT} | ours
    if "torch_dtype" in merged and "dtype" in ours:
        merged["torch_dtype"] = ours["dtype"]
    for key in ours.keys() & {"text_config", "vision_config"}:
        merged[key] = with_source_keys(ours[key], section(source, key))
    return merged


def parse_vision_config(top: Json, preprocessor: Json) -> VisionConfig:
    tower = section(top, "vision_config")
    if (activation := tower.get("hidden_act")) not in (None, *_GELU_TANH):
        raise CheckpointError(f"The tower's hidden_act is {activation!r}, not {_GELU_TANH[0]}.")
    settings: Json = {name: _size(tower, name, *bounds) for name, bounds in _TOWER_SIZES.items()}
    settings["mm_tokens_per_image"] = _size(top, "mm_tokens_per_image", 256, 2**16)
    for name in _IMAGE_TOKENS:
        default = _size(top, f"{name}_id", getattr(VisionConfig, f"{name}_index"), 2**22)
        settings[f"{name}_index"] = _size(top, f"{name}_index", default, 2**22)
    for name in ("image_mean", "image_std"):
        if (values := preprocessor.get(name)) is not None:
            settings[name] = tuple(np.broadcast_to(np.array(values, float), 3).tolist())
    if (resample := preprocessor.get("resample")) is not None:
        settings["resample"] = resample
    return VisionConfig(layer_norm_eps=_number(tower, "layer_norm_eps", 1e-6), **settings)


def multimodal_config_json(text: Json, config: VisionConfig) -> Json:
    """The config of a multimodal model around the config of its text decoder."""
    settings = dataclasses.asdict(config)
    tower = {name: settings[name] for name in (*_TOWER_SIZES, "layer_norm_eps")}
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
