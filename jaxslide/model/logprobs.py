"""The log-probabilities of given tokens, without ever holding the logits of a whole sequence.

`score` and the training losses are both built on `read_targets`, which runs the layers, and
`at_targets`, which makes the logits of a chunk of the targets at a time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped

from jaxslide.core import axes
from jaxslide.core.buckets import pad_axis, round_up
from jaxslide.core.sharding import constrain
from jaxslide.model.cache import KVCache
from jaxslide.model.gemma import Gemma, forward, to_logits
from jaxslide.model.prompt import Prompt, pack
from jaxslide.ops.backend import or_zeros
from jaxslide.ops.sampling import argmax, log_probability

LOGIT_ROWS = 256  # tokens whose logits exist at once: 256 MiB with Gemma's vocabulary

Measure = Callable[[Float[Array, "batch time vocab"], Array], Float[Array, "batch time"]]
"""From the logits before some targets, and what else is given for each, to a number for each."""


class Scores(struct.PyTreeNode):
    """What `score` returns with `details=True`. All are zero past the end of a continuation.

    Attributes:
        logprobs: The log-probability of each token.
        is_greedy: Whether it is the token that greedy decoding would choose there.
        entropy: That of the model's distribution there, in nats.
    """

    logprobs: Float[Array, "batch time"]
    is_greedy: Bool[Array, "batch time"]
    entropy: Float[Array, "batch time"]


class Head(NamedTuple):
    """Just the part of a model that makes logits, and what to divide each row's by, if anything."""

    model: Gemma
    temperature: Float[Array | np.ndarray, " batch"] | None = None

    @classmethod
    def of(cls, model: Gemma, temperature: Array | np.ndarray | None = None) -> "Head":
        name = "embed_tokens" if model.config.tie_word_embeddings else "lm_head"
        params = {key: model.params[key] for key in (name, "norm")}  # the norm gives the dtype
        adapter = None if model.adapter is None else model.adapter.for_table(name)
        return cls(
            model.replace(params=params, adapter=adapter, vision=None, hooks=()), temperature
        )

    def logits(self, hidden: Float[Array, "batch time hidden"]) -> Float[Array, "batch time vocab"]:
        logits = to_logits(self.model, hidden)
        return logits if self.temperature is None else logits / self.temperature[:, None, None]


class TargetStates(NamedTuple):
    """A model's final hidden states for some rows, and where the targets are among them.

    Attributes:
        ids: The rows, with their padding moved to the end.
        hidden: The last norm's output at each of those.
        places: Each row's targets as indices into `ids`, then zeros. So the target `ids[place]` is
            predicted from `hidden[place - 1]`, and a row has `(places > 0).sum()` targets.
        valid: False for a row that failed a check under a trace. Its results must be NaN.
    """

    ids: Int[Array, "batch time"]
    hidden: Float[Array, "batch time hidden"]
    places: Int[Array, "batch time"]
    valid: Bool[Array | np.ndarray, " batch"]


def read_targets(
    model: Gemma,
    rows: Prompt,
    targets: Bool[Array, "batch time"],
    cache: KVCache | None = None,
    remat: bool = True,
) -> TargetStates:
    """Run the layers. With the targets at the front, the head can skip every later chunk."""
    ids = rows.packed_ids()
    images = rows.placed_images()
    hidden = forward(model, ids, cache, images, origins=rows.origins(), remat=remat).hidden
    packed_places = jnp.cumsum(rows.mask, axis=1) - 1
    places = pack(packed_places, targets & rows.mask & rows.follows_a_token())
    valid = rows.valid if cache is None else rows.valid & cache.valid
    return TargetStates(ids, hidden, places, valid)


@partial(axes.jit, static_argnames=("remat", "details"))
def score_targets(
    model: Gemma,
    rows: Prompt,
    targets: Bool[Array, "batch time"],
    cache: KVCache | None = None,
    remat: bool = True,
    details: bool = False,
    temperature: Float[Array, " batch"] | None = None,
) -> Any:
    """The targets' log-probabilities, or their `Scores`, at the front of each row, then zeros."""
    states = read_targets(model, rows, targets, cache, remat)
    head = Head.of(model, temperature)
    if details:
        return _map_chunks(_describe_if, head, states, None)
    return at_targets(head, states, jax.tree_util.Partial(log_probability))


def at_targets(
    head: Head,
    states: TargetStates,
    measure: Measure,
    given: Shaped[Array, "batch time ..."] | None = None,
) -> Float[Array, "batch time"]:
    """`measure(logits, given)` before each target, at the front of each row, then zeros.

    `measure` is a pytree, such as a `Partial`, and `given` is laid out like `states.hidden`.
    Without it, the targets themselves are given. Neither takes a gradient.
    """
    return _map_chunks(partial(_measure_if, measure), head, states, given)


def _map_chunks(
    function: Callable[..., PyTree], head: Head, states: TargetStates, given: Array | None
) -> PyTree:
    """Apply `function(needed, given, head, hidden)` to a few of each row's targets at a time."""
    batch, time = states.ids.shape
    chunk = min(max(LOGIT_ROWS // batch, 1), time)
    places = pad_axis(states.places, round_up(time, chunk), axis=1)

    def of_chunk(places: Array) -> PyTree:
        def before(x: Array) -> Array:
            index = (places - 1).reshape(places.shape + (1,) * (x.ndim - 2))
            return jnp.take_along_axis(x, index, axis=1, mode="clip")

        these = jnp.take_along_axis(states.ids, places, 1) if given is None else before(given)
        results = function(places.any(), these, head, before(states.hidden))
        return jax.tree.map(lambda x: jnp.where(places > 0, x, jnp.zeros_like(x)), results)

    def in_rows(chunks: Array) -> Array:
        x = chunks.swapaxes(0, 1).reshape(batch, -1)[:, :time]
        return jnp.where(states.valid[:, None], x, False if x.dtype == bool else jnp.nan)

    results = lax.map(of_chunk, places.reshape(batch, -1, chunk).swapaxes(0, 1))
    return constrain(jax.tree.map(in_rows, results), head.model.mesh)


@jax.checkpoint
def _describe_if(needed: Bool[Array, ""], tokens: Array, head: Head, hidden: Array) -> Scores:
    """The `Scores` of `tokens` if they are `needed`, or else zeros."""

    def describe() -> Scores:
        logits = head.logits(hidden)
        logprobs = jax.nn.log_softmax(logits)
        entropy = -(jnp.exp(logprobs) * logprobs).sum(axis=-1)
        return Scores(log_probability(logits, tokens), argmax(logits) == tokens, entropy)

    return or_zeros(needed, describe)


@jax.custom_vjp
def _measure_if(
    measure: Measure, needed: Bool[Array, ""], given: Array, head: Head, hidden: Array
) -> Array:
    """The measure if it is `needed`, or else zeros. No logits are kept for the backward pass."""
    return or_zeros(needed, lambda: measure(head.logits(hidden), given))


def _measure_with_slopes(
    measure: Measure, needed: Array, given: Array, head: Head, hidden: Array
) -> tuple:
    """Each result depends on one hidden state, so its gradient is taken while the logits exist."""

    def both() -> tuple[Array, Array]:
        results, pull_back = jax.vjp(lambda hidden: measure(head.logits(hidden), given), hidden)
        return results, pull_back(jnp.ones_like(results))[0]

    results, slopes = or_zeros(needed, both)
    return results, (measure, needed, given, head, hidden, slopes)


def _pull_back_if(saved: tuple, cotangent: Array) -> tuple:
    # JAX's own derivative of a `cond` would copy the head's weights from one branch to the next.
    # This makes the logits again, and the compiler drops it if the head is frozen, as under LoRA.
    measure, needed, given, head, hidden, slopes = saved
    (for_head,) = lax.cond(
        needed,
        lambda: jax.vjp(lambda head: measure(head.logits(hidden), given), head)[1](cotangent),
        lambda: jax.tree.map(jax.custom_derivatives.zero_from_primal, (head,)),
    )
    return None, None, None, for_head, cotangent[..., None] * slopes


_measure_if.defvjp(_measure_with_slopes, _pull_back_if)
