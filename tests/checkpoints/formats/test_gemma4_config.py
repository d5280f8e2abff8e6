"""Gemma 4's config.json in both forms, what is refused, and its generation settings."""

import copy
import json

import pytest

import jaxslide
from jaxslide import CheckpointError, Config
from jaxslide.checkpoints.formats.hf_config import config_json, parse_config
from jaxslide.checkpoints.formats.hf_generation import parse_stop_tokens
from jaxslide.core.config import EXPERT_FIELDS, layer_configs
from tests.support.gemma4_text import CONFIGS
from tests.support.tiny import GLOBAL, LOCAL

PRESETS = {"E2B": "e2b", "E4B": "e4b", "12B": "gemma-4-12b", "26B-A4B": "26b", "31B": "31b"}
TEXT = {"model_type": "gemma4_text"}
TWO_GLOBAL = {"num_hidden_layers": 4, "layer_types": [LOCAL, GLOBAL] * 2}
needs_published = pytest.mark.skipif(not CONFIGS.is_dir(), reason="needs the published configs")


def agrees_with_transformers(top):
    """Raise unless both read `top` alike. Returns what transformers would save for it."""
    pytest.importorskip("torch")
    from transformers import AutoConfig

    ours = parse_config(top)
    whole = AutoConfig.for_model(**copy.deepcopy(top))
    theirs = whole.get_text_config()
    assert list(ours.layer_types) == theirs.layer_types
    for layer, kind, own in zip(
        layer_configs(ours), ours.layer_types, theirs.per_layer_config, strict=True
    ):
        rope = own.rope_parameters[kind]
        assert layer.rope_theta == rope["rope_theta"]
        assert layer.rope_scaling_factor == rope.get("factor", 1)
        assert layer.partial_rotary_factor == rope.get("partial_rotary_factor", 1)
        assert layer.head_dim == own.head_dim
        assert layer.num_key_value_heads == own.num_key_value_heads
    of_all = theirs.per_layer_config[0]
    for name in vars(ours).keys() & vars(of_all).keys() - {"layer_types", "model_type"}:
        if name != "hidden_size_per_layer_input" or "unified" not in top["model_type"]:
            is_unused = name in EXPERT_FIELDS and not getattr(of_all, "enable_moe_block", False)
            assert getattr(ours, name) == (0 if is_unused else getattr(of_all, name)), name
    return json.loads(whole.to_json_string())


@needs_published
@pytest.mark.parametrize("size", PRESETS)
def test_published_configs_are_the_presets_in_both_forms(size):
    top = json.loads((CONFIGS / f"gemma-4-{size}-it/config.json").read_text())
    saved_again = agrees_with_transformers(top)
    assert "per_layer_config" in saved_again["text_config"]
    assert parse_config(top) == parse_config(saved_again) == Config.preset(PRESETS[size])
    assert parse_stop_tokens(top, {}) == (1, 106, 50)


@needs_published
def test_a_published_assistant_is_named():
    with pytest.raises(CheckpointError, match="an assistant"):
        jaxslide.load(CONFIGS / "gemma-4-E2B-it-assistant")


@pytest.mark.parametrize("model_type", ["gemma4_text", "gemma4_unified_text"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_hidden_layers": 8},  # whose last layer is forced to be global
        {"num_hidden_layers": 2, "layer_types": [LOCAL, LOCAL]},
        {"num_global_key_value_heads": 2},
        {"num_global_key_value_heads": 2, "attention_k_eq_v": True, "global_head_dim": 64},
        {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 8},
        {"enable_moe_block": False, "num_experts": 4, "top_k_experts": 2},
        {"per_layer_config": None},
        {"per_layer_config": {}, "global_head_dim": 64},
        TWO_GLOBAL | {"per_layer_config": {i: {"num_key_value_heads": 2} for i in ("01", "03")}},
    ],
    ids=str,
)
def test_defaults_and_both_forms_are_read_as_transformers_reads_them(model_type, settings):
    agrees_with_transformers({"model_type": model_type} | settings)


def test_only_the_12bs_class_has_no_per_layer_embeddings():
    for model_type, size in [("gemma4", 8), ("gemma4_unified", 0)]:
        top = {"model_type": model_type, "text_config": {"hidden_size_per_layer_input": 8}}
        assert parse_config(top).hidden_size_per_layer_input == size
    assert parse_config(TEXT).hidden_size_per_layer_input == 256


@pytest.mark.parametrize(
    "config",
    [
        *map(Config.preset, PRESETS.values()),
        Config.preset("e2b").replace(global_head_dim=None),
        Config.preset("e4b").replace(num_global_key_value_heads=1),
        Config.preset("e4b").replace(rope_scaling_factor=8, rope_local_scaling_factor=2),
    ],
)
def test_a_written_config_reads_back_in_both_libraries(config):
    written = json.loads(json.dumps(config_json(config, "bfloat16", (1,))))
    assert parse_config(written) == config
    agrees_with_transformers(written)


def rope(kind, **settings):
    default = {"rope_type": "default"}
    return {"rope_parameters": {LOCAL: default, GLOBAL: default} | {kind: settings}}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"enable_moe_block": True, "num_experts": 4}, "enable_moe_block, and lacks top_k_experts"),
        ({"model_type": "gemma4_assistant"}, "assistant"),
        ({"model_type": "gemma4_unified_assistant"}, "assistant"),
        ({"model_type": "gemma4_audio"}, "gemma4_audio.*Gemma 3 and Gemma 4"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention=all"),
        ({"vocab_size_per_layer_input": 1000}, "vocab_size_per_layer_input is 1000"),
        ({"quantization_config": {"quant_method": "gemma"}}, "2-, 4- and 8-bit"),
        (rope(GLOBAL, rope_type="yarn", factor=4), "yarn"),
        (rope(GLOBAL, rope_type="default", partial_rotary_factor=0.5), "partial_rotary_factor"),
        (rope(LOCAL, rope_type="proportional", partial_rotary_factor=0.5), "partial_rotary_factor"),
        ({"per_layer_config": {"0": {"head_dim": 64}}}, "layer 0 head_dim=64"),
        ({"per_layer_config": {"29": {"skip": ["mlp"]}}}, "layer 29 skip"),
        ({"per_layer_config": {"2": {"sliding_window": 4}}}, "layer 2 sliding_window=4"),
        (TWO_GLOBAL | {"per_layer_config": {"3": {"head_dim": 64}}}, "layer 1 head_dim=256"),
        ({"per_layer_config": {"30": {}}}, "per_layer_config.*'30'"),
        ({"per_layer_config": {"last": {}}}, "per_layer_config.*'last'"),
        ({"num_kv_shared_layers": 28}, "num_kv_shared_layers=28"),
        ({"num_kv_shared_layers": -1}, "num_kv_shared_layers"),
    ],
)
def test_refusals_need_only_the_config(tmp_path, settings, cause):
    (tmp_path / "config.json").write_text(json.dumps(TEXT | settings))
    with pytest.raises(CheckpointError, match=cause):
        jaxslide.load(tmp_path)


def test_images_are_refused_with_only_the_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma4"}))
    with pytest.raises(CheckpointError, match="Gemma 4.* images and audio are not supported"):
        jaxslide.load(tmp_path, vision=True)


@pytest.mark.parametrize(
    ("settings", "generation", "expected"),
    [
        ({"eos_token_id": [1, 106]}, {}, (1, 106, 50)),
        ({"eos_token_id": [1, 106]}, {"top_k": 64}, (1, 106, 50)),
        ({"eos_token_id": [1, 50, 106]}, {}, (1, 50, 106)),
        ({"eos_token_id": [1, 106]}, {"eos_token_id": [1, 106]}, (1, 106)),
        ({"eos_token_id": 1}, {}, (1,)),  # a base model
        ({"eos_token_id": [1, 106], "model_type": "gemma3_text"}, {}, (1, 106)),
        (
            {"eos_token_id": [1, 106], "vocab_size": 384, "hidden_size_per_layer_input": 0},
            {},
            (1, 106),
        ),
    ],
)
def test_a_chat_model_stops_after_a_tool_call(settings, generation, expected):
    assert parse_stop_tokens(TEXT | settings, generation) == expected
