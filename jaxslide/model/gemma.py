"""The model as a value: an immutable pytree whose leaves are its weights."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PyTree

from jaxslide.core import ring
from jaxslide.core.arrays import check_count
from jaxslide.core.config import Config
from jaxslide.core.sampling import GREEDY, Sampler, check_key
from jaxslide.model import backend, lora
from jaxslide.model.attention import KV
from jaxslide.model.cache import (
    KVCache,
    allocate,
    append,
    check_compatible,
    check_max_length,
    ring_size_for,
)
from jaxslide.model.inputs import Ids, Padded, admit, as_padded
from jaxslide.model.layers import Decoder


class Gemma(struct.PyTreeNode):
    """Gemma 3. Get one from `jaxslide.load`, and pass it through `jit` and `grad` like any pytree.

    Attributes:
        params: The weights, in nested dicts with Hugging Face's names.
        config: The architecture.
        stop_tokens: The ids at which the checkpoint ends a reply.
        sampler: The sampler that the checkpoint recommends.
        adapter: LoRA weights that act beside `params`, if any.
    """

    params: PyTree = struct.field(repr=False)
    config: Config = struct.field(pytree_node=False)
    stop_tokens: tuple[int, ...] = struct.field(pytree_node=False, default=())
    sampler: Sampler = struct.field(pytree_node=False, default=GREEDY)
    adapter: lora.Adapter | None = None

    @classmethod
    def random(cls, config: Config, key: Array, *, dtype: DTypeLike | None = None) -> "Gemma":
        """An untrained model."""
        return cls(_initialize(config, resolve_dtype(dtype), key), config)

    @property
    def dtype(self) -> jnp.dtype:
        return self.params["norm"]["weight"].dtype

    def with_lora(
        self, rank: int = 8, *, alpha: float | None = None, key: Array | None = None
    ) -> "Gemma":
        """The same model with a fresh adapter on all seven projections; `alpha` is 2 x `rank`."""
        if self.adapter is not None:
            raise ValueError("This model has an adapter already. Train it on, or use .merged().")
        rank = check_count("rank", rank, 1)
        if alpha is not None and not alpha > 0:
            raise ValueError(f"alpha must be above 0, not {alpha}.")
        adapter = lora.Adapter.create(self.params, rank, float(alpha or 2 * rank), check_key(key))
        return self.replace(adapter=adapter)

    def merged(self) -> "Gemma":
        """The same model with its adapter added into the weights, rounded to their dtype."""
        if self.adapter is None:
            return self
        weights = flatten_dict(self.params)
        for path, factors in self.adapter.factors().items():
            weights[(*path, "weight")] = lora.merge(weights[(*path, "weight")], *factors)
        return self.replace(params=unflatten_dict(weights), adapter=None)

    def init_cache(
        self, batch_size: int = 1, max_length: int | None = None, *, max_rewind: int = 8
    ) -> KVCache:
        """An empty cache.

        Args:
            batch_size: How many rows.
            max_length: How many tokens a row can hold; None is 4,096 or the model's limit.
            max_rewind: How far a row can always rewind. Each local layer grows by as many slots.
        """
        if max_length is None:
            max_length = min(4096, self.config.max_position_embeddings)
        return allocate(
            self.config,
            self.dtype,
            check_count("batch_size", batch_size, 1),
            check_max_length(self.config, max_length),
            ring_size_for(self.config, check_count("max_rewind", max_rewind, 0)),
        )

    def __call__(
        self, tokens: Ids, cache: KVCache | None = None, *, mask: Ids | None = None
    ) -> tuple[Float[Array, "batch time vocab"], Any]:
        """The float32 logits after each token, and a new cache that holds the tokens too.

        Args:
            tokens: Ids of shape [batch, time], which continue `cache`.
            cache: What came before; it stays valid. Without one, the second result is None.
            mask: False on padding, which may be anywhere. Padding's logits are 0.
        """
        padded = as_padded(tokens, mask, self.config.vocab_size)
        if not padded.ids.size:
            raise ValueError("There are no tokens to read: time must be at least 1.")
        if cache is None:
            check_max_length(self.config, padded.ids.shape[1])
        else:
            check_compatible(cache, self.config, self.dtype)
            cache = admit(cache, padded)
        return _call(self, padded, cache)


@jax.jit
def _call(model: Gemma, tokens: Padded, cache: KVCache | None) -> tuple[Array, KVCache | None]:
    ids = tokens.packed()
    hidden, chunks = forward(model, ids, cache)
    valid = tokens.in_vocabulary(model.config.vocab_size)
    if cache is not None:
        valid = cache.valid
        counts = jnp.where(valid, tokens.counts, 0)
        cache = cache.replace(tokens=ring.write(cache.tokens, ids, cache.lengths, counts))
        cache = append(cache, chunks, counts)
    ranks = jnp.cumsum(tokens.mask, axis=1) - 1
    hidden = jnp.take_along_axis(hidden, ranks[:, :, None], axis=1, mode="clip")
    logits = to_logits(model, jnp.where(tokens.mask[:, :, None], hidden, 0))
    return jnp.where(valid[:, None, None], logits, jnp.nan), cache


def forward(
    model: Gemma, tokens: Int[Array, "batch time"], cache: KVCache | None, *, remat: bool = False
) -> tuple[Float[Array, "batch time hidden"], tuple[KV, ...]]:
    """The hidden states, keys and values of tokens that follow `cache`, which is only read.

    The caller then decides how many of them to `append`.
    """
    decoder = _bind(model, remat)
    x = decoder.embed(tokens, model.dtype)
    if cache is None:
        return decoder(x, [None] * model.config.num_hidden_layers, jnp.zeros(len(x), jnp.int32))
    return decoder(x, cache.layers, cache.lengths)


@jax.named_scope("head")
def to_logits(model: Gemma, hidden: Float[Array, "*rows hidden"]) -> Float[Array, "*rows vocab"]:
    return _bind(model).logits(hidden)


def _bind(model: Gemma, remat: bool = False) -> Decoder:
    adapted = {} if model.adapter is None else model.adapter.variables()
    return Decoder(model.config, remat).bind({"params": model.params, "lora": adapted})


@functools.partial(jax.jit, static_argnums=(0, 1))
def _initialize(config: Config, dtype: jnp.dtype, key: Array) -> PyTree:
    def touch_every_weight(decoder: Decoder) -> None:
        x = decoder.embed(jnp.zeros((1, 1), jnp.int32), dtype)
        hidden, _ = decoder(x, [None] * config.num_hidden_layers, jnp.zeros(1, jnp.int32))
        decoder.logits(hidden)

    params = Decoder(config).init(key, method=touch_every_weight)["params"]
    return jax.tree.map(lambda weight: weight.astype(dtype), params)


@functools.cache
def abstract_params(config: Config, dtype: jnp.dtype) -> PyTree:
    """The shape and dtype of every weight, without allocating any."""
    # All layers have the same weights, and tracing one is quicker than tracing 62.
    shallow = dataclasses.replace(config, layer_types=config.layer_types[:1])
    shapes = jax.eval_shape(lambda: _initialize(shallow, dtype, jax.random.key(0)))
    return shapes | {f"layers_{i}": shapes["layers_0"] for i in range(config.num_hidden_layers)}


def resolve_dtype(dtype: DTypeLike | None) -> jnp.dtype:
    if dtype is None:
        return backend.default_dtype()
    try:
        resolved = jnp.dtype(dtype)
    except TypeError:
        resolved = None
    if resolved is not None and resolved.name in ("float32", "bfloat16"):
        return resolved
    if resolved is not None and resolved.name == "float16":
        raise ValueError(
            "Gemma 3's activations overflow float16. Use bfloat16, which takes the same memory, "
            "or float32."
        )
    raise ValueError(f"dtype must be 'float32' or 'bfloat16', not {dtype!r}.")
