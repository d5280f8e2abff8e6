import json
import shutil

import pytest

import jaxslide
from jaxslide import Sampler

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def load(folder, tmp_path):
    def load(**settings):
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
        (tmp_path / "generation_config.json").write_text(json.dumps(settings))
        return jaxslide.load(tmp_path)

    return load


def test_top_k_is_transformers_default_unless_it_is_switched_off(load):
    assert load(do_sample=True).sampler == Sampler(top_k=50)
    assert load(do_sample=True, top_k=0).sampler == Sampler()
    assert load(do_sample=True, top_k=None).sampler == Sampler()


@pytest.mark.parametrize(
    "setting",
    [
        {"suppress_tokens": [5]},
        {"forced_bos_token_id": 0},
        {"min_new_tokens": 1},
        {"num_beams": 4},
        {"max_length": 100},
        {"a_setting_of_the_future": 1},
    ],
    ids=str,
)
def test_a_setting_that_is_not_applied_is_named(load, setting):
    with pytest.warns(UserWarning, match=f"does not apply: {next(iter(setting))}="):
        load(**setting)


def test_settings_that_change_nothing_are_not(load):
    neutral = {"num_beams": 1, "length_penalty": 1.0, "max_length": 2048, "suppress_tokens": None}
    notes = {"cache_implementation": "hybrid", "transformers_version": "4.50", "pad_token_id": 0}
    assert load(**neutral, **notes).sampler.temperature == 0


def test_an_adapters_own_settings_count(model, folder, tmp_path):
    model = model.with_lora(2).replace(sampler=Sampler(top_k=5), stop_tokens=(1, 9))
    jaxslide.save(model, tmp_path, format="peft")
    loaded = jaxslide.load(folder, adapter=tmp_path)
    assert (loaded.sampler, loaded.stop_tokens) == (model.sampler, model.stop_tokens)
