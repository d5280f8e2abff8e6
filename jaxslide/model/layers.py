"""The text decoder of Gemma 3 and Gemma 4 in Flax Linen, with Hugging Face's parameter names.

Weights and the inputs of products have the model's dtype. All else, the residual stream included,
is float32.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PyTree

from jaxslide.core.config import Config, LayerConfig, key_owners, layer_configs
from jaxslide.core.sharding import by_rows, summed_over_experts
from jaxslide.model.hooks import ATTENTION, PER_LAYER_OUT, ROUTER, Captured, Sites
from jaxslide.ops.attention import attention_probabilities, cos_and_sin
from jaxslide.ops.experts import Stack, project_by_expert
from jaxslide.ops.gathers import gathered
from jaxslide.ops.kernels import Attend
from jaxslide.ops.kv import KV, Positions
from jaxslide.ops.products import look_up, project
from jaxslide.ops.recompute import recomputed

_normal = nn.initializers.normal(0.02)


class Linear(nn.Module):
    """A matrix of floats, or of integers with a `scale`. LoRA acts beside it.

    In a table, an adapter's rows for new tokens take the place of the last ones.
    """

    inputs: int
    outputs: int
    dtype: jnp.dtype

    def setup(self) -> None:
        self.scale: Array | None = self.get_variable("params", "scale")
        if self.scale is None:
            self.weight = self.param("weight", _normal, (self.outputs, self.inputs))
        else:
            self.weight = self.get_variable("params", "weight")
        self.new_rows: Array | None = self.get_variable("lora", "lora_rows")

    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
        dtype = self.weight.dtype if self.scale is None else self.dtype
        y = project(x, self.weight, dtype, self.scale)
        if self.has_variable("lora", "factors"):
            a, b = self.variables["lora"]["factors"]
            y += project(project(x, a, dtype), b, dtype)
        if self.new_rows is not None:
            y = y.at[..., -len(self.new_rows) :].set(project(x, self.new_rows, dtype))
        return y

    def rows(self, ids: Int[Array, "*rows"]) -> Float[Array, "*rows inputs"]:
        rows = look_up(self.weight, self.scale, ids)
        if self.new_rows is not None:
            places = ids - (self.outputs - len(self.new_rows))
            rows = jnp.where(places[..., None] >= 0, self.new_rows[jnp.maximum(places, 0)], rows)
        return rows


def normalize(x: Float[Array, "*rows width"], eps: float) -> Float[Array, "*rows width"]:
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


class RMSNorm(nn.Module):
    eps: float
    zero_centered: bool = True

    @nn.compact
    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        initializer = nn.initializers.zeros if self.zero_centered else nn.initializers.ones
        weight = self.param("weight", initializer, x.shape[-1:])
        x = normalize(x, self.eps)
        weight = weight.astype(jnp.float32)
        return x * (1 + weight if self.zero_centered else weight)


def norm_of(layer: LayerConfig, name: str | None = None) -> RMSNorm:
    return RMSNorm(layer.rms_norm_eps, layer.zero_centered_norms, name=name)


def rotate(
    x: Float[Array, "batch time heads head_dim"],
    positions: Int[Array, "batch time"],
    layer: LayerConfig,
    mesh: Mesh | None = None,
) -> Float[Array, "batch time heads head_dim"]:
    """Rotary position embedding: dimension j pairs with j + head_dim / 2.

    In a partial one, the slowest pairs do not turn, and the others keep their frequencies.
    """
    exponents = np.arange(0, layer.head_dim, 2, dtype=np.float32) / layer.head_dim
    # Rounded as transformers rounds them: a far position magnifies the last bit.
    periods = (layer.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
    frequencies = 1 / periods / layer.rope_scaling_factor
    frequencies[int(layer.partial_rotary_factor * layer.head_dim // 2) :] = 0
    angles = positions[:, :, None, None].astype(jnp.float32) * frequencies
    cos, sin = cos_and_sin(angles, mesh)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Attention(nn.Module):
    """Attends to the cache's ring, `past`, and to the `chunk` of the tokens' own keys and values.

    A layer that reads another's keys is given that layer's chunk. Any other is given None.
    """

    config: LayerConfig
    dtype: jnp.dtype
    attend: Attend

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch time hidden"],
        chunk: KV | None,
        past: KV | None,
        at: Positions,
        sites: Sites,
    ) -> tuple[Float[Array, "batch time hidden"], KV, Captured]:
        layer = self.config
        batch, time, hidden = x.shape
        heads = layer.num_attention_heads
        kv_heads = layer.num_key_value_heads
        positions = at.of_tokens(time)
        captured: Captured = {}

        def to_heads(name: str, count: int) -> Array:
            projection = Linear(hidden, count * layer.head_dim, self.dtype, name=name)
            return projection(x).reshape(batch, time, count, layer.head_dim)

        def norm_and_rotate(name: str, y: Array) -> Array:
            return rotate(norm_of(layer, name)(y), positions, layer, self.attend.mesh)

        q = norm_and_rotate("q_norm", to_heads("q_proj", heads))
        if chunk is None:
            projected = to_heads("k_proj", kv_heads)
            k = norm_and_rotate("k_norm", projected)
            v = projected if layer.keys_as_values else to_heads("v_proj", kv_heads)
            if layer.norms_values:
                v = normalize(v, layer.rms_norm_eps)
            chunk = KV(k.swapaxes(1, 2).astype(self.dtype), v.swapaxes(1, 2).astype(self.dtype))

        q = q.swapaxes(1, 2).reshape(batch, kv_heads, -1, time, layer.head_dim)
        q *= layer.query_pre_attn_scalar**-0.5
        if sites.wants(ATTENTION):
            probabilities = attention_probabilities(q, chunk, past, at, layer.window)
            sites.visit(ATTENTION, probabilities, positions, captured)
        y = self.attend(q, chunk, past, at, layer.window)
        y = jnp.moveaxis(y, 3, 1).reshape(batch, time, -1)
        y = sites.visit("heads", y, positions, captured)
        y = Linear(heads * layer.head_dim, hidden, self.dtype, name="o_proj")(y)
        return y, chunk, captured


class MLP(nn.Module):
    config: LayerConfig
    dtype: jnp.dtype

    @nn.compact
    def __call__(self, x: Float[Array, "*rows hidden"]) -> Float[Array, "*rows hidden"]:
        hidden = self.config.hidden_size
        wide = self.config.intermediate_size
        gate = nn.gelu(Linear(hidden, wide, self.dtype, name="gate_proj")(x), approximate=True)
        up = Linear(hidden, wide, self.dtype, name="up_proj")(x)
        return Linear(wide, hidden, self.dtype, name="down_proj")(gate * up)


class Router(nn.Module):
    """Chooses each token's experts, and gives each a share. Of equal scores, the first wins."""

    config: LayerConfig
    dtype: jnp.dtype

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time hidden"], visit: Callable[[str, Array], Array]
    ) -> tuple[Int[Array, "batch time chosen"], Float[Array, "batch time chosen"]]:
        layer = self.config
        hidden = layer.hidden_size
        scale = self.param("scale", nn.initializers.ones, (hidden,))
        per_expert = self.param("per_expert_scale", nn.initializers.ones, (layer.num_experts,))

        x = normalize(x, layer.rms_norm_eps) * scale * hidden**-0.5
        scores = Linear(hidden, layer.num_experts, self.dtype, name="proj")(x)
        best, experts = lax.top_k(visit(ROUTER, scores), layer.top_k_experts)
        return experts, nn.softmax(best) * per_expert.astype(jnp.float32)[experts]


class Matrices(nn.Module):
    """Holds one matrix for each expert, in floats or in integers with a `scale`."""

    shape: tuple[int, int, int]

    @nn.compact
    def __call__(self) -> Stack:
        if self.has_variable("params", "scale"):
            return Stack(**self.variables["params"])
        return Stack(self.param("weight", _normal, self.shape))


class Experts(nn.Module):
    """The weighted sum of the small MLPs that each token has chosen."""

    config: LayerConfig
    dtype: jnp.dtype
    mesh: Mesh | None

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch time hidden"],
        experts: Int[Array, "batch time chosen"],
        shares: Float[Array, "batch time chosen"],
    ) -> Float[Array, "batch time hidden"]:
        count = self.config.num_experts
        hidden = self.config.hidden_size
        wide = self.config.moe_intermediate_size
        stacks = (
            Matrices((count, 2 * wide, hidden), name="gate_up_proj")(),
            Matrices((count, hidden, wide), name="down_proj")(),
        )

        def mix(stacks: tuple[Stack, Stack], experts: Array, shares: Array, x: Array) -> Array:
            gate_up_proj, down_proj = stacks
            y = project_by_expert(x[:, :, None], experts, gate_up_proj, self.dtype)
            gate, up = jnp.split(y, 2, axis=-1)
            y = nn.gelu(gate, approximate=True) * up
            y = project_by_expert(y, experts, down_proj, self.dtype)
            # Term by term: as a reduction, this is a twelfth of a layer's time on a CPU.
            return sum(jnp.unstack(y * shares[..., None], axis=2), start=jnp.float32(0))

        return summed_over_experts(mix, self.mesh, stacks, experts, shares, x)


class Block(nn.Module):
    config: LayerConfig
    dtype: jnp.dtype
    attend: Attend

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch time hidden"],
        per_layer_input: Float[Array, "batch time narrow"] | None,
        chunk: KV | None,
        past: KV | None,
        at: Positions,
        sites: Sites,
    ) -> tuple[Float[Array, "batch time hidden"], KV, Captured]:
        layer = self.config
        norm = partial(norm_of, layer)
        attention = Attention(layer, self.dtype, self.attend, name="self_attn")
        mlp = MLP(layer, self.dtype, name="mlp")

        y = norm(name="input_layernorm")(x)
        y, chunk, captured = attention(y, chunk, past, at, sites)
        visit = partial(sites.visit, positions=at.of_tokens(x.shape[1]), captured=captured)
        y = norm(name="post_attention_layernorm")(by_rows(y, self.attend.mesh))
        x += visit("attn_out", y)

        y = norm(name="pre_feedforward_layernorm")(x)
        y = by_rows(mlp(visit("mlp_in", y)), self.attend.mesh)
        if layer.num_experts:
            router = Router(layer, self.dtype, name="router")
            experts = Experts(layer, self.dtype, self.attend.mesh, name="experts")
            mixed = experts(norm(name="pre_feedforward_layernorm_2")(x), *router(x, visit))
            y = norm(name="post_feedforward_layernorm_1")(y)
            y += norm(name="post_feedforward_layernorm_2")(mixed)
        y = norm(name="post_feedforward_layernorm")(y)
        x += visit("mlp_out", y)

        if per_layer_input is not None:
            hidden, narrow = layer.hidden_size, layer.per_layer_input_size
            gate = Linear(hidden, narrow, self.dtype, name="per_layer_input_gate")(x)
            y = nn.gelu(gate, approximate=True) * per_layer_input
            y = Linear(narrow, hidden, self.dtype, name="per_layer_projection")(y)
            x += visit(PER_LAYER_OUT, norm(name="post_per_layer_input_norm")(y))

        if layer.has_scalar:
            x *= self.param("layer_scalar", nn.initializers.ones, (1,))
        return visit("residual", x), chunk, captured


@partial(jax.jit, static_argnames=("block", "remat"))
def _apply(
    block: Block, variables: PyTree, x: Array, *rest: PyTree, remat: bool
) -> tuple[Array, KV, Captured]:
    """Run one layer. This is jitted, so that equal layers are traced once in a deep model."""

    def run(x: Array, variables: PyTree, *rest: PyTree) -> Any:
        if remat:  # gathered in here, a layer's weights are not kept for the backward pass
            variables = gathered(variables, x, block.attend.mesh)
        return block.apply(variables, x, *rest)

    return (recomputed(run) if remat else run)(x, variables, *rest)


class Outputs(NamedTuple):
    """What one pass through the layers makes.

    Attributes:
        hidden: The last norm's output.
        chunks: The new keys and values of each layer that makes its own.
        captured: The activations at the sites that were wanted.
    """

    hidden: Float[Array, "batch time hidden"]
    chunks: tuple[KV, ...]
    captured: Captured


class Decoder(nn.Module):
    config: Config
    dtype: jnp.dtype
    attend: Attend = Attend()
    remat: bool = False

    def setup(self) -> None:
        config = self.config
        layers = layer_configs(config)
        self.embed_tokens = Linear(config.hidden_size, config.vocab_size, self.dtype)
        if width := len(layers) * config.hidden_size_per_layer_input:
            self.embed_tokens_per_layer = Linear(width, config.vocab_size, self.dtype)
            self.per_layer_model_projection = Linear(config.hidden_size, width, self.dtype)
            self.per_layer_projection_norm = norm_of(layers[0])
        self.layers = [Block(layer, self.dtype, self.attend) for layer in layers]
        self.norm = norm_of(layers[-1])
        if not config.tie_word_embeddings:
            self.lm_head = Linear(config.hidden_size, config.vocab_size, self.dtype)

    def embed(self, tokens: Int[Array, "batch time"]) -> Float[Array, "batch time hidden"]:
        return self._scaled_rows(self.embed_tokens, tokens, self.config.hidden_size)

    def per_layer_inputs(
        self, tokens: Int[Array, "batch time"], x: Float[Array, "batch time hidden"]
    ) -> Sequence[Float[Array, "batch time narrow"] | None]:
        """Each layer's own embedding of the tokens, mixed with a projection of the common one."""
        narrow = self.config.hidden_size_per_layer_input
        if not narrow:
            return [None] * len(self.layers)
        by_layer = (*tokens.shape, len(self.layers), narrow)
        own = self._scaled_rows(self.embed_tokens_per_layer, tokens, narrow).reshape(by_layer)
        common = self.per_layer_model_projection(x) * self.config.hidden_size**-0.5
        common = self.per_layer_projection_norm(common.reshape(by_layer))
        return jnp.unstack((own + common) * 2**-0.5, axis=2)

    def _scaled_rows(
        self, table: Linear, tokens: Int[Array, "batch time"], width: int
    ) -> Float[Array, "batch time columns"]:
        # Gemma rounds the scale to the weights' dtype: 34.0, not 33.94, for the 1B in bfloat16.
        scale = float(np.asarray(width**0.5).astype(self.dtype))
        return by_rows(table.rows(tokens) * scale, self.attend.mesh)

    def __call__(
        self,
        tokens: Int[Array, "batch time"],
        x: Float[Array, "batch time hidden"],
        rings: Sequence[KV] | None,
        at: Positions,
        sites: Sites,
    ) -> Outputs:
        """Run the layers and the last norm on `x`, the embeddings of `tokens`.

        `rings` are a cache's `layers`, if there is a cache.
        """
        # Both are by the index of the layer that owns the keys.
        past = {} if rings is None else dict(zip(key_owners(self.config), rings, strict=True))
        chunks: dict[int, KV] = {}
        positions = at.of_tokens(x.shape[1])
        captured: Captured = {}

        x = sites.visit("embed", x, positions, captured)
        per_layer = self.per_layer_inputs(tokens, x)
        for index, block in enumerate(self.layers):
            owner = index if block.config.keys_from is None else block.config.keys_from
            keys = (chunks.get(owner), past.get(owner))
            inputs = (x, per_layer[index], *keys, at, sites.in_layer(index))
            x, chunks[owner], in_layer = _apply(*block.unbind(), *inputs, remat=self.remat)
            captured |= in_layer
        x = sites.visit("final", self.norm(x), positions, captured)
        return Outputs(x, tuple(chunks.values()), captured)

    def logits(self, x: Float[Array, "*rows hidden"]) -> Float[Array, "*rows vocab"]:
        head = self.embed_tokens if self.config.tie_word_embeddings else self.lm_head
        logits = head(x)
        cap = self.config.final_logit_softcapping
        return logits if cap is None else cap * jnp.tanh(logits / cap)
