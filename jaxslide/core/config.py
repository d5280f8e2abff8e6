"""The shape of a Gemma 3 model, with Hugging Face's field names."""

from dataclasses import dataclass

LOCAL = "sliding_attention"
GLOBAL = "full_attention"


@dataclass(frozen=True, kw_only=True)
class Config:
    """The architecture of the text decoder. Hashable, so it is static under `jax.jit`."""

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
        object.__setattr__(self, "layer_types", tuple(self.layer_types))
        if not self.layer_types or not set(self.layer_types) <= {LOCAL, GLOBAL}:
            raise ValueError(f"layer_types must list {LOCAL!r} or {GLOBAL!r} for each layer.")
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads.")
        if self.head_dim % 2:
            raise ValueError("head_dim must be even, since RoPE rotates pairs.")

    @property
    def num_hidden_layers(self) -> int:
        return len(self.layer_types)

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Each layer's window, or None where the layer is global."""
        return tuple(self.sliding_window if kind == LOCAL else None for kind in self.layer_types)


def interleave(num_layers: int, period: int = 6) -> tuple[str, ...]:
    """Layer types in which every `period`-th layer is global."""
    return tuple(LOCAL if (i + 1) % period else GLOBAL for i in range(num_layers))
