"""Hugging Face's config.json, in every spelling."""

import math
import re
from typing import Any

from jaxslide.core.config import GLOBAL, LOCAL, Config, interleave
from jaxslide.core.errors import CheckpointError

Json = dict[str, Any]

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
_MUST_BE_OFF = {
    "use_bidirectional_attention": "it is an encoder, like EmbeddingGemma, and cannot generate",
    "attention_bias": "Gemma 3 has no attention biases",
    "attn_logit_softcapping": "Gemma 3 has no attention soft cap (set it to null to ignore it)",
}
_OF_THE_TOWER = re.compile(r"(text|vision)_config|mm_tokens_per_image|(image|boi|eoi)_token_")
GELU_TANH = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")


def parse_config(top: Json) -> Config:
    _refuse_look_alikes(top)
    text = section(top, "text_config") if top["model_type"] == "gemma3" else top
    for key, reason in _MUST_BE_OFF.items():
        if text.get(key):
            raise CheckpointError(f"It sets {key}={text[key]}, which is not supported: {reason}.")
    if (activation := text.get("hidden_activation")) not in (None, *GELU_TANH):
        raise CheckpointError(f"hidden_activation is {activation!r}; Gemma 3's is {GELU_TANH[0]}.")

    sizes = {name: size(text, name, *bounds) for name, bounds in _SIZES.items()}
    global_base, global_factor = _rope(text, GLOBAL, number(text, "rope_theta", 1e6))
    local_base, local_factor = _rope(text, LOCAL, number(text, "rope_local_base_freq", 1e4))
    return Config(
        layer_types=_layer_types(text, sizes.pop("num_hidden_layers")),
        query_pre_attn_scalar=number(text, "query_pre_attn_scalar", 256),
        rope_theta=global_base,
        rope_scaling_factor=global_factor,
        rope_local_base_freq=local_base,
        rope_local_scaling_factor=local_factor,
        rms_norm_eps=number(text, "rms_norm_eps", 1e-6),
        final_logit_softcapping=number(text, "final_logit_softcapping", 0) or None,
        tie_word_embeddings=top.get("tie_word_embeddings") is not False,
        **sizes,
    )


def _refuse_look_alikes(top: Json) -> None:
    if (model_type := top.get("model_type")) not in ("gemma3", "gemma3_text"):
        raise CheckpointError(
            f"Its model_type is {model_type!r}, and jaxslide runs only Gemma 3 ('gemma3' or "
            "'gemma3_text'). Use a Gemma 3 checkpoint, or transformers for this one."
        )
    for key in ("quantization", "quantization_config"):
        if settings := top.get(key) or section(top, "text_config").get(key):
            method = settings.get("quant_method", "MLX") if isinstance(settings, dict) else settings
            raise CheckpointError(
                f"It is already quantized ({key}: {method}). Use the unquantized checkpoint."
            )
    for name in top.get("architectures") or ():
        if str(name).endswith("Classification"):
            raise CheckpointError(
                f"It is a {name}, which has no language head. Use its base model."
            )


def section(parent: Json, key: str) -> Json:
    value = parent.get(key) or {}
    if not isinstance(value, dict):
        raise CheckpointError(f"{key} must be a JSON object, not {value!r}.")
    return value


def number(parent: Json, key: str, default: float) -> float:
    value = parent.get(key)
    if value is None:
        return float(default)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise CheckpointError(f"{key} must be a positive number, not {value!r}.")
    return float(value)


def size(parent: Json, key: str, default: int, limit: int) -> int:
    value = number(parent, key, default)
    if not value.is_integer() or value > limit:
        raise CheckpointError(f"{key} must be a whole number up to {limit}, not {parent[key]}.")
    return int(value)


def _layer_types(text: Json, num_layers: int) -> tuple[str, ...]:
    if (layer_types := text.get("layer_types")) is None:
        period = size(text, "_sliding_window_pattern", 6, 2**24)
        return interleave(num_layers, size(text, "sliding_window_pattern", period, 2**24))
    if not isinstance(layer_types, list) or len(layer_types) != num_layers:
        raise CheckpointError(f"layer_types must have one entry for each of {num_layers} layers.")
    return tuple(map(str, layer_types))


def _rope(text: Json, layer_type: str, base: float) -> tuple[float, float]:
    """The base and the linear scaling factor for one type of layer."""
    settings: Json = {}
    for key in ("rope_parameters", "rope_scaling"):
        given = section(text, key)
        if LOCAL in given or GLOBAL in given:
            given = section(given, layer_type)
        elif layer_type == LOCAL:
            continue  # settings that name no layer type are the global layers'
        settings |= {"rope_type" if name == "type" else name: given[name] for name in given}
    kind = settings.get("rope_type") or "default"
    if kind not in ("default", "linear"):
        raise CheckpointError(f"RoPE scaling of type {kind!r} is not supported, only 'linear'.")
    if kind == "linear" and "factor" not in settings:
        raise CheckpointError("Its linear RoPE scaling has no factor. Gemma 3's is 8.")
    if "factor" in settings and "rope_type" not in settings:
        raise CheckpointError("Its RoPE scaling has a factor and no rope_type. Add 'linear'.")
    if number(text | settings, "partial_rotary_factor", 1) != 1:
        raise CheckpointError("partial_rotary_factor is not supported: Gemma 3 rotates everything.")
    factor = number(settings, "factor", 1) if kind == "linear" else 1.0
    return number(settings, "rope_theta", base), factor


def config_json(config: Config, dtype: str, stop_tokens: tuple[int, ...]) -> Json:
    """The config in both of transformers' spellings, so that versions 4 and 5 read it alike."""

    def scaling(factor: float) -> Json:
        return (
            {"rope_type": "linear", "factor": factor} if factor != 1 else {"rope_type": "default"}
        )

    scalar = config.query_pre_attn_scalar
    return {
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        "dtype": dtype,
        "eos_token_id": list(stop_tokens),
        "tie_word_embeddings": config.tie_word_embeddings,
        **{name: getattr(config, name) for name in _SIZES},
        "layer_types": list(config.layer_types),
        "query_pre_attn_scalar": int(scalar) if float(scalar).is_integer() else scalar,
        "rms_norm_eps": config.rms_norm_eps,
        "hidden_activation": GELU_TANH[0],
        "final_logit_softcapping": config.final_logit_softcapping,
        "rope_theta": config.rope_theta,
        "rope_local_base_freq": config.rope_local_base_freq,
        "rope_scaling": scaling(factor) if (factor := config.rope_scaling_factor) != 1 else None,
        "rope_parameters": {
            GLOBAL: {"rope_theta": config.rope_theta, **scaling(config.rope_scaling_factor)},
            LOCAL: {
                "rope_theta": config.rope_local_base_freq,
                **scaling(config.rope_local_scaling_factor),
            },
        },
    }


def with_source_keys(ours: Json, source: Json) -> Json:
    """`ours`, with what else the source's config.json says, such as ids and other tools' notes."""
    if source.get("text_config") and "text_config" not in ours:  # the tower has been left behind
        outer = {key: value for key, value in source.items() if not _OF_THE_TOWER.match(key)}
        source = section(source, "text_config") | outer
    # auto_map names code that is not copied.
    merged = {key: value for key, value in source.items() if key != "auto_map"} | ours
    if "torch_dtype" in merged and "dtype" in ours:
        merged["torch_dtype"] = ours["dtype"]
    for key in ours.keys() & {"text_config", "vision_config"}:
        merged[key] = with_source_keys(ours[key], section(source, key))
    return merged
