import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jaxslide
from jaxslide.core.config import SIZES, VisionConfig
from jaxslide.core.roles import ROLES, roles_of
from jaxslide.core.sharding import shardings
from jaxslide.model import layers, siglip
from jaxslide.model.assistant import AssistantConfig, abstract_assistant
from jaxslide.model.vision import abstract_vision
from jaxslide.model.weights import abstract_params
from jaxslide.storage.trees import named_leaves
from tests.support.tiny import Spec

MESH = AbstractMesh((2, 2), ("data", "model"))
FLOAT32 = jnp.dtype("float32")
_ONE_LAYER = {"layer_types": ["full_attention"], "num_kv_shared_layers": 0}


def specs(tree):
    return {name: place.spec for name, place in named_leaves(shardings(tree, MESH)).items()}


def test_the_table_has_exactly_the_matrices_of_the_decoder_the_tower_and_the_drafter():
    decoder = abstract_params(SIZES["e2b"].replace(tie_word_embeddings=False), FLOAT32)
    decoder = decoder | {"layers_0": abstract_params(SIZES["26b"], FLOAT32)["layers_0"]}
    tower = abstract_vision(VisionConfig(num_hidden_layers=1), 64, FLOAT32).params
    sizes = {"backbone_hidden_size": 64, "num_centroids": 8, "centroid_intermediate_top_k": 2}
    config = AssistantConfig(text=SIZES["e2b"].replace(**_ONE_LAYER), **sizes)
    drafter = abstract_assistant(config, FLOAT32).params
    assert set(roles_of(named_leaves(drafter | decoder | tower)).values()) == set(ROLES)


@pytest.mark.parametrize("name", ["per_layer_table.weight", "layers_0.experts.shared_proj"])
@pytest.mark.parametrize(
    "use",
    [
        lambda model: model.quantized("int8"),
        lambda model: model.without_lora().with_lora(),
        lambda model: model.merged(),
    ],
    ids=["quantized", "adapted", "merged"],
)
def test_a_matrix_without_a_role_is_refused_by_name(model, name, use):
    params = unflatten_dict(flatten_dict(model.params, sep=".") | {name: np.ones((4, 32))}, sep=".")
    with pytest.raises(ValueError, match=f"matrix {name} without a role"):
        use(model.with_lora().replace(params=params))


class WithRouter(nn.Module):
    """A module that an architecture has gained, and the table has not."""

    first: object
    second: object = None

    @nn.compact
    def __call__(self, x):
        return x @ self.param("router", nn.initializers.zeros, (x.shape[-1], x.shape[-1]))


def test_an_architecture_with_such_a_matrix_is_neither_made_nor_loaded(
    model, tmp_path, monkeypatch
):
    monkeypatch.setattr(layers, "MLP", WithRouter)
    monkeypatch.setattr(siglip, "MLP", WithRouter)
    mesh = jax.make_mesh((1, 2), ("data", "model"))
    with pytest.raises(ValueError, match=r"layers_0\.mlp\.router without a role"):
        jaxslide.Gemma.random(model.config.replace(intermediate_size=49), 0, mesh=mesh)
    with pytest.raises(ValueError, match=r"layers_0\.mlp\.router without a role"):
        jaxslide.load(Spec.create(intermediate_size=49).write(tmp_path), mesh=mesh)
    with pytest.raises(ValueError, match=r"vision_tower\..*\.router without a role"):
        abstract_vision(VisionConfig(num_hidden_layers=1), 49, FLOAT32)


def test_scales_and_factors_are_split_as_their_matrix_is(model):
    found = specs(jax.eval_shape(lambda: model.quantized("int4").with_lora()))
    for module, weight, scale, a, b in [
        ("q_proj", P(None, None, "model"), P(None, "model"), P(), P("model")),
        ("o_proj", P("model"), P("model"), P(None, "model"), P()),
    ]:
        at = f"params.layers.0.self_attn.{module}"
        assert (found[f"{at}.weight"], found[f"{at}.scale"]) == (weight, scale)
        assert (found[f"adapter.{at}.lora_A"], found[f"adapter.{at}.lora_B"]) == (a, b)
    assert found["params.embed_tokens.weight"] == found["params.embed_tokens.scale"] == P("model")


def test_optimizer_state_follows_its_matrix_even_when_it_is_factored(model):
    adam = specs(jax.eval_shape(optax.adam(1).init, model.params))
    assert adam["0.nu.layers.1.mlp.down_proj.weight"] == P(None, "model")
    optimizer = optax.adafactor(1, min_dim_size_to_factor=8)
    factored = specs(jax.eval_shape(optimizer.init, model.params))
    assert factored["0.v_col.layers.1.mlp.up_proj.weight"] == P("model")
    assert factored["0.v.layers.1.mlp.up_proj.weight"] == P()  # a placeholder of one value


def test_a_callers_own_matrices_are_copied_to_every_device(model):
    found = specs({"model": model, "head": {"weight": np.ones((4, 32))}})
    assert found["head.weight"] == P()
    assert found["model.params.embed_tokens.weight"] == P("model")
