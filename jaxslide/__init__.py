"""Gemma 3 and Gemma 4 in pure-functional JAX, exact at any length."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxslide._api import *

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "CacheError",
    "Chat",
    "CheckpointError",
    "Config",
    "Engine",
    "FinishReason",
    "Gemma",
    "Generation",
    "Grammar",
    "KVCache",
    "LookupDraft",
    "ModelDraft",
    "Reply",
    "Sampler",
    "TrainState",
    "activations",
    "complete",
    "distill_loss",
    "dpo_loss",
    "encode",
    "encode_with_images",
    "finetune",
    "generate",
    "load",
    "load_cache",
    "load_draft",
    "load_state",
    "load_tokenizer",
    "loss",
    "make_batch",
    "save",
    "save_cache",
    "save_state",
    "score",
    "stream",
    "train_step",
]


def __getattr__(name: str) -> Any:
    # Names load on first use, so that `jaxslide --help` need not import JAX.
    if name not in __all__:
        raise AttributeError(f"module 'jaxslide' has no attribute {name!r}")
    return getattr(importlib.import_module("jaxslide._api"), name)


def __dir__() -> list[str]:
    return __all__
