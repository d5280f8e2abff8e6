"""From logits to tokens."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Key

from jaxslide.core.buckets import bucket
from jaxslide.core.checks import check_key, is_traced
from jaxslide.core.sampler import GREEDY, Sampler

_BLOCK = 64
_MAX_PAIRWISE = 512


class Chooser(struct.PyTreeNode):
    """A sampler and a key in the form that compiled code takes.

    Values are traced, so new ones compile nothing; an option that is off is None and costs nothing.
    """

    key: Key[Array, ""]
    repetition_penalty: Float[Array, ""] | None
    temperature: Float[Array, ""] | None
    top_k: Int[Array, ""] | None
    top_p: Float[Array, ""] | None
    min_p: Float[Array, ""] | None
    candidates: int | None = struct.field(pytree_node=False)

    @classmethod
    def create(cls, sampler: Sampler | None, key: Array | None) -> "Chooser":
        sampler = GREEDY if sampler is None else sampler
        if not isinstance(sampler, Sampler):
            raise ValueError(f"sampler must be a jaxslide.Sampler or None, not {sampler!r}.")

        def unless(value: Any, neutral: float | None, dtype: Any = np.float32) -> Any:
            if is_traced(value):
                return value.astype(dtype)
            return None if value is None or value == neutral else dtype(value)

        return cls(
            key=_as_threefry(check_key(key)),
            repetition_penalty=unless(sampler.repetition_penalty, 1),
            temperature=unless(sampler.temperature, 0),
            top_k=unless(sampler.top_k and min(sampler.top_k, 2**30), None, np.int32),
            top_p=unless(sampler.top_p, 1),
            min_p=unless(sampler.min_p, 0),
            # The spare candidates hold ties with the k-th, which transformers keeps.
            candidates=sampler.top_k and bucket(sampler.top_k + 1, minimum=128),
        )

    @jax.named_scope("choose")
    def __call__(
        self,
        logits: Float[Array, "batch time vocab"],
        positions: Int[Array, "batch time"],
        history: Int[Array, "batch capacity"],
    ) -> Int[Array, "batch time"]:
        """The tokens at `positions`, given their logits and the ids before them in `history`."""
        if self.repetition_penalty is not None:
            penalty = self.repetition_penalty
            lowered = jnp.where(logits < 0, logits * penalty, logits / penalty)
            logits = jnp.where(_seen(history, positions, logits.shape[-1]), lowered, logits)
        if self.temperature is None:
            return argmax(logits)

        scores, ids = self.filter(logits)
        noise = _gumbel_noise(self.key, positions, ids)
        winners = argmax(scores + jnp.where(self.temperature > 0, noise, 0))
        return jnp.take_along_axis(ids, winners[..., None], axis=-1)[..., 0]

    def filter(
        self, logits: Float[Array, "*rows vocab"]
    ) -> tuple[Float[Array, "*rows candidates"], Int[Array, "*rows candidates"]]:
        """The scores of the candidate tokens, minus infinity where ruled out, and their ids."""
        assert self.temperature is not None
        vocab = logits.shape[-1]
        if self.top_k is None or self.candidates is None:
            ids = jnp.broadcast_to(jnp.arange(vocab), logits.shape)
        else:
            logits, ids = top_k(logits, min(self.candidates, vocab))
            kth = logits[..., jnp.minimum(self.top_k, vocab) - 1, None]
            logits = jnp.where(logits >= kth, logits, -jnp.inf)
        # With the best score at 0, a tiny temperature cannot overflow.
        scores = logits - logits.max(axis=-1, keepdims=True)
        scores /= jnp.where(self.temperature > 0, self.temperature, 1)
        if self.top_p is not None:
            scores = jnp.where(_in_nucleus(jax.nn.softmax(scores), self.top_p), scores, -jnp.inf)
        if self.min_p is not None:
            scores = jnp.where(scores >= jnp.log(self.min_p), scores, -jnp.inf)
        return scores, ids


def _as_threefry(key: Array) -> Key[Array, ""]:
    """Other generators draw differently under `vmap`."""
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")


def argmax(scores: Float[Array, "*rows vocab"]) -> Int[Array, "*rows"]:
    return jnp.argmax(scores, axis=-1).astype(jnp.int32)


def top_k(
    logits: Float[Array, "*rows vocab"], k: int
) -> tuple[Float[Array, "*rows k"], Int[Array, "*rows k"]]:
    """`lax.top_k`, which on a TPU would sort the whole vocabulary.

    The k best logits lie in the k blocks with the best maxima, so only those are searched.
    """
    *rows, vocab = logits.shape
    if vocab <= 4 * k * _BLOCK:
        return lax.top_k(logits, k)
    widths = [(0, 0)] * len(rows) + [(0, -vocab % _BLOCK)]
    blocks = jnp.pad(logits, widths, constant_values=-jnp.inf).reshape(*rows, -1, _BLOCK)
    best = jnp.sort(lax.top_k(blocks.max(axis=-1), k)[1])  # in order, so that ties fall as usual
    kept = jnp.take_along_axis(blocks, best[..., None], axis=-2, mode="clip")
    values, places = lax.top_k(kept.reshape(*rows, -1), k)
    return values, jnp.take_along_axis(best, places // _BLOCK, axis=-1) * _BLOCK + places % _BLOCK


def log_probability(
    logits: Float[Array, "*rows vocab"], tokens: Int[Array, "*rows"]
) -> Float[Array, "*rows"]:
    chosen = jnp.take_along_axis(logits, tokens[..., None], axis=-1, mode="clip")[..., 0]
    return chosen - jax.nn.logsumexp(logits, axis=-1)


def _seen(
    history: Int[Array, "batch capacity"], positions: Int[Array, "batch time"], vocab: int
) -> Bool[Array, "batch time vocab"]:
    """Whether each id occurs in `history` before each position."""
    capacity = history.shape[1]

    def first_occurrences(ids: Array) -> Array:
        never = jnp.full(vocab, jnp.iinfo(jnp.int32).max)
        return never.at[ids].min(jnp.arange(capacity), mode="drop")

    return jax.vmap(first_occurrences)(history)[:, None, :] < positions[:, :, None]


def _in_nucleus(
    probabilities: Float[Array, "*rows vocab"], top_p: Float[Array, ""]
) -> Bool[Array, "*rows vocab"]:
    """The likeliest tokens that make up `top_p`, found without sorting the vocabulary.

    A token is among them if the likelier ones fall short of `top_p`. top-k's few candidates are
    compared pair by pair, in one kernel. For a whole vocabulary the cut-off is built one bit at a
    time, since positive floats order as their bits do.
    """
    if probabilities.shape[-1] <= _MAX_PAIRWISE:
        others, own = probabilities[..., None, :], probabilities[..., None]
        return jnp.where(others > own, others, 0).sum(axis=-1) < top_p
    bits = lax.bitcast_convert_type(probabilities, jnp.int32)

    def try_bit(i: Array, cutoff: Array) -> Array:
        raised = cutoff | (1 << (29 - i)).astype(jnp.int32)
        mass = jnp.where(bits >= raised, probabilities, 0).sum(axis=-1, keepdims=True)
        return jnp.where(mass >= top_p, raised, cutoff)

    return bits >= lax.fori_loop(0, 30, try_bit, jnp.zeros_like(bits[..., :1]))


def _gumbel_noise(
    key: Key[Array, ""],
    positions: Int[Array, "batch time"],
    ids: Int[Array, "batch time candidates"],
) -> Float[Array, "batch time candidates"]:
    """Noise that depends on the key, the row, the position and the token id, and nothing else.

    That is why neither a draft, nor streaming, nor a bucket can change the text.
    """

    @partial(jnp.vectorize, signature="(),(),(n)->(n)")
    def noise(row: Array, position: Array, ids: Array) -> Array:
        here = jax.random.fold_in(jax.random.fold_in(key, row), position)
        keys = jax.vmap(partial(jax.random.fold_in, here))(ids)
        return jax.vmap(partial(jax.random.gumbel, dtype=jnp.float32, mode="high"))(keys)

    return noise(jnp.arange(len(positions))[:, None], positions, ids)
