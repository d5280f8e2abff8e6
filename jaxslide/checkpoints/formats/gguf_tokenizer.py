"""The tokenizer of a GGUF file: Gemma's byte-fallback BPE, made from the file's metadata."""

import re
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from jaxslide.core.chat_format import chat_format_of
from jaxslide.core.errors import CheckpointError

# The types of tokens.
_NORMAL = 1
_CONTROL = 3
_USER_DEFINED = 4
_RESERVED = re.compile(r"<(mask|unused\d+)>")
# Ollama types the user-defined tokens as normal. In Gemma 3's vocabulary, only they look like this.
_ALWAYS_ADDED = re.compile(r"</?\w+>|\[\w+]|\n+|\t+|▁▁+")


def tokenizer_arguments(metadata: dict[str, Any]) -> dict[str, Any]:
    """The arguments from which transformers makes the tokenizer that the file was made from."""
    stored = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    is_gemma_4 = metadata.get("general.architecture") == "gemma4"
    # Ollama names Gemma 4's model "llama" too.
    is_known = stored.get("model") in (("gemma4", "llama") if is_gemma_4 else ("llama",))
    needed = {"tokens", "token_type", "merges"} if is_gemma_4 else {"tokens", "token_type"}
    if not is_known or not needed <= stored.keys():
        raise CheckpointError(
            "This GGUF file has no Gemma tokenizer. Load the base model's (--tokenizer SRC)."
        )
    tokens = [token.replace(" ", "▁") for token in stored["tokens"]]
    kinds = dict(zip(tokens, stored["token_type"], strict=True))
    named = {
        "pad_token": tokens[stored.get("padding_token_id", 0)],
        "eos_token": tokens[stored.get("eos_token_id", 1)],
        "bos_token": tokens[stored.get("bos_token_id", 2)],
        "unk_token": tokens[stored.get("unknown_token_id", 3)],
    }
    vocab = {token: index for index, token in enumerate(tokens)}
    if is_gemma_4:
        own = _gemma_4_arguments(vocab, kinds, stored["merges"])
    else:
        own = _gemma_3_arguments(vocab, kinds, named["bos_token"])
    template = metadata.get("tokenizer.chat_template")
    return own | named | {"chat_template": template, "padding_side": "left"}


def _bpe(vocab: dict[str, int], merges: list[tuple[str, str]]) -> Tokenizer:
    unk = chat_format_of(vocab).unk
    backend = Tokenizer(models.BPE(vocab, merges, unk_token=unk, fuse_unk=True, byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return backend


def _gemma_4_arguments(
    vocab: dict[str, int], kinds: dict[str, int], merges: list[str]
) -> dict[str, Any]:
    """Like Google's, this tokenizer leaves BOS to the template, and all its markers are special.

    llama.cpp types those of thoughts and calls as user-defined, so that it prints them.
    """
    chat_format = chat_format_of(vocab)
    markers = {*chat_format.in_prompts, *chat_format.in_replies}
    special = [token for token, kind in kinds.items() if token in markers or kind == _CONTROL]
    ordinary = [t for t, kind in kinds.items() if kind == _USER_DEFINED and t not in markers]

    halves = (merge.partition(" ") for merge in merges)
    backend = _bpe(vocab, [(left, right) for left, _, right in halves])
    backend.add_special_tokens(special)
    backend.add_tokens([AddedToken(token, normalized=False) for token in ordinary])
    # llama.cpp's converter takes a token for a marker only if tokenizer_config.json lists it.
    return {"tokenizer_object": backend, "extra_special_tokens": special}


def _gemma_3_arguments(vocab: dict[str, int], kinds: dict[str, int], bos: str) -> dict[str, Any]:
    """The file has SentencePiece's pieces, and no merges."""
    kinds = {
        token: _USER_DEFINED if kind == _NORMAL and _ALWAYS_ADDED.fullmatch(token) else kind
        for token, kind in kinds.items()
    }
    backend = _bpe(vocab, _merges_of_pieces(vocab, kinds))
    backend.add_tokens(_added_pieces(kinds))
    backend.post_processor = processors.TemplateProcessing([bos, "$A"], None, [(bos, vocab[bos])])
    return {"tokenizer_object": backend}


def _merges_of_pieces(vocab: dict[str, int], kinds: dict[str, int]) -> list[tuple[str, str]]:
    """The scores are no guide. Runs of spaces merge first, longest first, then tokens by id."""
    runs = sorted((token for token in vocab if set(token) == {"▁"}), key=len, reverse=True)
    words = [token for token in vocab if kinds[token] == _NORMAL and token.strip("▁")]
    merges = []
    for token in runs + words:
        halves = [(token[:cut], token[cut:]) for cut in range(len(token) - 1, 0, -1)]
        merges += [(left, right) for left, right in halves if left in vocab and right in vocab]
    return merges


def _added_pieces(kinds: dict[str, int]) -> list[AddedToken]:
    """The tokens that are matched whole, before any merge."""
    chat_format = chat_format_of(kinds)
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
