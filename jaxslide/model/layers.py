"""Gemma 3's text decoder in Flax Linen, with Hugging Face's parameter names.

Weights and the inputs of products have the model's dtype. All else, the residual stream included,
is float32.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PyTree

from jaxslide.core.config import Config, LayerConfig, layer_configs
from jaxslide.core.sharding import by_rows
from jaxslide.model.hooks import ATTENTION, Captured, Sites
from jaxslide.ops.attention import attention_probabilities
from jaxslide.ops.functions import cos_and_sin
from jaxslide.ops.kernels import Attend
from jaxslide.ops.kv import KV, Positions
from jaxslide.ops.products import look_up, project
from jaxslide.ops.remat import recomputed

_normal = nn.initializers.normal(0.02)


class Linear(nn.Module):
    """A matrix of floats, or of integers with a `scale`. LoRA acts beside it."""

    inputs: int
    outputs: int
    dtype: jnp.dtype

    def setup(self) -> None:
        self.scale: Array | None = self.get_variable("params", "scale")
        if self.scale is None:
            self.weight = self.param("weight", _normal, (self.outputs, self.inputs))
        else:
            self.weight = self.get_variable("params", "weight")

    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
        dtype = self.weight.dtype if self.scale is None else self.dtype
        y = project(x, self.weight, dtype, self.scale)
        if self.has_variable("lora", "factors"):
            a, b = self.variables["lora"]["factors"]
            y += project(project(x, a, dtype), b, dtype)
        return y

    def rows(self, ids: Int[Array, "*rows"]) -> Float[Array, "*rows inputs"]:
        return look_up(self.weight, self.scale, ids)


class RMSNorm(nn.Module):
    eps: float

    @nn.compact
    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        weight = self.param("weight", nn.initializers.zeros, x.shape[-1:])
        x = x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.eps)
        return x * (1 + weight.astype(jnp.float32))


def rotate(
    x: Float[Array, "batch time heads head_dim"],
    positions: Int[Array, "batch time"],
    base: float,
    scaling: float,
    mesh: Mesh | None = None,
) -> Float[Array, "batch time heads head_dim"]:
    """Rotary position embedding: dimension j pairs with j + head_dim / 2."""
    exponents = np.arange(0, x.shape[-1], 2, dtype=np.float32) / x.shape[-1]
    # Rounded as transformers rounds them: a far position magnifies the last bit.
    frequencies = 1 / (base ** exponents.astype(np.float64)).astype(np.float32) / scaling
    angles = positions[:, :, None, None].astype(jnp.float32) * frequencies
    cos, sin = cos_and_sin(angles, mesh)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Attention(nn.Module):
    config: LayerConfig
    dtype: jnp.dtype
    attend: Attend

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time hidden"], past: KV | None, at: Positions, sites: Sites
    ) -> tuple[Float[Array, "batch time hidden"], KV, Captured]:
        config = self.config
        batch, time, hidden = x.shape
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        rope = (config.rope_theta, config.rope_scaling_factor, self.attend.mesh)
        positions = at.of_tokens(time)
        captured: Captured = {}

        def to_heads(name: str, count: int) -> Array:
            projection = Linear(hidden, count * config.head_dim, self.dtype, name=name)
            return projection(x).reshape(batch, time, count, config.head_dim)

        norm = partial(RMSNorm, config.rms_norm_eps)
        q = rotate(norm(name="q_norm")(to_heads("q_proj", heads)), positions, *rope)
        k = rotate(norm(name="k_norm")(to_heads("k_proj", kv_heads)), positions, *rope)
        v = to_heads("v_proj", kv_heads)

        chunk = KV(k.swapaxes(1, 2).astype(self.dtype), v.swapaxes(1, 2).astype(self.dtype))
        q = q.swapaxes(1, 2).reshape(batch, kv_heads, -1, time, config.head_dim)
        inputs = (q * config.query_pre_attn_scalar**-0.5, chunk, past, at, config.window)
        if sites.wants(ATTENTION):
            sites.visit(ATTENTION, attention_probabilities(*inputs), positions, captured)
        y = jnp.moveaxis(self.attend(*inputs), 3, 1).reshape(batch, time, -1)
        y = sites.visit("heads", y, positions, captured)
        o_proj = Linear(heads * config.head_dim, hidden, self.dtype, name="o_proj")
        return o_proj(y), chunk, captured


class MLP(nn.Module):
    config: LayerConfig
    dtype: jnp.dtype

    @nn.compact
    def __call__(self, x: Float[Array, "*rows hidden"]) -> Float[Array, "*rows hidden"]:
        hidden, wide = self.config.hidden_size, self.config.intermediate_size
        gate = nn.gelu(Linear(hidden, wide, self.dtype, name="gate_proj")(x), approximate=True)
        up = Linear(hidden, wide, self.dtype, name="up_proj")(x)
        return Linear(wide, hidden, self.dtype, name="down_proj")(gate * up)


class Block(nn.Module):
    config: LayerConfig
    dtype: jnp.dtype
    attend: Attend

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time hidden"], past: KV | None, at: Positions, sites: Sites
    ) -> tuple[Float[Array, "batch time hidden"], KV, Captured]:
        norm, mesh = partial(RMSNorm, self.config.rms_norm_eps), self.attend.mesh
        attention = Attention(self.config, self.dtype, self.attend, name="self_attn")
        y, chunk, captured = attention(norm(name="input_layernorm")(x), past, at, sites)
        site = partial(sites.visit, positions=at.of_tokens(x.shape[1]), captured=captured)
        x += site("attn_out", norm(name="post_attention_layernorm")(by_rows(y, mesh)))
        mlp = MLP(self.config, self.dtype, name="mlp")
        y = mlp(site("mlp_in", norm(name="pre_feedforward_layernorm")(x)))
        x += site("mlp_out", norm(name="post_feedforward_layernorm")(by_rows(y, mesh)))
        return site("residual", x), chunk, captured


@partial(jax.jit, static_argnames=("block", "remat"))
def _apply(
    block: Block, variables: PyTree, x: Array, *rest: PyTree, remat: bool
) -> tuple[Array, KV, Captured]:
    """Jitted, so that each kind of layer is traced once, however deep the model is."""

    def run(x: Array, variables: PyTree, *rest: PyTree) -> Any:
        return block.apply(variables, x, *rest)

    return (recomputed(run) if remat else run)(x, variables, *rest)


class Outputs(NamedTuple):
    """The last norm's output, each layer's new keys and values, and the sites that were wanted."""

    hidden: Float[Array, "batch time hidden"]
    chunks: tuple[KV, ...]
    captured: Captured

    @property
    def last_values(self) -> Float[Array, "batch time width"]:
        """The last values that were made: what `append` waits for if no logits are wanted.

        Waiting for `hidden` would keep XLA from dropping all that follows them as dead code.
        """
        values = self.chunks[-1].values.swapaxes(1, 2)
        return values.reshape(*values.shape[:2], -1)


class Decoder(nn.Module):
    config: Config
    dtype: jnp.dtype
    attend: Attend = Attend()
    remat: bool = False

    def setup(self) -> None:
        config = self.config
        self.embed_tokens = Linear(config.hidden_size, config.vocab_size, self.dtype)
        self.layers = [Block(layer, self.dtype, self.attend) for layer in layer_configs(config)]
        self.norm = RMSNorm(config.rms_norm_eps)
        if not config.tie_word_embeddings:
            self.lm_head = Linear(config.hidden_size, config.vocab_size, self.dtype)

    def embed(self, tokens: Int[Array, "batch time"]) -> Float[Array, "batch time hidden"]:
        # Gemma rounds the scale to the weights' dtype: 34.0, not 33.94, for the 1B in bfloat16.
        scale = float(np.asarray(self.config.hidden_size**0.5).astype(self.dtype))
        return by_rows(self.embed_tokens.rows(tokens) * scale, self.attend.mesh)

    def __call__(
        self,
        x: Float[Array, "batch time hidden"],
        past: Sequence[KV | None],
        at: Positions,
        sites: Sites,
    ) -> Outputs:
        chunks, positions = [], at.of_tokens(x.shape[1])
        captured: Captured = {}
        x = sites.visit("embed", x, positions, captured)
        for index, (layer, ring) in enumerate(zip(self.layers, past, strict=True)):
            inputs = (x, ring, at, sites.in_layer(index))
            if self.is_initializing():
                x, chunk, in_layer = layer(*inputs)
            else:
                x, chunk, in_layer = _apply(*layer.unbind(), *inputs, remat=self.remat)
            chunks.append(chunk)
            captured |= in_layer
        x = sites.visit("final", self.norm(x), positions, captured)
        return Outputs(x, tuple(chunks), captured)

    def logits(self, x: Float[Array, "*rows hidden"]) -> Float[Array, "*rows vocab"]:
        logits = (self.embed_tokens if self.config.tie_word_embeddings else self.lm_head)(x)
        cap = self.config.final_logit_softcapping
        return logits if cap is None else cap * jnp.tanh(logits / cap)
