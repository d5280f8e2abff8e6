"""SigLIP and Gemma 3's projector in Flax Linen, with Hugging Face's parameter names.

As in the decoder, weights and the inputs of products have the model's dtype, and all else is
float32.
"""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxslide.core import axes
from jaxslide.core.config import VisionConfig
from jaxslide.core.sharding import on_each_shard
from jaxslide.model.layers import RMSNorm
from jaxslide.ops.products import dot, large_dot, project

_normal = nn.initializers.normal(0.02)
_QUERY_BLOCK = 512


class Affine(nn.Module):
    """Contracts the last `rank` dimensions; with three, it is the patches' convolution."""

    outputs: int
    rank: int = 1

    @nn.compact
    def __call__(self, x: Float[Array, "patches ..."]) -> Float[Array, "patches outputs"]:
        weight = self.param("weight", _normal, (self.outputs, *x.shape[-self.rank :]))
        y = project(x.reshape(len(x), -1), weight.reshape(self.outputs, -1), weight.dtype)
        return y + self.param("bias", nn.initializers.zeros, (self.outputs,))


class LayerNorm(nn.Module):
    eps: float

    @nn.compact
    def __call__(self, x: Float[Array, "patches width"]) -> Float[Array, "patches width"]:
        weight = self.param("weight", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        x -= x.mean(axis=-1, keepdims=True)
        return x * jax.lax.rsqrt((x * x).mean(axis=-1, keepdims=True) + self.eps) * weight + bias


class PositionEmbedding(nn.Module):
    @nn.compact
    def __call__(self, x: Float[Array, "patches width"]) -> Float[Array, "patches width"]:
        return x + self.param("weight", _normal, x.shape)


class Embeddings(nn.Module):
    config: VisionConfig

    @nn.compact
    def __call__(self, pixels: Float[Array, "3 size size"]) -> Float[Array, "patches width"]:
        side = self.config.patches_per_side
        patch = self.config.patch_size
        grid = pixels[:, : side * patch, : side * patch].reshape(3, side, patch, side, patch)
        patches = grid.transpose(1, 3, 0, 2, 4).reshape(-1, 3, patch, patch)
        x = Affine(self.config.hidden_size, rank=3, name="patch_embedding")(patches)
        return PositionEmbedding(name="position_embedding")(x)


def _attend_to_all(
    q: Float[Array, "1 heads patches head_dim"], k: Array, v: Array
) -> Float[Array, "1 heads patches head_dim"]:
    """One head and one block of queries at a time: all the scores at once would take a gigabyte."""

    def attend_head(head: tuple[Array, Array, Array]) -> Array:
        q, k, v = head

        def attend_query(query: Array) -> Array:
            scores = large_dot(query[None], k, k.dtype, axes=(-1, -1))
            weights = jnp.exp(scores - scores.max())
            return large_dot(weights, v, v.dtype, axes=(-1, -2))[0] / weights.sum()

        return jax.lax.map(attend_query, q, batch_size=_QUERY_BLOCK)

    return jax.lax.map(attend_head, (q[0], k[0], v[0]))[None]


class Attention(nn.Module):
    heads: int
    mesh: Mesh | None

    @nn.compact
    def __call__(self, x: Float[Array, "patches width"]) -> Float[Array, "patches width"]:
        patches, width = x.shape
        q = Affine(width, name="q_proj")(x) * (width // self.heads) ** -0.5
        k = Affine(width, name="k_proj")(x)
        v = Affine(width, name="v_proj")(x)
        dtype = self.variables["params"]["q_proj"]["weight"].dtype

        def to_heads(y: Array) -> Array:
            return y.reshape(1, patches, self.heads, -1).swapaxes(1, 2).astype(dtype)

        y = on_each_shard(_attend_to_all, self.mesh, to_heads(q), to_heads(k), to_heads(v))
        return Affine(width, name="out_proj")(y.swapaxes(1, 2).reshape(x.shape))


class MLP(nn.Module):
    wide: int

    @nn.compact
    def __call__(self, x: Float[Array, "patches width"]) -> Float[Array, "patches width"]:
        y = nn.gelu(Affine(self.wide, name="fc1")(x), approximate=True)
        return Affine(x.shape[-1], name="fc2")(y)


class Block(nn.Module):
    config: VisionConfig
    mesh: Mesh | None

    @nn.compact
    def __call__(self, x: Float[Array, "patches width"]) -> Float[Array, "patches width"]:
        norm = partial(LayerNorm, self.config.layer_norm_eps)
        attention = Attention(self.config.num_attention_heads, self.mesh, name="self_attn")
        x += attention(norm(name="layer_norm1")(x))
        return x + MLP(self.config.intermediate_size, name="mlp")(norm(name="layer_norm2")(x))


_apply = axes.jit(Block.apply, static_argnums=0)


class Encoder(nn.Module):
    config: VisionConfig
    mesh: Mesh | None

    @nn.compact
    def __call__(self, x: Float[Array, "patches width"]) -> Float[Array, "patches width"]:
        for i in range(self.config.num_hidden_layers):
            block = Block(self.config, self.mesh, name=f"layers_{i}")
            # Outside a trace, one small program then serves every layer.
            x = block(x) if self.is_initializing() else _apply(*block.unbind(), x)
        return x


class Tower(nn.Module):
    config: VisionConfig
    mesh: Mesh | None

    @nn.compact
    def __call__(self, pixels: Float[Array, "3 size size"]) -> Float[Array, "patches width"]:
        x = Embeddings(self.config, name="embeddings")(pixels)
        x = Encoder(self.config, self.mesh, name="encoder")(x)
        return LayerNorm(self.config.layer_norm_eps, name="post_layernorm")(x)


class Projector(nn.Module):
    config: VisionConfig
    hidden_size: int

    @nn.compact
    def __call__(self, x: Float[Array, "patches width"]) -> Float[Array, "tokens hidden"]:
        side = self.config.tokens_per_side
        width = x.shape[-1]
        pool = self.config.patches_per_side // side
        x = x.reshape(side, pool, side, pool, width).mean(axis=(1, 3)).reshape(-1, width)
        x = RMSNorm(self.config.layer_norm_eps, name="mm_soft_emb_norm")(x)
        weight = self.param("mm_input_projection_weight", _normal, (width, self.hidden_size))
        return dot(x, weight, weight.dtype, axes=(-1, -2))


class ImageEncoder(nn.Module):
    config: VisionConfig
    hidden_size: int
    mesh: Mesh | None = None

    @nn.compact
    def __call__(self, pixels: Float[Array, "3 size size"]) -> Float[Array, "tokens hidden"]:
        x = Tower(self.config, self.mesh, name="vision_tower")(pixels)
        return Projector(self.config, self.hidden_size, name="multi_modal_projector")(x)
