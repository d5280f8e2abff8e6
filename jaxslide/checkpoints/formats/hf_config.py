"""Hugging Face's settings files, in every spelling that transformers has had.

config.json has the architecture, generation_config.json the stop tokens and the sampler, and the
preprocessor's file how images are prepared. `top` is always the whole of a config.json, which in a
multimodal model has the decoder's settings in a section.
"""

import dataclasses
import math
import re
import warnings
from typing import Any

import numpy as np

from jaxslide.core.config import GLOBAL, LOCAL, Config, VisionConfig, interleave
from jaxslide.core.errors import CheckpointError
from jaxslide.model.sampler import OPTIONS, Sampler

Json = dict[str, Any]

GENERATION = "generation_config.json"
PREPROCESSOR = "preprocessor_config.json"
PROCESSOR = "processor_config.json"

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
    "attention_bias": "Gemma 3 has no attention biases",
    "attn_logit_softcapping": "Gemma 3 has no attention soft cap (set it to null to ignore it)",
}
_OF_THE_TOWER = re.compile(r"(text|vision)_config|mm_tokens_per_image|(image|boi|eoi)_token_")
_GELU_TANH = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")

_DEFAULT_TOP_K = 50
# Keys that are honoured or change no token. Any other is reported, even one yet to be invented.
_NO_NEED_TO_REPORT = re.compile(
    r"do_sample|logit_bias|(bos|eos|pad|decoder_start)_token_id|transformers_version|_.*|output_.*"
    r"|return_.*|.*cache.*|.*compile.*|.*assistant.*|.*lookup.*|.*lookbehind|prefill_chunk_size"
    r"|low_memory|.*\.(penalty_last_n|mirostat_(tau|eta)|xtc_threshold)"
)
_OFF_AT_ONE = re.compile(r"num_.*|.*_penalty|typical_p|guidance_scale|.*\.penalty_repeat")


def parse_config(top: Json) -> Config:
    _refuse_look_alikes(top)
    text = section(top, "text_config") if top["model_type"] == "gemma3" else top
    for key, reason in _MUST_BE_OFF.items():
        if text.get(key):
            raise CheckpointError(f"It sets {key}={text[key]}, which is not supported: {reason}.")
    if (activation := text.get("hidden_activation")) not in (None, *_GELU_TANH):
        raise CheckpointError(f"hidden_activation is {activation!r}; Gemma 3's is {_GELU_TANH[0]}.")

    sizes: Json = {name: _size(text, name, *bounds) for name, bounds in _SIZES.items()}
    global_base, global_factor = _rope(text, GLOBAL, _number(text, "rope_theta", 1e6))
    local_base, local_factor = _rope(text, LOCAL, _number(text, "rope_local_base_freq", 1e4))
    return Config(
        layer_types=_layer_types(text, sizes.pop("num_hidden_layers")),
        query_pre_attn_scalar=_number(text, "query_pre_attn_scalar", 256),
        rope_theta=global_base,
        rope_scaling_factor=global_factor,
        rope_local_base_freq=local_base,
        rope_local_scaling_factor=local_factor,
        rms_norm_eps=_number(text, "rms_norm_eps", 1e-6),
        final_logit_softcapping=_number(text, "final_logit_softcapping", 0) or None,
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


def _layer_types(text: Json, num_layers: int) -> tuple[str, ...]:
    if (layer_types := text.get("layer_types")) is None:
        period = _size(text, "_sliding_window_pattern", 6, 2**24)
        return interleave(num_layers, _size(text, "sliding_window_pattern", period, 2**24))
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
        for name, value in given.items():
            settings["rope_type" if name == "type" else name] = value
    kind = settings.get("rope_type") or "default"
    if kind not in ("default", "linear"):
        raise CheckpointError(f"RoPE scaling of type {kind!r} is not supported, only 'linear'.")
    if kind == "linear" and "factor" not in settings:
        raise CheckpointError("Its linear RoPE scaling has no factor. Gemma 3's is 8.")
    if "factor" in settings and "rope_type" not in settings:
        raise CheckpointError("Its RoPE scaling has a factor and no rope_type. Add 'linear'.")
    if _number(text | settings, "partial_rotary_factor", 1) != 1:
        raise CheckpointError("partial_rotary_factor is not supported: Gemma 3 rotates everything.")
    factor = _number(settings, "factor", 1) if kind == "linear" else 1.0
    return _number(settings, "rope_theta", base), factor


def config_json(config: Config, dtype: str, stop_tokens: tuple[int, ...]) -> Json:
    """The config in both of transformers' spellings, so that versions 4 and 5 read it alike."""

    def scaling(factor: float) -> Json:
        if factor == 1:
            return {"rope_type": "default"}
        return {"rope_type": "linear", "factor": factor}

    scalar = config.query_pre_attn_scalar
    global_scaling = scaling(config.rope_scaling_factor)
    local_scaling = scaling(config.rope_local_scaling_factor)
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


def with_source_keys(ours: Json, source: Json) -> Json:
    """Add to `ours` what else the source's config.json says, such as ids and others' notes."""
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


def parse_stop_tokens(top: Json, generation: Json) -> tuple[int, ...]:
    for place in (generation, top, section(top, "text_config")):
        if (ids := place.get("eos_token_id")) is not None:
            ids = ids if isinstance(ids, list) else [ids]
            if not all(type(each) is int and 0 <= each < 2**30 for each in ids):
                raise CheckpointError(f"eos_token_id must be token ids, not {ids}.")
            return tuple(ids)
    return (1,)


def parse_sampler(generation: Json) -> Sampler:
    """The file has `Sampler`'s names, and switches an option off with 0 or null."""
    samples = bool(generation.get("do_sample"))
    generation = {"top_k": _DEFAULT_TOP_K} | generation
    options: Json = {
        name: generation.get(name) or None
        for name, option in OPTIONS.items()
        if samples or option.affects_greedy
    }
    temperature = generation.get("temperature") if samples else 0.0
    options["temperature"] = 1.0 if temperature is None else temperature
    return Sampler(**options, logit_bias=generation.get("logit_bias") or None)


def warn_of_unused(generation: Json, config: Config, where: str) -> None:
    """Name the settings that would make another library's replies differ from jaxslide's."""

    def is_off(key: str, value: object) -> bool:
        if key == "max_length" and isinstance(value, int):  # 20 is the default, written out
            return value == 20 or value >= config.max_position_embeddings
        if key.endswith("_id"):  # which may be 0
            return value is None
        return not value or (value == 1 and _OFF_AT_ONE.match(key) is not None)

    unused = [
        f"{key}={value!r:.40}"
        for key, value in generation.items()
        if key not in OPTIONS and not _NO_NEED_TO_REPORT.fullmatch(key) and not is_off(key, value)
    ]
    if unused:
        warnings.warn(
            f"{where} has generation settings that jaxslide does not apply: {', '.join(unused)}. "
            "Replies follow its sampler and stop tokens, and the options that you pass.",
            stacklevel=3,
        )


def generation_json(stop_tokens: tuple[int, ...], sampler: Sampler, source: Json) -> Json:
    """The source's settings, with these stop tokens and this sampler."""
    # With that flag, transformers 4 may replace the file's settings by those of config.json.
    settings = {key: value for key, value in source.items() if key != "_from_model_config"}
    if parse_sampler(source) != sampler:
        replaced = ("do_sample", "logit_bias", *OPTIONS)
        kept = {key: value for key, value in settings.items() if key not in replaced}
        settings = kept | _sampler_json(sampler)
    return settings | {"eos_token_id": list(stop_tokens)}


def _sampler_json(sampler: Sampler) -> Json:
    settings = {name: getattr(sampler, name) for name in OPTIONS if OPTIONS[name].affects_greedy}
    if sampler.temperature > 0:
        settings |= {"do_sample": True, **vars(sampler), "top_k": sampler.top_k or 0}
    biases = {str(token): bias for token, bias in (sampler.logit_bias or {}).items()}
    settings["logit_bias"] = biases or None
    return {name: value for name, value in settings.items() if value is not None}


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
