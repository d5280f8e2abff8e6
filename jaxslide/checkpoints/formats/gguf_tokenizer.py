"""Gemma's byte-fallback BPE, rebuilt from the vocabulary in a GGUF file."""

import re
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from jaxslide.core.chat_format import chat_format_of
from jaxslide.core.errors import CheckpointError

_NORMAL, _CONTROL, _USER_DEFINED = 1, 3, 4
_RESERVED = re.compile(r"<(mask|unused\d+)>")
# Ollama types the user-defined pieces as normal. In Gemma's vocabulary, only they look like this.
_ALWAYS_ADDED = re.compile(r"</?\w+>|\[\w+]|\n+|\t+|▁▁+")


def tokenizer_arguments(metadata: dict[str, Any]) -> dict[str, Any]:
    """The arguments from which transformers makes the tokenizer."""
    stored = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if stored.get("model") != "llama" or not {"tokens", "token_type"} <= stored.keys():
        raise CheckpointError(
            "This GGUF file has no Gemma tokenizer. Load the base model's (--tokenizer SRC)."
        )
    pieces = [piece.replace(" ", "▁") for piece in stored["tokens"]]
    kinds = {
        piece: _USER_DEFINED if kind == _NORMAL and _ALWAYS_ADDED.fullmatch(piece) else kind
        for piece, kind in zip(pieces, stored["token_type"], strict=True)
    }
    vocab = {piece: index for index, piece in enumerate(pieces)}

    # The scores are no guide. Runs of spaces merge first, longest first, then pieces in id order.
    runs = sorted((piece for piece in vocab if set(piece) == {"▁"}), key=len, reverse=True)
    words = [piece for piece in vocab if kinds[piece] == _NORMAL and piece.strip("▁")]
    merges = []
    for piece in runs + words:
        halves = [(piece[:cut], piece[cut:]) for cut in range(len(piece) - 1, 0, -1)]
        merges += [(left, right) for left, right in halves if left in vocab and right in vocab]

    chat_format = chat_format_of(vocab)
    backend = Tokenizer(
        models.BPE(vocab, merges, unk_token=chat_format.unk, fuse_unk=True, byte_fallback=True)
    )
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    always_special = set(chat_format.special_tokens)
    tool_markers = {*chat_format.tools.in_prompts, *chat_format.tools.in_replies}
    added = []
    for piece, kind in kinds.items():
        special = piece in always_special or (
            kind == _CONTROL and piece not in tool_markers and not _RESERVED.fullmatch(piece)
        )
        if special or kind in (_CONTROL, _USER_DEFINED):
            added.append(AddedToken(piece, special=special, normalized=False))
    backend.add_tokens(added)

    roles = {"pad": ("padding", 0), "eos": ("eos", 1), "bos": ("bos", 2), "unk": ("unknown", 3)}
    named = {
        f"{role}_token": pieces[stored.get(f"{key}_token_id", default)]
        for role, (key, default) in roles.items()
    }
    bos = named["bos_token"]
    backend.post_processor = processors.TemplateProcessing([bos, "$A"], None, [(bos, vocab[bos])])
    template = metadata.get("tokenizer.chat_template")
    return {"tokenizer_object": backend, "chat_template": template, "padding_side": "left", **named}
