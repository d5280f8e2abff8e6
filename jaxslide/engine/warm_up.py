"""Requests that between them run every program of an `Engine`."""

import dataclasses
import importlib.util
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxslide.checkpoints.tokenizer import Tokenizer
from jaxslide.decoding.constraints import can_call_the_host
from jaxslide.decoding.prefill import FREE_TOKENS
from jaxslide.engine.jobs import Context, keys_of
from jaxslide.engine.options import TextSettings
from jaxslide.engine.request import EncodedPrompt, Request
from jaxslide.model.gemma import Gemma
from jaxslide.model.sampler import Sampler
from jaxslide.model.vision import Pixels
from jaxslide.ops import backend
from jaxslide.text.grammar import Grammar


def trial_requests(model: Gemma, tokenizer: Tokenizer, max_length: int) -> Iterator[Request]:
    short = TextSettings(max_new_tokens=2, stop_tokens=[0])

    def encoded(ids: list[int], pixels: Pixels | None = None) -> EncodedPrompt:
        return EncodedPrompt(ids, Context(keys_of(ids, pixels, model.image_token)), pixels)

    def request(length: int = 2, **options: Any) -> Request:
        settings = dataclasses.replace(short, **options)
        return Request(model, tokenizer, encoded([0] * min(length, max_length - 1)), settings)

    chunk = FREE_TOKENS
    while chunk <= backend.prefill_chunk():
        yield request(chunk + 1, sampler=Sampler(), key=0)
        chunk *= 4
    yield request(top_logprobs=1)
    if importlib.util.find_spec("llguidance") and can_call_the_host():
        yield request(grammar=Grammar.regex(".*"))

    scored = request()
    scored.job.scores_prompt = True
    yield scored

    if model.vision is not None and model.vision.config.mm_tokens_per_image + 1 < max_length:
        config = model.vision.config
        ids = [config.image_token_index] * config.mm_tokens_per_image + [0]
        pixels = np.zeros((1, 3, config.image_size, config.image_size), np.float32)
        yield Request(model, tokenizer, encoded(ids, pixels), short)
