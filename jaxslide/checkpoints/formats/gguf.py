"""GGUF files from llama.cpp and Ollama: their weights, settings and tokenizer.

Weights are expanded as they are read, or kept as Q4_0.
"""

import dataclasses
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from jaxslide.checkpoints.checkpoint import EMBEDDING
from jaxslide.checkpoints.formats import hf_config
from jaxslide.core.chat_format import ChatFormat, chat_format_of
from jaxslide.core.config import GLOBAL, LOCAL, Config
from jaxslide.core.errors import CheckpointError
from jaxslide.core.quantization import GROUP, INT4
from jaxslide.model.sampler import OPTIONS
from jaxslide.storage.paths import StoredPath, check_not_lfs_pointer, local_copy
from jaxslide.storage.tensors import Tensor, Tensors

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
}
_REQUIRED = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
}
_SCALED_SIZES = {(34, 2560), (48, 3840), (62, 5376)}  # layers and width of 4B, 12B and 27B
_PUBLISHED_SIZES = {(18, 640), (26, 1152), *_SCALED_SIZES}
_ROWS_AT_ONCE = 4096

# The types of tokens.
_NORMAL = 1
_CONTROL = 3
_USER_DEFINED = 4
_RESERVED = re.compile(r"<(mask|unused\d+)>")
# Ollama types the user-defined tokens as normal. In Gemma's vocabulary, only they look like this.
_ALWAYS_ADDED = re.compile(r"</?\w+>|\[\w+]|\n+|\t+|▁▁+")


def read(stored: StoredPath) -> tuple[Metadata, Tensors]:
    """The metadata, and the decoder's tensors under Hugging Face's names."""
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
    if (architecture := metadata.get("general.architecture")) != "gemma3":
        raise CheckpointError(
            f"{path} has the architecture {architecture!r}, and jaxslide runs only 'gemma3'. "
            "Use a Gemma 3 file."
        )
    if metadata.get("split.count", 1) > 1:
        raise CheckpointError(
            f"{path} is one of several parts. Join them: llama-gguf-split --merge"
        )
    tensors = {
        _hf_name(stored.name): _tensor(path, stored)
        for stored in reader.tensors
        if not stored.name.startswith(("v.", "mm."))  # Ollama's vision tower
    }
    return metadata, tensors


def _hf_name(name: str) -> str:
    match = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.weight", name)
    if not match or match[2] not in _NAMES:
        return name
    layer = match[1]
    module = _NAMES[match[2]]
    return f"{module}.weight" if layer is None else f"layers.{layer}.{module}.weight"


def _tensor(path: Path, stored: Any) -> Tensor:
    from gguf.quants import dequantize

    shape = tuple(int(size) for size in reversed(stored.shape))
    kind = stored.tensor_type
    is_norm = stored.name.endswith("norm.weight")
    place = {
        "dtype": stored.data.dtype,
        "offset": int(stored.data_offset),
        "shape": stored.data.shape,
    }

    def mapped() -> np.ndarray:
        return np.asarray(np.memmap(path, mode="r", **place))

    def read() -> np.ndarray:
        data = mapped()
        values = np.empty(shape, np.float32)
        try:
            if len(shape) == 1:
                values[:] = dequantize(data, kind)
            else:
                for first in range(0, shape[0], _ROWS_AT_ONCE):
                    rows = slice(first, first + _ROWS_AT_ONCE)
                    values[rows] = dequantize(data[rows], kind)
        except NotImplementedError:
            raise CheckpointError(
                f"{path} uses {kind.name}, which the gguf package cannot expand. Use another "
                "quantization of this model."
            ) from None
        return values - 1 if is_norm else values  # GGUF stores a norm's 1 + w

    as_int4 = _q4_0(shape, mapped) if kind.name == "Q4_0" and len(shape) == 2 else None
    return Tensor(shape, np.dtype(np.float32), read, as_int4=as_int4)


def _q4_0(shape: tuple[int, ...], mapped: Callable[[], np.ndarray]) -> tuple[Tensor, Tensor]:
    """A Q4_0 matrix as int4's integers and scales.

    Each of its blocks is a float16 scale and 16 bytes. The low halves of those are the first 16
    integers and the high halves the rest, and each is stored 8 too high.
    """
    layout = np.dtype([("scale", "<f2"), ("pairs", np.uint8, GROUP // 2)])

    def read_integers() -> np.ndarray:
        pairs = np.ascontiguousarray(mapped().view(layout)["pairs"].transpose(1, 2, 0))
        nibbles = np.concatenate([pairs & 15, pairs >> 4], axis=1)
        nibbles ^= 8  # subtracts 8, in two's complement
        return nibbles.view(INT4.dtype)

    def read_scales() -> np.ndarray:
        return mapped().view(layout)["scale"].T.copy()

    integers, scales = INT4.shapes(shape)
    return Tensor(integers, INT4.dtype, read_integers), Tensor(scales, layout["scale"], read_scales)


def parse_config(metadata: Metadata, tensors: Tensors) -> Config:
    def get(*keys: str) -> Any:
        found = (metadata[f"gemma3.{key}"] for key in keys if f"gemma3.{key}" in metadata)
        return next(found, None)

    settings = {name: get(key) for name, key in _REQUIRED.items()}
    for name, key in _REQUIRED.items():
        if not isinstance(settings[name], int):
            raise CheckpointError(f"It lacks gemma3.{key}. Convert it again.")
    layers = settings["num_hidden_layers"]
    width = settings["hidden_size"]

    # Files leave out what llama.cpp and Ollama know about the published sizes.
    factor = get("rope.scaling.factor")
    kind = get("rope.scaling.type")
    if factor is None and kind is None and (layers, width) in _SCALED_SIZES:
        factor = 8.0
    if kind != "none" and (factor or kind):
        settings["rope_scaling"] = {"rope_type": kind or "linear", "factor": factor}
    # Ollama's files name Gemma 2's cap, which Ollama then ignores: Gemma 3 was trained without.
    if (layers, width) not in _PUBLISHED_SIZES:
        settings["final_logit_softcapping"] = get("final_logit_softcapping") or None
    heads = settings["num_attention_heads"]
    settings["query_pre_attn_scalar"] = width / heads if layers == 62 else settings["head_dim"]

    pattern = get("attention.sliding_window_pattern") if get("attention.sliding_window") else 1
    if isinstance(pattern, list):
        settings["layer_types"] = [LOCAL if is_local else GLOBAL for is_local in pattern]
    else:
        settings["sliding_window_pattern"] = pattern
    table = tensors.get(EMBEDDING)
    config = hf_config.parse_config(
        {
            "model_type": "gemma3_text",
            "vocab_size": table.shape[0] if table else None,
            "max_position_embeddings": get("context_length"),
            "sliding_window": get("attention.sliding_window") or None,
            "rope_theta": get("rope.freq_base", "rope.global.freq_base"),
            "rope_local_base_freq": get("rope.freq_base_swa", "rope.local.freq_base"),
            "rms_norm_eps": get("attention.layer_norm_rms_epsilon"),
            "attn_logit_softcapping": get("attn_logit_softcapping"),
            **settings,
        }
    )
    # The file has float32's nearest value to 1e-6.
    return dataclasses.replace(config, rms_norm_eps=float(f"{config.rms_norm_eps:.6g}"))


def parse_stop_tokens(metadata: Metadata) -> tuple[int, ...]:
    """A file names one end token, so the other of Gemma's two is found by its spelling."""
    tokens = metadata.get("tokenizer.ggml.tokens", [])
    chat_format = chat_format_of(tokens)
    ends = (chat_format.eos, chat_format.end_of_turn)
    ids = {tokens.index(token) for token in ends if token in tokens}
    return tuple(sorted(ids | {metadata.get("tokenizer.ggml.eos_token_id", 1)}))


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
    return generation


def tokenizer_arguments(metadata: dict[str, Any]) -> dict[str, Any]:
    """The arguments from which transformers makes Gemma's byte-fallback BPE of a vocabulary."""
    stored = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if stored.get("model") != "llama" or not {"tokens", "token_type"} <= stored.keys():
        raise CheckpointError(
            "This GGUF file has no Gemma tokenizer. Load the base model's (--tokenizer SRC)."
        )
    tokens = [token.replace(" ", "▁") for token in stored["tokens"]]
    kinds = {
        token: _USER_DEFINED if kind == _NORMAL and _ALWAYS_ADDED.fullmatch(token) else kind
        for token, kind in zip(tokens, stored["token_type"], strict=True)
    }
    vocab = {token: index for index, token in enumerate(tokens)}

    merges = _merges(vocab, kinds)
    chat_format = chat_format_of(vocab)
    backend = Tokenizer(
        models.BPE(vocab, merges, unk_token=chat_format.unk, fuse_unk=True, byte_fallback=True)
    )
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    backend.add_tokens(_added_tokens(kinds, chat_format))

    named = {
        "pad_token": tokens[stored.get("padding_token_id", 0)],
        "eos_token": tokens[stored.get("eos_token_id", 1)],
        "bos_token": tokens[stored.get("bos_token_id", 2)],
        "unk_token": tokens[stored.get("unknown_token_id", 3)],
    }
    bos = named["bos_token"]
    backend.post_processor = processors.TemplateProcessing([bos, "$A"], None, [(bos, vocab[bos])])
    template = metadata.get("tokenizer.chat_template")
    return {"tokenizer_object": backend, "chat_template": template, "padding_side": "left", **named}


def _merges(vocab: dict[str, int], kinds: dict[str, int]) -> list[tuple[str, str]]:
    """The scores are no guide. Runs of spaces merge first, longest first, then tokens by id."""
    runs = sorted((token for token in vocab if set(token) == {"▁"}), key=len, reverse=True)
    words = [token for token in vocab if kinds[token] == _NORMAL and token.strip("▁")]
    merges = []
    for token in runs + words:
        halves = [(token[:cut], token[cut:]) for cut in range(len(token) - 1, 0, -1)]
        merges += [(left, right) for left, right in halves if left in vocab and right in vocab]
    return merges


def _added_tokens(kinds: dict[str, int], chat_format: ChatFormat) -> list[AddedToken]:
    """The tokens that are matched whole, before any merge."""
    always_special = set(chat_format.special_tokens)
    tool_markers = {*chat_format.tools.in_prompts, *chat_format.tools.in_replies}
    added = []
    for token, kind in kinds.items():
        special = token in always_special or (
            kind == _CONTROL and token not in tool_markers and not _RESERVED.fullmatch(token)
        )
        if special or kind in (_CONTROL, _USER_DEFINED):
            added.append(AddedToken(token, special=special, normalized=False))
    return added
