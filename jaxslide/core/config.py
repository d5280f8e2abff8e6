"""The shape of a Gemma 3 model, with Hugging Face's field names."""

import functools
from dataclasses import dataclass, field, fields, replace
from math import isqrt
from typing import Any

LOCAL = "sliding_attention"
GLOBAL = "full_attention"


@dataclass(frozen=True, kw_only=True)
class Config:
    """The architecture of the text decoder. Hashable, so it is static under `jax.jit`.

    Attributes:
        vocab_size: The number of token ids.
        hidden_size: The width of the residual stream.
        intermediate_size: The width inside each MLP.
        layer_types: "sliding_attention" (local) or "full_attention" (global), for each layer.
        num_attention_heads: The number of query heads.
        num_key_value_heads: The number of heads of keys and values, which query heads share.
        head_dim: The width of a head.
        query_pre_attn_scalar: Attention's scores are divided by the square root of this.
        sliding_window: How many tokens a query sees in a local layer, its own included.
        max_position_embeddings: The longest context.
        rope_theta: The base of the rotary embedding in global layers.
        rope_local_base_freq: That base in local layers.
        rope_scaling_factor: Positions are divided by this in global layers.
        rope_local_scaling_factor: That divisor in local layers.
        rms_norm_eps: What each norm adds to the mean square.
        final_logit_softcapping: If set, a tanh keeps the logits within plus and minus this.
        tie_word_embeddings: Whether the embedding table is also the output head.
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layer_types: tuple[str, ...]
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    query_pre_attn_scalar: float
    sliding_window: int
    max_position_embeddings: int
    rope_theta: float = 1e6
    rope_local_base_freq: float = 1e4
    rope_scaling_factor: float = 1.0
    rope_local_scaling_factor: float = 1.0
    rms_norm_eps: float = 1e-6
    final_logit_softcapping: float | None = None
    tie_word_embeddings: bool = True

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if hasattr(value, "item") and not value.shape:  # NumPy's numbers cannot be saved
                object.__setattr__(self, name, value.item())
        object.__setattr__(self, "layer_types", tuple(self.layer_types))
        if not self.layer_types or not set(self.layer_types) <= {LOCAL, GLOBAL}:
            raise ValueError(f"layer_types must list {LOCAL!r} or {GLOBAL!r} for each layer.")
        for each in fields(self):
            value = getattr(self, each.name)
            if each.type is int and not (isinstance(value, int) and value > 0):
                raise ValueError(f"{each.name} must be an integer above 0, not {value!r}.")
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads.")
        if self.head_dim % 2:
            raise ValueError("head_dim must be even, since RoPE rotates pairs.")

    @classmethod
    def preset(cls, name: str) -> "Config":
        """The architecture of a published Gemma 3.

        Args:
            name: "270m", "1b", "4b", "12b" or "27b".
        """
        if str(name).lower() not in SIZES:
            raise ValueError(f"There is no preset {name!r}. Choose from {', '.join(SIZES)}.")
        return SIZES[name.lower()]

    def replace(self, **changes: Any) -> "Config":
        """A copy with other values, which are checked as a new config's are.

        Args:
            **changes: Any of its fields. For another number of layers, give `layer_types`.
        """
        if unknown := sorted(changes.keys() - vars(self).keys()):
            raise TypeError(f"Config has no field {unknown[0]}. It has {', '.join(vars(self))}.")
        return replace(self, **changes)

    @property
    def num_hidden_layers(self) -> int:
        """The number of layers."""
        return len(self.layer_types)

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Each layer's window, or None where the layer is global."""
        return tuple(layer.window for layer in layer_configs(self))


@dataclass(frozen=True)
class SourceSettings:
    """The config.json and generation_config.json that a model came with, for `save` to keep.

    Nothing is computed from them, so all are equal: they never cause a compilation, and two models
    that differ only in them have one tree structure. `origin` describes the base model as it was
    loaded, so that an adapter is not exported without a change that it depends on.
    """

    config: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    generation: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    origin: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def with_origin(self, **facts: Any) -> "SourceSettings":
        return replace(self, origin=self.origin | facts)

    @property
    def image_token(self) -> int | None:
        """The id that stands for part of an image, even if the tower was not loaded."""
        if self.config.get("model_type") != "gemma3":
            return None
        return self.config.get("image_token_index", VisionConfig.image_token_index)


@dataclass(frozen=True, kw_only=True)
class VisionConfig:
    """The SigLIP tower, its images and their tokens. The defaults are those of every size."""

    hidden_size: int = 1152
    intermediate_size: int = 4304
    num_hidden_layers: int = 27
    num_attention_heads: int = 16
    image_size: int = 896
    patch_size: int = 14
    layer_norm_eps: float = 1e-6
    mm_tokens_per_image: int = 256
    image_token_index: int = 262144
    boi_token_index: int = 255999
    eoi_token_index: int = 256000
    image_mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    image_std: tuple[float, ...] = (0.5, 0.5, 0.5)
    resample: int = 2  # Pillow's bilinear filter

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("The tower's hidden_size must be a multiple of its heads.")
        side = self.tokens_per_side
        patches = self.patches_per_side
        if side**2 != self.mm_tokens_per_image or patches % side or not patches:
            raise ValueError("mm_tokens_per_image must be a square that divides the patch grid.")

    @property
    def patches_per_side(self) -> int:
        return self.image_size // self.patch_size

    @property
    def tokens_per_side(self) -> int:
        return isqrt(self.mm_tokens_per_image)


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    """All that there is to know about one layer. Code asks this, and not `Config`, for its sizes.

    Equal layers share one trace, so it does not hold the layer's own index.

    Attributes:
        window: How many tokens a query sees, or None in a global layer.
        keys_from: The index of an earlier layer whose keys and values this one reads, and whose
            window and KV heads it has. None if it makes its own, as all of Gemma 3's layers do.
    """

    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    query_pre_attn_scalar: float
    rms_norm_eps: float
    window: int | None
    rope_theta: float
    rope_scaling_factor: float
    keys_from: int | None = None


@functools.cache
def layer_configs(config: Config) -> tuple[LayerConfig, ...]:
    return tuple(_layer_config(config, index) for index in range(config.num_hidden_layers))


def key_owners(config: Config) -> dict[int, LayerConfig]:
    """The layers that make their own keys and values, by index. A cache holds only these."""
    layers = enumerate(layer_configs(config))
    return {index: layer for index, layer in layers if layer.keys_from is None}


def _layer_config(config: Config, index: int) -> LayerConfig:
    is_local = config.layer_types[index] == LOCAL
    scaling_factor = config.rope_local_scaling_factor if is_local else config.rope_scaling_factor
    return LayerConfig(
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_attention_heads=config.num_attention_heads,
        num_key_value_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        query_pre_attn_scalar=config.query_pre_attn_scalar,
        rms_norm_eps=config.rms_norm_eps,
        window=config.sliding_window if is_local else None,
        rope_theta=config.rope_local_base_freq if is_local else config.rope_theta,
        rope_scaling_factor=scaling_factor,
    )


def interleave(num_layers: int, period: int = 6) -> tuple[str, ...]:
    """Layer types in which every `period`-th layer is global."""
    return tuple(LOCAL if (i + 1) % period else GLOBAL for i in range(num_layers))


def _published(hidden: int, intermediate: int, layers: int, heads: int, kv_heads: int) -> Config:
    is_small = layers < 34
    is_largest = layers == 62
    return Config(
        vocab_size=262144 if is_small else 262208,
        hidden_size=hidden,
        intermediate_size=intermediate,
        layer_types=interleave(layers),
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=128 if is_largest else 256,
        query_pre_attn_scalar=168 if is_largest else 256,
        sliding_window=512 if is_small else 1024,
        max_position_embeddings=32768 if is_small else 131072,
        rope_scaling_factor=1 if is_small else 8,
    )


SIZES = {
    "270m": _published(640, 2048, 18, 4, 1),
    "1b": _published(1152, 6912, 26, 4, 1),
    "4b": _published(2560, 10240, 34, 8, 4),
    "12b": _published(3840, 15360, 48, 16, 8),
    "27b": _published(5376, 21504, 62, 32, 16),
}
