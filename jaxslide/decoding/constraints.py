"""What a caller can put between the logits and the sampler: a constraint, or a `process`.

A constraint is a mask that only the host can work out, such as a grammar's. The loop asks for all
of a step's masks in one callback, after the draft has guessed. Compiled code names a constraint by
a number, so a new one compiles nothing. A `process` is a pure function, and is compiled in.
"""

import abc
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jaxtyping import Array, Bool, Float, Int, UInt8

from jaxslide.core import axes, ring

_HANDLES = itertools.count(1)
_ALIVE: weakref.WeakValueDictionary[int, "Constraint"] = weakref.WeakValueDictionary()


def can_call_the_host() -> bool:
    """JAX hands a callback its arguments on a CPU device, which `JAX_PLATFORMS` can leave out."""
    try:
        return bool(jax.local_devices(backend="cpu"))
    except RuntimeError:
        return False


class Constraint(abc.ABC):
    """Follows one reply. Whoever runs the loop must keep it alive until the reply ends."""

    def __init__(self) -> None:
        if not can_call_the_host():
            raise ValueError(
                "A grammar runs on the host, and JAX was started without its CPU back end. Start "
                "again with cpu at the end of JAX_PLATFORMS, as in JAX_PLATFORMS=tpu,cpu."
            )
        self.handle = next(_HANDLES)
        self._num_taken = 0
        _ALIVE[self.handle] = self

    @abc.abstractmethod
    def take(self, tokens: list[int]) -> None:
        """The reply has grown by `tokens`."""

    @abc.abstractmethod
    def masks(self, guesses: list[int]) -> list[UInt8[np.ndarray, " bytes"]]:
        """The tokens that may come next, and after each guess, up to one that is not allowed.

        Each mask has a bit for every id, the lowest first.
        """

    def catch_up(self, length: int, latest: list[int]) -> None:
        """The reply now has `length` tokens, and ends in `latest`, which has all the new ones."""
        self.take(latest[len(latest) - (length - self._num_taken) :])
        self._num_taken = length


@jax.named_scope("constrain")
def allowed_tokens(
    handles: Int[Array, " batch"],
    history: Int[Array, "batch capacity"],
    pending: Int[Array, " batch"],
    starts: Int[Array, " batch"],
    counts: Int[Array, " batch"],
    width: int,
    vocab_size: int,
) -> Bool[Array, "batch width vocab"]:
    """Which tokens may follow each row's pending token, and each of the `counts` guesses after it.

    A step keeps `width` tokens at most, so the host needs no more than those and the guesses.
    """
    nearby = ring.read(jnp.pad(history, ((0, 0), (width - 1, 0))), pending, 2 * width - 1)
    shape = (len(handles), width, -(-vocab_size // 8))

    def on_host(rows: Int[Array, "batch columns"]) -> np.ndarray:
        masks = np.zeros(shape, np.uint8)
        for row, (handle, length, count, *tokens) in enumerate(np.asarray(rows).tolist()):
            if not handle:
                masks[row] = 0xFF
            elif constraint := _ALIVE.get(handle):  # else its reply was abandoned, and now ends
                constraint.catch_up(length, tokens[:width])
                for index, mask in enumerate(constraint.masks(tokens[width : width + count])):
                    masks[row, index] = mask[: shape[2]]
        return masks

    # One array, since each argument of a callback costs as much as working out a mask.
    rows = jnp.column_stack([handles, pending + 1 - starts, counts, nearby])
    masks = io_callback(on_host, jax.ShapeDtypeStruct(shape, jnp.uint8), rows)
    return jnp.unpackbits(masks, axis=-1, count=vocab_size, bitorder="little").astype(bool)


Process = Callable[
    [Float[Array, " vocab"], Int[Array, " max_length"], Int[Array, ""]], Float[Array, " vocab"]
]
"""From one row's logits, its tokens and their number, to the logits that the sampler gets."""


@jax.named_scope("process")
def apply_processes(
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
    jax.eval_shape(apply_processes, (process,), logits, positions, history)
