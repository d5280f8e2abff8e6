"""Reusing a cache for whole prompts, so that only the ids that it lacks are read."""

import re
from collections.abc import Sequence

import numpy as np

from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.core.errors import CacheError
from jaxslide.decoding.loop import capacity_for
from jaxslide.engine.prefixes import shared_length
from jaxslide.model.cache import KVCache, reusable_lengths
from jaxslide.model.gemma import Gemma, check_compatible, make_prompt
from jaxslide.model.prompt import Prompt
from jaxslide.model.vision import Features

# Templates trim messages, and a character whose bytes are incomplete decodes to U+FFFD.
_NOT_COMPARED = re.compile(r"[\s\ufffd]")


def cache_for_prompts(
    model: Gemma, tokenizer: Tokenizer, cache: KVCache, rows: Sequence[list[int]]
) -> KVCache:
    """A caller's cache, with a row for each prompt. Each prompt must begin with its row's text.

    Text is compared, not ids, since the same text can be split into other tokens once more follows.
    """
    check_compatible(cache, model)
    if cache.batch_size not in (1, len(rows)):
        raise CacheError(
            f"The cache has {cache.batch_size} rows, and the number of prompts is {len(rows)}. "
            "Give one row for all prompts or one for each: cache.take picks rows."
        )
    if cache.batch_size < len(rows):
        cache = cache.take([0] * len(rows))

    def text_of(ids: list[int]) -> str:
        return _NOT_COMPARED.sub("", tokenizer.decode(ids, skip_special_tokens=True))

    tokens, lengths = np.array(cache.tokens), np.array(cache.lengths)
    for row, ids in enumerate(rows):
        cached = tokens[row, : lengths[row]].tolist()
        shared = shared_length(cached, ids)
        if shared < len(cached) and not text_of(ids).startswith(text_of(cached)):
            raise CacheError(
                f"Prompt {row} does not begin with the text in the cache: after {shared} tokens, "
                f"the cache goes on with {tokenizer.decode(cached[shared:][:8])!r}. Give the whole "
                "text as the prompt, with the cached part, or drop the rest with "
                f"cache.rewind({len(cached) - shared}). To give only what follows the cache, use "
                "generate(cache=...)."
            )
    return cache


def count_reusable(cache: KVCache, rows: Sequence[list[int]], limits: Sequence[int]) -> list[int]:
    """How many of each row's first ids need not be read again, up to its limit."""
    tokens = np.zeros(cache.tokens.shape, np.int32)
    for line, ids in zip(tokens, rows, strict=True):
        line[: len(ids)] = ids[: cache.max_length]
    return np.array(reusable_lengths(cache, tokens, np.array(limits, np.int32))).tolist()


def resume(
    model: Gemma,
    cache: KVCache,
    rows: Sequence[list[int]],
    images: Sequence[Features],
    reused: Sequence[int],
    room: int,
) -> tuple[KVCache, Prompt]:
    """The cache with `reused` tokens of each row and `room` for a reply, and the rest to read.

    `images` are those in the rest.
    """
    capacity = capacity_for(model, max(map(len, rows)) + room)
    if capacity > cache.max_length:
        cache = cache.grow(capacity)
    rest = [ids[count:] for ids, count in zip(rows, reused, strict=True)]
    prompt = make_prompt(model, rest, images=images)
    return cache.rewind(np.array(cache.lengths) - reused), prompt
