"""Every spelling of config.json, and every look-alike."""

import json
import os
from pathlib import Path

import pytest

import jaxslide
from jaxslide import CheckpointError, Sampler
from jaxslide.checkpoints.formats.hf_config import config_json, parse_config
from tests.support.checks import close, torch_logits, transformers_model
from tests.support.tiny import GLOBAL, LOCAL, Spec, ids

REAL = Path(os.environ.get("JAXSLIDE_TEST_CONFIGS", Path(__file__).parents[4] / "shared/configs"))
LINEAR = {"rope_type": "linear", "factor": 8.0}
NESTED = {GLOBAL: {"rope_theta": 5e5, **LINEAR}, LOCAL: {"rope_theta": 2e4, "rope_type": "default"}}


def parsed(**settings):
    return parse_config({"model_type": "gemma3_text", **settings})


def test_a_sparse_text_config_takes_transformers_defaults():
    sparse = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    sparse |= {"rope_scaling": LINEAR, "sliding_window": 1024, "model_type": "gemma3_text"}
    config = parse_config({"model_type": "gemma3", "text_config": sparse})
    assert (config.vocab_size, config.head_dim, config.query_pre_attn_scalar) == (262208, 256, 256)
    assert (config.num_attention_heads, config.num_key_value_heads) == (8, 4)
    assert [i for i, window in enumerate(config.windows) if not window] == [5, 11, 17, 23, 29]
    assert (config.rope_scaling_factor, config.rope_local_scaling_factor) == (8, 1)


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 5e5, "rope_local_base_freq": 20000, "rope_scaling": LINEAR},
        {"rope_parameters": NESTED},
        {"rope_parameters": NESTED, "rope_theta": 1.0, "rope_scaling": None},
        {
            "rope_parameters": NESTED | {GLOBAL: {"rope_theta": 5e5, "rope_type": "default"}},
            "rope_scaling": LINEAR,
        },
        # transformers silently drops the scaling of these two.
        {"rope_parameters": {"rope_theta": 5e5, **LINEAR}, "rope_local_base_freq": 2e4},
        {
            "rope_theta": 5e5,
            "rope_local_base_freq": 2e4,
            "rope_scaling": {"type": "linear", "factor": 8},
        },
    ],
)
def test_rope_spellings(spelling):
    config = parsed(**spelling)
    assert (config.rope_theta, config.rope_scaling_factor) == (5e5, 8)
    assert (config.rope_local_base_freq, config.rope_local_scaling_factor) == (2e4, 1)


@pytest.mark.parametrize(
    "spelling",
    [
        {"sliding_window_pattern": 2},
        {"_sliding_window_pattern": 2},
        {
            "layer_types": [LOCAL, GLOBAL] * 2,
            "sliding_window_pattern": 6,
            "_sliding_window_pattern": 6,
        },
    ],
)
def test_pattern_spellings(spelling):
    assert list(parsed(num_hidden_layers=4, **spelling).layer_types) == [LOCAL, GLOBAL] * 2


def test_rare_settings_match_transformers_in_and_out(tmp_path):
    rope = NESTED | {LOCAL: {"rope_theta": 2e4, "rope_type": "linear", "factor": 2.0}}
    settings = {"rope_parameters": rope, "rope_scaling": None, "final_logit_softcapping": 2.0}
    folder = Spec.create(rms_norm_eps=1e-2, **settings).write(tmp_path / "in")
    model = jaxslide.load(folder, dtype="float32")
    jaxslide.save(model, tmp_path / "out", format="hf")
    for each in (folder, tmp_path / "out"):
        close(model([ids(20)])[0][0], torch_logits(transformers_model(each), ids(20)))


@pytest.mark.parametrize(
    "settings, cause",
    [
        *[
            ({"model_type": name}, name)
            for name in ("gemma2", "gemma3n", "gemma3n_text", "gemma5", "t5gemma2")
        ],
        ({"model_type": None}, "model_type"),
        ({"use_bidirectional_attention": True}, "EmbeddingGemma"),
        ({"architectures": ["Gemma3TextForSequenceClassification"]}, "no language head"),
        ({"quantization": {"bits": 4}}, "quantized.*MLX"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized.*awq"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_activation": "silu"}, "silu"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "yarn"),
        ({"rope_scaling": {"factor": 8}}, "no rope_type"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_hidden_layers": 10**9}, "up to 512"),
        ({"hidden_size": -1}, "positive"),
        ({"intermediate_size": [1, 2]}, "intermediate_size"),
        ({"layer_types": [LOCAL]}, "26 layers"),
        ({"num_key_value_heads": 3}, "multiple"),
        ({"eos_token_id": "end"}, "eos_token_id"),
    ],
)
def test_refusals_need_only_the_config(tmp_path, settings, cause):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3_text"} | settings))
    with pytest.raises(CheckpointError, match=cause):
        jaxslide.load(tmp_path)


@pytest.mark.parametrize(
    "generation, stop_tokens, sampler",
    [
        (None, (1, 50), Sampler(temperature=0)),
        ({"eos_token_id": 7, "top_k": 3}, (7,), Sampler(temperature=0)),
        (
            {"eos_token_id": [1, 106], "do_sample": True, "top_k": 64, "top_p": 0.95},
            (1, 106),
            Sampler(top_k=64, top_p=0.95),
        ),
    ],
)
def test_generation_settings_come_from_the_right_file(tmp_path, generation, stop_tokens, sampler):
    folder = Spec.create(layer_types=[LOCAL], eos_token_id=[1, 50]).write(tmp_path / "in")
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    jaxslide.save(jaxslide.load(folder), tmp_path / "out")
    for each in (folder, tmp_path / "out"):
        model = jaxslide.load(each)
        assert (model.stop_tokens, model.sampler) == (stop_tokens, sampler)


@pytest.mark.skipif(not REAL.is_dir(), reason="needs a folder of published configs")
def test_published_configs_are_read_as_transformers_reads_them():
    from transformers import Gemma3Config, Gemma3TextConfig

    paths = sorted(REAL.glob("*.config.json"))
    assert paths
    for path in paths:
        top = json.loads(path.read_text())
        if path.name.startswith("refuse."):
            with pytest.raises(CheckpointError):
                parse_config(top)
            continue
        ours = parse_config(top)
        for stored in (top, config_json(ours, "bfloat16", (1,))):
            kind = Gemma3Config if stored["model_type"] == "gemma3" else Gemma3TextConfig
            theirs = kind.from_dict(json.loads(json.dumps(stored))).get_text_config()
            for name in vars(ours).keys() & vars(theirs).keys() - {"layer_types"}:
                assert getattr(ours, name) == getattr(theirs, name), (path.name, name)
            assert list(ours.layer_types) == theirs.layer_types
            rope = theirs.rope_parameters
            assert ours.rope_scaling_factor == rope[GLOBAL].get("factor", 1)
            assert (ours.rope_theta, ours.rope_local_base_freq) == (
                rope[GLOBAL]["rope_theta"],
                rope[LOCAL]["rope_theta"],
            )
