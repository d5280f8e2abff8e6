import numpy as np
import pytest

from jaxslide import Config
from jaxslide.core.config import layer_configs


def test_a_preset_is_changed_in_a_copy():
    published = Config.preset("4B")
    changed = published.replace(sliding_window=np.int64(256))
    assert (published.sliding_window, published.num_hidden_layers) == (1024, 34)
    assert changed.windows[:6] == (256,) * 5 + (None,)
    assert changed.replace(sliding_window=1024) == Config.preset("4b")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"sliding_window": 0}, "sliding_window must be an integer above 0"),
        ({"hidden_size": 64.5}, "hidden_size must be an integer"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"num_kv_shared_layers": 2}, "Gemma 3 has no num_kv_shared_layers. It needs model_type="),
        ({"model_type": "gemma2"}, "model_type must be 'gemma3_text' or 'gemma4_text'"),
        ({"num_hidden_layers": 2}, "no field num_hidden_layers. It has .*layer_types"),
    ],
)
def test_bad_changes_are_named(changes, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        Config.preset("4b").replace(**changes)


def test_an_unknown_preset_lists_the_others():
    with pytest.raises(ValueError, match="'2b'. Choose from 270m, 1b, 4b, 12b, 27b"):
        Config.preset("2b")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_kv_shared_layers": 31}, "no full_attention layer makes keys"),
        ({"num_kv_shared_layers": -1}, "num_kv_shared_layers must be an integer"),
        ({"global_head_dim": 511}, "global_head_dim must be even"),
        ({"num_global_key_value_heads": 3}, "multiple of num_global_key_value_heads"),
        ({"partial_rotary_factor": 2}, "from 0 to 1"),
        ({"num_experts": 4}, "Set all of num_experts, top_k_experts, moe_intermediate_size"),
        ({"num_experts": 4, "top_k_experts": 5, "moe_intermediate_size": 8}, "at most num_experts"),
    ],
)
def test_bad_changes_of_gemma_4_are_named(changes, cause):
    with pytest.raises(ValueError, match=cause):
        Config.preset("e2b").replace(**changes)


@pytest.mark.parametrize(("size", "owners"), [("E2B", {13, 14}), ("gemma-4-e4b", {22, 23})])
def test_sharing_layers_read_the_last_owner_of_their_type(size, owners):
    layers = layer_configs(Config.preset(size))
    sharing = layers[max(owners) + 1 :]
    assert {layer.keys_from for layer in sharing} == owners
    assert all(layer.window == layers[layer.keys_from].window for layer in sharing)


def test_the_26b_is_known_with_and_without_its_active_size():
    names = ["26b", "26b-a4b", "gemma-4-26b", "google/gemma-4-26B-A4B-it"]
    assert {Config.preset(name).num_experts for name in names} == {128}
    with pytest.raises(ValueError, match="no preset '31b-a4b'"):
        Config.preset("31b-a4b")


def test_a_size_that_both_generations_have_is_gemma_3s_unless_it_says_otherwise():
    assert Config.preset("12b") == Config.preset("gemma-3-12b") != Config.preset("gemma-4-12b")
    with pytest.raises(ValueError, match="no preset 'gemma-4-27b'"):
        Config.preset("gemma-4-27b")
