"""Whether generation through the rings agrees, on this device, with one pass that has no cache."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxslide.bench.variants import Variant, random_model
from jaxslide.core.config import GLOBAL, LOCAL, Config, shares_keys
from jaxslide.decoding.drafts import LookupDraft
from jaxslide.decoding.generate import generate
from jaxslide.decoding.score import score
from jaxslide.model.cache import KVCache
from jaxslide.model.gemma import Gemma

_NEW_TOKENS = 48
_WINDOW = 16


class Check(NamedTuple):
    """The mean difference in log-probability over the generated tokens, and the most allowed."""

    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance  # False for NaN


def check_probe(config: Config, variant: Variant, mesh: Mesh | None) -> Check:
    """Check a small model with the attention heads of `config`, on rows of unequal length.

    Its window is so short that one wrong key changes the result by more than rounding can.
    """
    sharing = (LOCAL, GLOBAL) if shares_keys(config) else ()
    small = dataclasses.replace(
        config,
        vocab_size=512,
        hidden_size=256,
        intermediate_size=256,
        moe_intermediate_size=min(config.moe_intermediate_size, 64),
        layer_types=(LOCAL, GLOBAL, LOCAL, *sharing),
        num_kv_shared_layers=len(sharing),
        sliding_window=_WINDOW,
        max_position_embeddings=4096,
        tie_word_embeddings=False,  # or the model would only repeat its last token
    )
    model = random_model(small, variant, mesh)
    sharper = {"weight": model.params["norm"]["weight"] + 9}  # logits spread as in a trained model
    model = model.replace(params=model.params | {"norm": sharper})
    cache = model.init_cache(2, 2600, quantize=variant.quantize_cache)
    # The long row crosses chunks of prefill and blocks of keys. The short one wraps as it decodes.
    return check(model, variant, cache, [2030, 5], LookupDraft(min_match=1))


def check(
    model: Gemma,
    variant: Variant,
    cache: KVCache,
    prompt_lengths: Sequence[int],
    draft: LookupDraft | None = None,
) -> Check:
    """Generate after random prompts, and score the result with portable attention and no cache."""
    rng = np.random.default_rng(0)
    prompts = [rng.integers(model.config.vocab_size, size=length) for length in prompt_lengths]
    count = min(_NEW_TOKENS, cache.max_length - max(prompt_lengths))
    out = generate(
        model, prompts, max_new_tokens=count, cache=cache, donate=True, stop_tokens=(), draft=draft
    )
    expected = score(model.replace(attention="portable"), prompts, out.tokens)
    error = np.abs(jax.device_get(out.logprobs) - jax.device_get(expected)).mean()
    is_exact = variant.precision == Variant("float32")
    return Check(float(error), 2e-4 if is_exact else 0.1)
