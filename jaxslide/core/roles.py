"""The role of each matrix of a model: how it is split on a mesh, quantized and adapted.

Code that does one of those asks this table, and never goes by a tensor's name or rank. A matrix
that the table lacks is an error, since it would silently stay in floats and whole on each device.
Vectors, such as a norm's weight, need no role.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from jaxslide.core.quantization import GROUP, INT4, INT8, SCHEMES, Scheme


class Role(NamedTuple):
    """What is done with one module's matrix, whose shape is [outputs, inputs].

    The experts of a layer have a stack of matrices, [experts, outputs, inputs].

    Attributes:
        module: The module's name in a checkpoint, with * for the number of its layer.
        split: The dimension that a mesh splits, or None if each device holds all of it.
        narrowest: The narrowest scheme that it is quantized in, or None if it stays in floats.
        takes_lora: Whether an adapter can act beside it.
    """

    module: str
    split: Literal["experts", "outputs", "inputs"] | None
    narrowest: Scheme | None = None
    takes_lora: bool = False

    def scheme(self, quantize: str, inputs: int) -> Scheme:
        """How a matrix that is quantized at all is rounded, given the `quantize` option."""
        takes_int4 = self.narrowest == INT4 and inputs % GROUP == 0
        return SCHEMES[quantize] if takes_int4 else INT8


# Projections are split by outputs and then by inputs, so that a pair needs only one all-reduce.
ROLES = (
    Role("embed_tokens", "outputs", INT8),  # in 4 bits, it and the head lose too much
    Role("lm_head", "outputs", INT8),
    Role("embed_tokens_per_layer", "outputs", INT8),
    Role("layers.*.self_attn.q_proj", "outputs", INT4, takes_lora=True),
    Role("layers.*.self_attn.k_proj", "outputs", INT4, takes_lora=True),
    Role("layers.*.self_attn.v_proj", "outputs", INT4, takes_lora=True),
    Role("layers.*.self_attn.o_proj", "inputs", INT4, takes_lora=True),
    Role("layers.*.mlp.gate_proj", "outputs", INT4, takes_lora=True),
    Role("layers.*.mlp.up_proj", "outputs", INT4, takes_lora=True),
    Role("layers.*.mlp.down_proj", "inputs", INT4, takes_lora=True),
    Role("layers.*.experts.gate_up_proj", "experts", INT4),
    Role("layers.*.experts.down_proj", "experts", INT4),
    Role("layers.*.router.proj", None),  # rounding it would change which experts are chosen
    # These three are too small to be worth an all-reduce, or the error of 4 bits.
    Role("per_layer_model_projection", None, INT8, takes_lora=True),
    Role("layers.*.per_layer_input_gate", None, INT8, takes_lora=True),
    Role("layers.*.per_layer_projection", None, INT8, takes_lora=True),
    # A drafter's own. Its other matrices have the names of the model's.
    Role("pre_projection", None, INT8),
    Role("post_projection", None, INT8),
    Role("masked_embedding.centroids", None),
    Role("vision_tower.embeddings.patch_embedding", None),
    Role("vision_tower.embeddings.position_embedding", None),
    Role("vision_tower.encoder.layers.*.self_attn.q_proj", "outputs"),
    Role("vision_tower.encoder.layers.*.self_attn.k_proj", "outputs"),
    Role("vision_tower.encoder.layers.*.self_attn.v_proj", "outputs"),
    Role("vision_tower.encoder.layers.*.self_attn.out_proj", "inputs"),
    Role("vision_tower.encoder.layers.*.mlp.fc1", "outputs"),
    Role("vision_tower.encoder.layers.*.mlp.fc2", "inputs"),
    Role("multi_modal_projector.mm_input_projection_weight", None),
)
_BY_MODULE = {role.module: role for role in ROLES}
_ANY_MODULE = re.compile(rf"\b(?:{'|'.join(map(re.escape, _BY_MODULE))})\b")


def roles_of(weights: Mapping[str, Any]) -> dict[str, Role]:
    """The role of each matrix among a model's `weights`, which are given by their dotted names."""
    roles = {}
    for name, weight in weights.items():
        if len(weight.shape) < 2 or name.endswith(".scale"):
            continue
        module = _without_layer_number(name).removesuffix(".weight")
        if module not in _BY_MODULE:
            raise ValueError(
                f"The model has a matrix {name} without a role, so jaxslide cannot tell how to "
                "shard, quantize or adapt it. Keep it outside the model's params, or add it to "
                "the table in jaxslide/core/roles.py."
            )
        roles[name] = _BY_MODULE[module]
    return roles


def role_within(path: str) -> Role | None:
    """The role of the module that the dotted path of any array passes through, if there is one.

    A matrix's scales, its LoRA factors and its optimizer's state all have its name in their paths.
    """
    found = _ANY_MODULE.search(_without_layer_number(path))
    return _BY_MODULE[found[0]] if found else None


def _without_layer_number(name: str) -> str:
    """A checkpoint says `layers.3`, and a model's params say `layers_3`."""
    return re.sub(r"\blayers[._]\d+", "layers.*", name)
