"""`RowSettings`: a request's settings as compiled code takes them, and the tokens they choose."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jaxslide.core import axes
from jaxslide.ops.sampling import RowSamplers, sample

Process = Callable[
    [Float[Array, " vocab"], Int[Array, " max_length"], Int[Array, ""]], Float[Array, " vocab"]
]
"""From one row's logits, its tokens and their number, to the logits that the sampler gets."""


class RowSettings(struct.PyTreeNode):
    """A pytree of each row's values, which change without a compilation.

    A setting that no row uses is None or empty, and costs nothing.

    Attributes:
        max_new_tokens: Each row's limit.
        min_new_tokens: How many tokens each row has before it may choose a stop token.
        stop_tokens: The ids that end each row, padded with -1.
        top_logprobs: How many of the likeliest tokens each row reports.
        constraints: The handle of each row's `Constraint`, or 0.
        samplers: Each row's sampler and key.
        processes: One function for all rows, or one for each. Only their leaves have no row axis.
        is_prefill_only: Whether no row wants a token.
        max_top_logprobs: The bucket for the largest of `top_logprobs`, or 0.
    """

    max_new_tokens: Int[Array | np.ndarray, " batch"]
    min_new_tokens: Int[Array | np.ndarray, " batch"] | None
    stop_tokens: Int[Array | np.ndarray, "batch stops"]
    top_logprobs: Int[Array | np.ndarray, " batch"] | None
    constraints: Int[Array | np.ndarray, " batch"] | None
    samplers: RowSamplers
    processes: tuple[Process | None, ...]
    is_prefill_only: bool = struct.field(pytree_node=False)
    max_top_logprobs: int = struct.field(pytree_node=False)

    @property
    def is_masked(self) -> bool:
        """Whether tokens may be ruled out before the sampler."""
        masks = (self.min_new_tokens, self.constraints)
        return bool(self.processes) or any(each is not None for each in masks)

    def choose(
        self,
        starts: Int[Array, " batch"],
        logits: Float[Array, "batch time vocab"],
        positions: Int[Array, "batch time"],
        history: Int[Array, "batch capacity"],
        allowed: Bool[Array, "batch time vocab"] | None = None,
    ) -> Int[Array, "batch time"]:
        """The tokens at `positions` of replies that began at `starts`, or `NO_TOKEN`.

        The masks come after `process`, which therefore cannot undo them.
        """
        if self.processes:
            logits = _processed(self.processes, logits, positions, history)
        if self.min_new_tokens is not None:
            is_early = positions < (starts + self.min_new_tokens)[:, None]
            rows, nothing = jnp.arange(len(logits))[:, None], jnp.zeros_like(logits[:, 0], bool)
            places = nothing.at[rows, self.stop_tokens]
            is_stop = places.set(True, mode="drop", wrap_negative_indices=False)
            logits = jnp.where(is_early[:, :, None] & is_stop[:, None], -jnp.inf, logits)
        if allowed is not None:
            logits = jnp.where(allowed, logits, -jnp.inf)
        return sample(self.samplers, logits, positions, history, starts, self.is_masked)


@jax.named_scope("process")
def _processed(
    processes: tuple[Process | None, ...],
    logits: Float[Array, "batch time vocab"],
    positions: Int[Array, "batch time"],
    history: Int[Array, "batch capacity"],
) -> Float[Array, "batch time vocab"]:
    def for_rows(process: Process | None, rows: slice) -> Array:
        if process is None:
            return logits[rows]

        def for_position(logits: Array, tokens: Array, length: Array) -> Array:
            # Guesses lie past the length, and nothing may depend on whether there is a draft.
            context = jnp.where(jnp.arange(len(tokens)) < length, tokens, 0)
            processed = axes.call_back(process, logits, context, length, has_rows=False)
            return _checked(processed, logits)

        for_row = jax.vmap(for_position, in_axes=(0, None, 0))
        return jax.vmap(for_row)(logits[rows], history[rows], positions[rows])

    if len(processes) == 1:
        return for_rows(processes[0], slice(None))
    return jnp.concatenate([for_rows(each, slice(i, i + 1)) for i, each in enumerate(processes)])


def _checked(result: Any, logits: Float[Array, " vocab"]) -> Float[Array, " vocab"]:
    if getattr(result, "shape", None) != logits.shape:
        found = f"shape {list(result.shape)}" if hasattr(result, "shape") else repr(result)[:40]
        raise ValueError(
            f"process returned {found}. It is given one row's logits, tokens and length, and must "
            f"return logits of shape {list(logits.shape)}."
        )
    return jnp.asarray(result, logits.dtype)


def check_process(process: Process, vocab_size: int, max_length: int) -> None:
    """Trace it now, so that a mistake in it is raised before any cache is donated."""
    logits = jax.ShapeDtypeStruct((1, 1, vocab_size), jnp.float32)
    positions, history = (jax.ShapeDtypeStruct((1, n), jnp.int32) for n in (1, max_length))
    jax.eval_shape(_processed, (process,), logits, positions, history)
