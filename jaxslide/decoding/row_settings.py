"""`RowSettings`: the settings of a request, in the form that compiled code takes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Int, Key, Shaped

from jaxslide.core.buckets import bucket
from jaxslide.core.checks import as_array
from jaxslide.core.sampler import OPTIONS, Sampler, options_in_use

NO_LIMIT = 2**30  # more than any count of tokens, and still an int32 with a length added
_FEWEST_CANDIDATES = 128  # so that every usual top_k shares one program


class RowSettings(struct.PyTreeNode):
    """A pytree in which every leaf has a row axis. New values in it compile nothing.

    Attributes:
        max_new_tokens: Each row's limit.
        stop_tokens: The ids that end each row, padded with -1.
        sampler: Each row's value of each `Sampler` option. An option that no row uses is left
            out, and costs nothing.
        key: Each row's own key, or None if every row is greedy.
        num_candidates: How many of its likeliest tokens a row looks at for `top_k`.
        max_candidates: The most that any row looks at, or None if no row has `top_k`.
        samples_whole_vocabulary: Whether some row samples without `top_k`.
        is_prefill_only: Whether no row wants a token.
    """

    max_new_tokens: Int[Array | np.ndarray, " batch"]
    stop_tokens: Int[Array | np.ndarray, "batch stops"]
    sampler: dict[str, Shaped[Array | np.ndarray, " batch"]]
    key: Key[Array, " batch"] | None
    num_candidates: Int[Array | np.ndarray, " batch"]
    max_candidates: int | None = struct.field(pytree_node=False)
    samples_whole_vocabulary: bool = struct.field(pytree_node=False)
    is_prefill_only: bool = struct.field(pytree_node=False)

    @classmethod
    def create(
        cls,
        batch_size: int,
        max_new_tokens: Sequence[int],
        stop_tokens: Int[Array | np.ndarray, "rows stops"],
        samplers: Sequence[Sampler],
        key: Key[Array, "..."],
    ) -> "RowSettings":
        """Each argument has been checked, and has one value for all rows or one for each."""

        def for_each_row(values: Any) -> Any:
            return as_array(values).astype(np.int32).repeat(batch_size // len(values), axis=0)

        in_use = [options_in_use(sampler) for sampler in samplers]
        sampling_rows = [options for options in in_use if "temperature" in options]
        top_ks = [options.get("top_k", 0) for options in in_use]
        # The spare candidates hold tokens that tie with the k-th, which transformers keeps.
        num_candidates = [min(bucket(k + 1, _FEWEST_CANDIDATES), NO_LIMIT) for k in top_ks]
        return cls(
            max_new_tokens=for_each_row([min(count, NO_LIMIT) for count in max_new_tokens]),
            stop_tokens=for_each_row(stop_tokens),
            sampler=_stack_options(in_use, batch_size),
            key=_row_keys(key, batch_size) if sampling_rows else None,
            num_candidates=for_each_row(num_candidates),
            max_candidates=max(num_candidates) if any(top_ks) else None,
            samples_whole_vocabulary=any("top_k" not in options for options in sampling_rows),
            is_prefill_only=not any(max_new_tokens),
        )


def _stack_options(in_use: list[dict[str, Any]], batch_size: int) -> dict[str, Any]:
    stacked = {}
    for name, option in OPTIONS.items():
        if any(name in options for options in in_use):
            values = [as_array(options.get(name, option.off)).reshape(()) for options in in_use]
            column = as_array(values)
            if option.off.dtype == np.int32:
                column = column.clip(max=NO_LIMIT)
            stacked[name] = column.astype(option.off.dtype).repeat(batch_size // len(column))
    return stacked


@partial(jax.jit, static_argnames="batch_size")
def _row_keys(key: Key[Array, "..."], batch_size: int) -> Key[Array, " batch"]:
    """One key is folded with each row's index. A row with its own key is row 0, as it is alone."""
    if key.ndim == 0:
        return jax.vmap(partial(jax.random.fold_in, _as_threefry(key)))(jnp.arange(batch_size))
    return jax.lax.map(lambda own: jax.random.fold_in(_as_threefry(own), 0), key)


def _as_threefry(key: Key[Array, ""]) -> Key[Array, ""]:
    """Under `vmap`, JAX's other generators draw numbers that depend on the rest of the batch."""
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")
