"""`activations`: what a model computes on the way to its logits."""

from collections.abc import Iterable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxslide.core import axes
from jaxslide.core.checks import as_array, known_max
from jaxslide.core.errors import when_out_of_memory
from jaxslide.model.cache import KVCache, check_max_length
from jaxslide.model.gemma import Gemma, check_compatible, forward
from jaxslide.model.hooks import ATTENTION, Captured, match_sites
from jaxslide.model.prompt import Ids, Prompt, unpack
from jaxslide.model.sequences import read_rows
from jaxslide.model.vision import Pixels, RowPixels


@when_out_of_memory("Ask for fewer sites, or give fewer or shorter rows.")
@axes.on_any_mesh
def activations(
    model: Gemma,
    tokens: Ids,
    sites: str | Iterable[str],
    mask: Ids | None = None,
    cache: KVCache | None = None,
    *,
    images: Pixels | RowPixels | None = None,
    segments: Ids | None = None,
) -> dict[str, Float[Array, "batch ..."]]:
    """The float32 activations at `sites`, after any hooks there. Works under `jit` and `grad`.

    Each is [batch, time, width], with zeros on padding. The probabilities of attention are
    [batch, heads, time, keys], where the keys are the cache's positions and then `tokens`.

    Args:
        model: The model.
        tokens: Ids of shape [batch, time], or one list of ids for each row.
        sites: Names such as "layers.3.residual", or patterns such as "layers.*.mlp_out".
        mask: False on padding.
        cache: What came before; it is only read.
        images: Preprocessed pixels for each run of image tokens, in order of appearance, or padded
            for each row as in a `Batch`.
        segments: For packed rows, as in a `Batch`. They cannot follow a cache.
    """
    wanted = match_sites(model.config, [sites] if isinstance(sites, str) else sites)
    prompt = read_rows(model, tokens, mask, images, segments)
    if not prompt.width:
        raise ValueError("There are no tokens to read: time must be at least 1.")
    check_max_length(model.config, prompt.width)
    num_cached = 0
    if cache is not None:
        if segments is not None:
            raise ValueError("Each segment begins at position 0, so segments take no cache.")
        check_compatible(cache, model)
        if cache.batch_size != prompt.batch_size:
            raise ValueError(
                f"The cache has {cache.batch_size} rows and the tokens have {prompt.batch_size}. "
                "cache.take forks or drops rows."
            )
        check_max_length(model.config, known_max(as_array(cache.lengths) + prompt.lengths, 1))
        num_cached = known_max(cache.lengths, default=cache.max_length)

    captured = _capture(model, prompt, cache, wanted)
    lengths = jnp.zeros(prompt.batch_size, jnp.int32) if cache is None else cache.lengths
    for site in wanted:
        if site.endswith(ATTENTION):
            captured[site] = _by_position(captured[site], prompt.mask, lengths, num_cached)
    return {site: captured[site] for site in wanted}  # `jit` has sorted them by name


@partial(axes.jit, static_argnames="wanted")
def _capture(
    model: Gemma, prompt: Prompt, cache: KVCache | None, wanted: tuple[str, ...]
) -> Captured:
    """Nothing else is returned, so the compiler drops every layer after the last of the sites."""
    inputs = (prompt.packed_ids(), cache, prompt.placed_images(), wanted)
    captured = forward(model, *inputs, origins=prompt.origins(), remat=True).captured
    valid = prompt.valid if cache is None else prompt.valid & cache.valid

    def as_given(x: Array) -> Array:
        return jax.vmap(jnp.where, (0, 0, None))(valid, unpack(x, prompt.mask), jnp.nan)

    return jax.tree.map(as_given, captured)


@partial(axes.jit, static_argnames="num_cached")
def _by_position(
    probabilities: Float[Array, "batch time heads slots_then_chunk"],
    mask: Bool[Array, "batch time"],
    lengths: Int[Array, " batch"],
    num_cached: int,
) -> Float[Array, "batch heads time keys"]:
    """Order the keys as the caller knows them: the cache's by position, and the new by `mask`."""
    by_key = jnp.moveaxis(probabilities, 3, 1)
    capacity = by_key.shape[1] - mask.shape[1]
    keys = unpack(by_key[:, capacity:], mask)
    if num_cached:
        positions = jnp.arange(num_cached)
        is_held = (positions < lengths[:, None]) & (positions >= lengths[:, None] - capacity)
        cached = jnp.where(is_held[:, :, None, None], by_key[:, positions % capacity], 0)
        keys = jnp.concatenate([cached, keys], axis=1)
    return keys.transpose(0, 3, 2, 1)
