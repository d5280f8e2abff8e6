"""`load_draft`: what it reads, and what it refuses."""

import copy
import json

import jax
import numpy as np
import pytest

import jaxslide
from jaxslide import CheckpointError, Config, ModelDraft, load_draft
from jaxslide.checkpoints.drafters import describe_assistant
from jaxslide.checkpoints.reading import describe
from jaxslide.checkpoints.sources import locate
from jaxslide.core.config import SIZES
from jaxslide.model.assistant import abstract_assistant, check_drafts_for
from jaxslide.ops import backend
from jaxslide.storage.trees import named_leaves
from tests.support import gemma4
from tests.support.assistants import ORDERING, AssistantSpec
from tests.support.checks import same_tree
from tests.support.gemma4_text import CONFIGS


@pytest.fixture
def drafter():
    return copy.deepcopy(AssistantSpec.create(gemma4.Spec.create()))


def test_an_ordinary_checkpoint_gives_a_model_draft(folder, model):
    draft = load_draft(folder, num_tokens=2, min_confidence=0.1, dtype="float32")
    assert isinstance(draft, ModelDraft) and (draft.num_tokens, draft.min_confidence) == (2, 0.1)
    same_tree(draft.model, model)
    assert load_draft(folder, quantize="int8").model.quantize == "int8"


def test_every_tensor_is_read_and_only_matrices_are_rounded(drafter, tmp_path):
    draft = load_draft(drafter.write(tmp_path), dtype="float32")
    assert (draft.num_tokens, draft.min_confidence) == (4, 0.4)
    expected = {name.removeprefix("model."): each for name, each in drafter.weights.items()}
    np.testing.assert_equal(jax.device_get(named_leaves(draft.assistant.params)), expected)

    narrow = named_leaves(load_draft(tmp_path, dtype="bfloat16", quantize="int4").assistant.params)
    assert narrow["layers.0.mlp.down_proj.weight"].dtype == "int4"
    assert narrow["embed_tokens.weight"].dtype == narrow["pre_projection.weight"].dtype == "int8"
    assert narrow["masked_embedding.centroids.weight"].dtype == "bfloat16"
    assert narrow[ORDERING].tolist() == drafter.weights[ORDERING].tolist()


def test_a_head_of_its_own_is_the_one_that_scores(drafter, tmp_path):
    head = -drafter.weights["model.embed_tokens.weight"]
    drafter.weights["lm_head.weight"] = head
    params = load_draft(drafter.write(tmp_path), dtype="float32").assistant.params
    np.testing.assert_array_equal(params["embed_tokens"]["weight"], head)


def test_it_is_quantized_to_fit_or_is_told_that_it_does_not(drafter, tmp_path, monkeypatch):
    def with_free(free):
        monkeypatch.setattr(
            backend, "device_memory", lambda _: backend.Memory("tpu", "T", free, free)
        )

    with_free(90_000)
    params = load_draft(drafter.write(tmp_path), dtype="float32", quantize="auto").assistant.params
    assert params["layers_0"]["mlp"]["down_proj"]["weight"].dtype == "int8"
    with pytest.raises(CheckpointError, match="does not fit"):
        load_draft(tmp_path, dtype="float32")


@pytest.mark.parametrize(
    ("top", "text", "cause"),
    [
        ({"text_config": None}, {}, "no text_config"),
        ({"num_centroids": 17}, {}, "must divide vocab_size"),
        ({"centroid_intermediate_top_k": 17}, {}, "centroid_intermediate_top_k is 17"),
        ({"backbone_hidden_size": "wide"}, {}, "backbone_hidden_size must be an integer"),
        ({"backbone_hidden_size": 48}, {}, "_projection.weight has shape"),
        ({"use_ordered_embeddings": False}, {}, "lacks use_ordered_embeddings"),
        ({"quantization": {"bits": 4}}, {}, "already quantized"),
        ({}, {"num_kv_shared_layers": 2}, "all 3 layers"),
        ({}, {"hidden_size_per_layer_input": 4}, "which no assistant has"),
        ({}, {"attention_bias": True}, "attention_bias"),
    ],
)
def test_a_config_that_it_cannot_follow_is_refused(drafter, tmp_path, top, text, cause):
    drafter.config["text_config"] |= text
    drafter.config |= top
    with pytest.raises(CheckpointError, match=f"{tmp_path.name}.*{cause}"):
        load_draft(drafter.write(tmp_path))


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (ORDERING, lambda ids: ids // 2 * 2, "each token id once"),
        (ORDERING, lambda ids: np.arange(16), "has shape"),
        ("pre_projection.weight", lambda weight: weight * np.nan, "NaN"),
        ("post_projection.weight", None, "missing tensor post_projection"),
    ],
)
def test_damaged_tensors_are_refused(drafter, tmp_path, name, change, cause):
    weight = drafter.weights.pop(name)
    if change:
        drafter.weights[name] = change(weight)
    with pytest.raises(CheckpointError, match=cause):
        load_draft(drafter.write(tmp_path))


def test_mistakes_are_named_before_anything_is_read(drafter, tmp_path):
    for options in ({"num_tokens": 0}, {"min_confidence": 2}, {"min_confidence": "high"}):
        with pytest.raises(ValueError, match=next(iter(options))):
            load_draft(tmp_path / "absent", **options)
    with pytest.raises(CheckpointError, match="an assistant.*load_draft"):
        jaxslide.load(drafter.write(tmp_path))


@pytest.mark.skipif(not CONFIGS.exists(), reason="needs the published configs")
@pytest.mark.parametrize(
    ("size", "millions", "clusters"), [("E2B", 78, 2048), ("E4B", 79, 2048), ("26B-A4B", 420, 0)]
)
def test_a_published_drafter_suits_its_own_size_alone(size, millions, clusters):
    config = describe_assistant(locate(CONFIGS / f"gemma-4-{size}-it-assistant"))
    weights = jax.tree.leaves(abstract_assistant(config, np.dtype("float32")).params)
    assert round(sum(each.size for each in weights) / 1e6) == millions
    assert config.num_centroids == clusters

    own = describe(locate(CONFIGS / f"gemma-4-{size}-it")).config
    check_drafts_for(config, own)
    for other in set(SIZES.values()) - {own}:
        with pytest.raises(ValueError, match=f"assistant of Gemma 4 {size[:3]}.*model is Gemma"):
            check_drafts_for(config, other)


def test_the_12bs_drafter_names_the_size_that_it_is_given(tmp_path):
    text = {"num_hidden_layers": 4, "hidden_size": 1024, "num_attention_heads": 16}
    text |= {"num_key_value_heads": 8, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
    top = {"model_type": "gemma4_unified_assistant", "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(top))
    config = describe_assistant(locate(tmp_path))
    check_drafts_for(config, Config.preset("gemma-4-12b"))
    for size, name in [("31b", "Gemma 4 31B"), ("12b", "Gemma 3 12B")]:
        with pytest.raises(ValueError, match=f"assistant of Gemma 4 12B, and the model is {name}"):
            check_drafts_for(config, Config.preset(size))
