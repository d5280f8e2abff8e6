"""GGUF files from llama.cpp and Ollama: their weights and settings.

Weights are expanded as they are read, or kept as Q4_0.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxslide.checkpoints.checkpoint import EMBEDDING
from jaxslide.checkpoints.formats import hf_config
from jaxslide.core.chat_format import chat_format_of
from jaxslide.core.config import GEMMA_3, GEMMA_4, GLOBAL, LOCAL, Config, layer_configs
from jaxslide.core.errors import CheckpointError
from jaxslide.core.quantization import GROUP, INT4
from jaxslide.model.sampler import OPTIONS
from jaxslide.storage.paths import StoredPath, check_not_lfs_pointer, local_copy
from jaxslide.storage.tensors import Blocks, Tensor, Tensors, row_slices

Metadata = dict[str, Any]

_NAMES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "attn_output": "self_attn.o_proj",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_exps": "experts.gate_proj",
    "ffn_up_exps": "experts.up_proj",
    "ffn_gate_up_exps": "experts.gate_up_proj",
    "ffn_down_exps": "experts.down_proj",
}
_WHOLE_NAMES = {  # of the tensors that are not a module's weight
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}
_MEDIA = ("v.", "a.", "mm.")  # the towers for images and audio, which Ollama's files include
_ROPE_FREQS = "rope_freqs.weight"
_UNTURNED = 1e30  # what rope_freqs divides the frequency of a pair by, so that it does not turn
_LOOK_ALIKES = {
    "clip": (
        "It is an mmproj file, which has only the parts for images and audio. Use the file of the "
        "model that it belongs to."
    ),
    "gemma4-assistant": (
        "It is an assistant, a drafter that reads another model's cache. load_draft (--draft) "
        "takes its Hugging Face checkpoint, such as google/gemma-4-E2B-it-assistant."
    ),
}
_GEMMA_3_SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
}
_EXPERT_SIZES = {
    "num_experts": "expert_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
_SCALED_SIZES = {(34, 2560), (48, 3840), (62, 5376)}  # layers and width of 4B, 12B and 27B
_PUBLISHED_SIZES = {(18, 640), (26, 1152), *_SCALED_SIZES}
_PER_LAYER_KEYS = (
    "attention.sliding_window_pattern",
    "attention.head_count_kv",
    "feed_forward_length",
)
_GEMMA_4_KEYS = (  # those that have no default
    "block_count",
    "embedding_length",
    "embedding_length_per_layer_input",
    "attention.head_count",
    "attention.key_length",
    "attention.key_length_swa",
    "attention.sliding_window",
    "rope.freq_base",
    "rope_freqs",
    *_PER_LAYER_KEYS,
)


def read(stored: StoredPath) -> tuple[Metadata, Tensors]:
    """The metadata, and the decoder's tensors under Hugging Face's names.

    Gemma 4's `rope_freqs` is a setting that is stored as a tensor, so it is among the metadata.
    """
    path = local_copy(stored)
    check_not_lfs_pointer(path)
    return _parse(path, path.stat().st_mtime_ns, path.stat().st_size)


@functools.lru_cache(maxsize=1)  # parsing takes seconds, and the tokenizer needs it too
def _parse(path: Path, *version: int) -> tuple[Metadata, Tensors]:
    try:
        import gguf
    except ImportError:
        raise CheckpointError("Reading GGUF needs an extra package: pip install gguf") from None

    class Reader(gguf.GGUFReader):
        def __setattr__(self, name: str, value: Any) -> None:
            # The reader slices its file a million times, four times faster as a plain array.
            super().__setattr__(name, np.asarray(value) if name == "data" else value)

    try:
        reader = Reader(path)
        metadata = {name: field.contents() for name, field in reader.fields.items()}
    except (ValueError, IndexError, KeyError, OSError, OverflowError) as error:
        raise CheckpointError(
            f"{path} is truncated or not GGUF ({error}). Fetch it again."
        ) from None
    _check_is_gemma(path, metadata)
    tensors = {
        _hf_name(stored.name): _tensor(path, stored)
        for stored in reader.tensors
        if not stored.name.startswith(_MEDIA)
    }
    if not _is_gemma_4(metadata):
        norms = [name for name in tensors if name.endswith("norm.weight")]
        tensors |= {name: _zero_centered(tensors[name]) for name in norms}
    elif _ROPE_FREQS in tensors:
        metadata["gemma4.rope_freqs"] = tensors.pop(_ROPE_FREQS).read().tolist()
    return metadata, _with_gate_and_up_joined(tensors)


def _is_gemma_4(metadata: Metadata) -> bool:
    return metadata.get("general.architecture") == "gemma4"


def _check_is_gemma(path: Path, metadata: Metadata) -> None:
    """Raise unless the file is the whole of a Gemma's decoder."""
    if metadata.get("split.count", 1) > 1:  # checked first, since only one part has an architecture
        raise CheckpointError(
            f"{path} is one of several parts. Join them: llama-gguf-split --merge"
        )
    architecture = metadata.get("general.architecture")
    if architecture not in ("gemma3", "gemma4"):
        advice = _LOOK_ALIKES.get(str(architecture), "Use a Gemma 3 or Gemma 4 file.")
        raise CheckpointError(
            f"{path} has the architecture {architecture!r}, and jaxslide runs only 'gemma3' and "
            f"'gemma4'. {advice}"
        )


def _hf_name(name: str) -> str:
    known = {f"{theirs}.weight": f"{ours}.weight" for theirs, ours in _NAMES.items()} | _WHOLE_NAMES
    match = re.fullmatch(r"(?:blk\.(\d+)\.)?(.+)", name)
    if not match or match[2] not in known:
        return name
    layer = "" if match[1] is None else f"layers.{match[1]}."
    return layer + known[match[2]]


def _with_gate_and_up_joined(tensors: Tensors) -> Tensors:
    """Some files hold the two halves of the experts' gate_up_proj apart."""
    result = dict(tensors)
    for name, gate in tensors.items():
        experts = name.removesuffix("gate_proj.weight")
        up = tensors.get(f"{experts}up_proj.weight")
        if experts.endswith(".experts.") and up and up.shape == gate.shape:
            del result[name], result[f"{experts}up_proj.weight"]
            joined = _concatenated(gate, up, axis=-2)
            if gate.as_int4 and up.as_int4:
                integers, scales = map(_concatenated, gate.as_int4, up.as_int4)
                joined = joined._replace(as_int4=(integers, scales))
            result[f"{experts}gate_up_proj.weight"] = joined
    return result


def _concatenated(first: Tensor, second: Tensor, axis: int = -1) -> Tensor:
    """Two tensors of one shape, joined along any axis but the first."""
    shape = list(first.shape)
    shape[axis] *= 2

    def read_blocks() -> Blocks:
        for (rows, left), (_, right) in zip(first.blocks(), second.blocks(), strict=True):
            yield rows, np.concatenate([left, right], axis)

    return Tensor.from_blocks(tuple(shape), first.dtype, read_blocks)


def _zero_centered(norm: Tensor) -> Tensor:
    """Gemma 3's norms multiply by 1 + weight, and that sum is what a file stores."""
    return Tensor(norm.shape, norm.dtype, lambda: norm.read() - 1)


def _tensor(path: Path, stored: Any) -> Tensor:
    from gguf.quants import dequantize

    shape = tuple(int(size) for size in reversed(stored.shape))
    kind = stored.tensor_type
    place = {
        "dtype": stored.data.dtype,
        "offset": int(stored.data_offset),
        "shape": stored.data.shape,
    }

    def mapped() -> np.ndarray:
        # Mapped anew for each block: the pages of a file that stays mapped would add up in memory.
        return np.asarray(np.memmap(path, mode="r", **place))

    def read_rows(rows: slice) -> np.ndarray:
        try:
            if len(shape) == 1:  # its bytes cannot be sliced as its values are
                return dequantize(mapped(), kind)[rows]
            return dequantize(mapped()[rows], kind)
        except NotImplementedError:
            raise CheckpointError(
                f"{path} uses {kind.name}, which the gguf package cannot expand. Use another "
                "quantization of this model."
            ) from None

    as_int4 = _q4_0(shape, mapped) if kind.name == "Q4_0" and len(shape) > 1 else None
    return Tensor.from_rows(shape, np.dtype(np.float32), read_rows)._replace(as_int4=as_int4)


def _q4_0(shape: tuple[int, ...], mapped: Callable[[], np.ndarray]) -> tuple[Tensor, Tensor]:
    """A Q4_0 matrix, or a stack of them, as int4's integers and scales.

    Each of its blocks is a float16 scale and 16 bytes. The low halves of those are the first 16
    integers and the high halves the rest, and each is stored 8 too high.
    """
    layout = np.dtype([("scale", "<f2"), ("pairs", np.uint8, GROUP // 2)])
    integers_shape, scales_shape = INT4.shapes(shape)

    def parts() -> Iterator[tuple[tuple, np.ndarray]]:
        """Some rows of one matrix at a time: their index in the results, and their blocks."""
        for matrix in np.ndindex(shape[:-2]):
            for rows in row_slices(shape[-2:]):
                yield (*matrix, ..., rows), mapped()[matrix][rows].view(layout)

    def read_integers() -> np.ndarray:
        integers = np.empty(integers_shape, np.uint8)
        for place, blocks in parts():
            pairs = np.ascontiguousarray(blocks["pairs"].transpose(1, 2, 0))
            nibbles = np.concatenate([pairs & 15, pairs >> 4], axis=1)
            integers[place] = nibbles ^ 8  # subtracts 8, in two's complement
        return integers.view(INT4.dtype)

    def read_scales() -> np.ndarray:
        scales = np.empty(scales_shape, layout["scale"])
        for place, blocks in parts():
            scales[place] = blocks["scale"].T
        return scales

    return (
        Tensor(integers_shape, INT4.dtype, read_integers),
        Tensor(scales_shape, layout["scale"], read_scales),
    )


def parse_config(metadata: Metadata, tensors: Tensors) -> Config:
    prefix = "gemma4." if _is_gemma_4(metadata) else "gemma3."
    own = {key.removeprefix(prefix): v for key, v in metadata.items() if key.startswith(prefix)}
    table = tensors.get(EMBEDDING)
    common = {
        "vocab_size": table.shape[0] if table else None,
        "max_position_embeddings": own.get("context_length"),
        "sliding_window": own.get("attention.sliding_window") or None,
        "rms_norm_eps": own.get("attention.layer_norm_rms_epsilon"),
        "attn_logit_softcapping": own.get("attn_logit_softcapping"),
    }
    if _is_gemma_4(metadata):
        config = _gemma_4_config(own, common, tensors)
    else:
        config = _gemma_3_config(own, common)
    # The file has float32's nearest value to 1e-6.
    return dataclasses.replace(config, rms_norm_eps=float(f"{config.rms_norm_eps:.6g}"))


def _gemma_3_config(own: Metadata, common: hf_config.Json) -> Config:
    """`own` has the architecture's keys without their prefix."""
    settings: hf_config.Json = {name: own.get(key) for name, key in _GEMMA_3_SIZES.items()}
    for name, key in _GEMMA_3_SIZES.items():
        if not isinstance(settings[name], int):
            raise CheckpointError(f"It lacks gemma3.{key}. Convert it again.")
    layers = settings["num_hidden_layers"]
    width = settings["hidden_size"]

    # Files leave out what llama.cpp and Ollama know about the published sizes.
    factor = own.get("rope.scaling.factor")
    kind = own.get("rope.scaling.type")
    if factor is None and kind is None and (layers, width) in _SCALED_SIZES:
        factor = 8.0
    if kind != "none" and (factor or kind):
        settings["rope_scaling"] = {"rope_type": kind or "linear", "factor": factor}
    # Ollama's files name Gemma 2's cap, which Ollama then ignores: Gemma 3 was trained without.
    if (layers, width) not in _PUBLISHED_SIZES:
        settings["final_logit_softcapping"] = own.get("final_logit_softcapping") or None
    heads = settings["num_attention_heads"]
    settings["query_pre_attn_scalar"] = width / heads if layers == 62 else settings["head_dim"]

    pattern = own.get("attention.sliding_window_pattern") if common["sliding_window"] else 1
    if isinstance(pattern, list):
        settings["layer_types"] = [LOCAL if is_local else GLOBAL for is_local in pattern]
    else:
        settings["sliding_window_pattern"] = pattern
    # The second spellings are Ollama's.
    settings["rope_theta"] = own.get("rope.freq_base", own.get("rope.global.freq_base"))
    local_base = own.get("rope.freq_base_swa", own.get("rope.local.freq_base"))
    settings["rope_local_base_freq"] = local_base
    return hf_config.parse_config({"model_type": GEMMA_3, **common, **settings})


def _gemma_4_config(own: Metadata, common: hf_config.Json, tensors: Tensors) -> Config:
    """`own` has the architecture's keys without their prefix."""
    _refuse_unsupported(own, tensors)
    own = own | {key: _per_layer(own, key) for key in _PER_LAYER_KEYS}
    is_local = own["attention.sliding_window_pattern"]
    kv_heads = own["attention.head_count_kv"]
    widths = own["feed_forward_length"]
    if is_local[-1]:
        raise CheckpointError("Its last layer is local, which no Gemma 4's is. Convert it again.")
    first_local = is_local.index(True) if any(is_local) else 0
    first_global = is_local.index(False)

    global_sizes = {"head_dim": own["attention.key_length"]}
    if kv_heads[first_global] != kv_heads[first_local]:
        global_sizes["num_key_value_heads"] = kv_heads[first_global]
    turned_share = own["rope_freqs"].count(1) / len(own["rope_freqs"])
    settings = {
        "num_hidden_layers": own["block_count"],
        "layer_types": [LOCAL if each else GLOBAL for each in is_local],
        "hidden_size": own["embedding_length"],
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_attention_heads": own["attention.head_count"],
        "num_key_value_heads": kv_heads[first_local],
        "head_dim": own["attention.key_length_swa"],
        "per_layer_config": {str(i): global_sizes for i, each in enumerate(is_local) if not each},
        "attention_k_eq_v": f"layers.{first_global}.self_attn.v_proj.weight" not in tensors,
        "num_kv_shared_layers": own.get("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": own["embedding_length_per_layer_input"],
        "vocab_size_per_layer_input": common["vocab_size"],
        "final_logit_softcapping": own.get("final_logit_softcapping") or None,
        "rope_theta": own["rope.freq_base"],
        "rope_local_base_freq": own.get("rope.freq_base_swa"),
        "rope_parameters": {
            GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": turned_share}
        },
    }
    if own.get("expert_count"):
        settings["enable_moe_block"] = True
        settings |= {name: own[key] for name, key in _EXPERT_SIZES.items()}
    config = hf_config.parse_config({"model_type": GEMMA_4, **common, **settings})
    _check_describes(config, own)
    return config


def _refuse_unsupported(own: Metadata, tensors: Tensors) -> None:
    """Raise if a Gemma 4 file has a part that jaxslide does not run, or lacks a setting."""
    if any(".attn_qkv." in name for name in tensors):
        raise CheckpointError(
            "Its attn_qkv tensors are not supported. Convert it again without --fuse-qkv."
        )
    of_experts = _EXPERT_SIZES.values() if own.get("expert_count") else ()
    for key in (*_GEMMA_4_KEYS, *of_experts):
        if own.get(key) in (None, []):
            raise CheckpointError(f"It lacks gemma4.{key}. Convert it again.")


def _per_layer(own: Metadata, key: str) -> list[Any]:
    """A setting for each layer. A file has a list only where the layers differ."""
    count = own["block_count"]
    values = own[key] if isinstance(own[key], list) else [own[key]] * count
    if len(values) != count or not values:
        raise CheckpointError(f"gemma4.{key} must have one entry for each of {count} layers.")
    return values


def _check_describes(config: Config, own: Metadata) -> None:
    """A file can say more than a `Config` can. Raise unless all that it says holds of this one."""
    layers = layer_configs(config)
    global_width = layers[-1].head_dim
    num_turned = int(config.partial_rotary_factor * global_width // 2)
    num_unturned = global_width // 2 - num_turned
    expected = {
        "feed_forward_length": [layer.intermediate_size for layer in layers],
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "attention.value_length": global_width,
        "attention.value_length_swa": config.head_dim,
        "attention.causal": True,
        "rope.dimension_count": global_width,
        "rope.dimension_count_swa": config.head_dim,
        "rope.scaling.factor": 1,
        "rope_freqs": [1] * num_turned + [float(np.float32(_UNTURNED))] * num_unturned,
    }
    for key, value in expected.items():
        if own.get(key, value) != value:
            raise CheckpointError(
                f"It has gemma4.{key}={own[key]!r:.80}, which is not supported: a Gemma 4 of its "
                f"shape has {value!r:.80}. Use llama.cpp for this file."
            )


def parse_stop_tokens(metadata: Metadata) -> tuple[int, ...]:
    """A file names one end token, so Gemma's others are found by their spelling."""
    tokens = metadata.get("tokenizer.ggml.tokens", [])
    chat_format = chat_format_of(tokens)
    ends = [chat_format.eos, chat_format.end_of_turn]
    if _is_gemma_4(metadata):
        ends.append(chat_format.tools.start_of_result)
    ids = [tokens.index(token) for token in ends if token in tokens]
    return tuple(dict.fromkeys([*ids, metadata.get("tokenizer.ggml.eos_token_id", 1)]))


def parse_generation(metadata: Metadata) -> hf_config.Json:
    """`general.sampling.*` as a generation_config.json. What has no counterpart keeps its name.

    That includes `penalty_repeat`, since llama.cpp applies it to the last few tokens only.
    """
    generation = {}
    for key, value in metadata.items():
        if key.startswith("general.sampling."):
            name = key.removeprefix("general.sampling.")
            name = "temperature" if name == "temp" else name
            value = float(f"{value:.6g}") if isinstance(value, float) else value
            generation[name if name in OPTIONS else key] = value
    if generation.keys() & OPTIONS.keys():
        generation |= {"do_sample": True, "top_k": max(generation.get("top_k", 0), 0)}
    if suppressed := metadata.get("tokenizer.ggml.suppress_tokens"):
        generation["suppress_tokens"] = suppressed
    return generation
