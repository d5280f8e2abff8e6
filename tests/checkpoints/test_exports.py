"""What other programs find in the folders that jaxslide writes."""

import json
import shutil

import pytest

import jaxslide
from jaxslide.checkpoints.convert import convert
from tests.support import tiny
from tests.support.compilations import nothing_compiles


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def edit(path, **changes):
    path.write_text(json.dumps((read(path) if path.exists() else {}) | changes))


@pytest.fixture
def source(folder, tmp_path):
    """With the files and keys of a published base model."""
    folder = shutil.copytree(folder, tmp_path / "source")
    (folder / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<pad>")
    edit(folder / "tokenizer_config.json", tokenizer_class="GemmaTokenizer", legacy=False)
    edit(folder / "special_tokens_map.json", pad_token={"content": "<pad>"}, eos_token="<eos>")
    edit(folder / "config.json", torch_dtype="bfloat16", unsloth_fixed=True, auto_map={"a": "b.C"})
    edit(folder / "generation_config.json", cache_implementation="hybrid", temperature=0.6)
    return folder


@pytest.mark.parametrize("route", ["save", "convert", "save, then convert"])
def test_the_sources_files_and_keys_are_kept_and_a_turn_ends(source, tmp_path, route):
    out, start = tmp_path / "out", source
    if "save" in route:
        start, format = (out, "hf") if route == "save" else (tmp_path / "orbax", "orbax")
        model, tokenizer = jaxslide.load(source, dtype="float32"), jaxslide.load_tokenizer(source)
        jaxslide.save(model, start, format=format, tokenizer=tokenizer)
    if "convert" in route:
        convert(start, out, format="hf", verify=True)

    for name in ("tokenizer.model", "chat_template.jinja"):
        assert (out / name).read_bytes() == (source / name).read_bytes()
    for name in ("tokenizer.json", "special_tokens_map.json"):
        assert read(out / name) == read(source / name)
    settings = read(out / "tokenizer_config.json")
    assert (settings["tokenizer_class"], settings["legacy"]) == ("GemmaTokenizer", False)
    assert (settings["add_bos_token"], settings["add_eos_token"]) == (True, False)
    assert settings["added_tokens_decoder"]["106"]["content"] == "<end_of_turn>"

    ids = {"eos_token_id": [1, 106], "bos_token_id": 2, "pad_token_id": 0}
    config = read(out / "config.json")
    assert config.items() >= (ids | {"torch_dtype": "float32", "unsloth_fixed": True}).items()
    assert "auto_map" not in config
    assert read(out / "generation_config.json") == read(source / "generation_config.json") | ids


def test_the_callers_changes_win(source, tmp_path):
    model, tokenizer = jaxslide.load(source), jaxslide.load_tokenizer(source)
    tokenizer.add_special_tokens({"pad_token": "<unk>", "extra_special_tokens": ["<end>"]})
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    model = model.replace(sampler=jaxslide.Sampler(min_p=0.5))
    jaxslide.save(model, out := tmp_path / "out", format="hf", tokenizer=tokenizer)

    settings = read(out / "tokenizer_config.json")
    assert settings["chat_template"] == tokenizer.chat_template
    assert settings["additional_special_tokens"] == ["<end>"]  # transformers 4's name
    assert "extra_special_tokens" not in settings
    assert read(out / "special_tokens_map.json") == {"pad_token": "<unk>", "eos_token": "<eos>"}
    assert read(out / "added_tokens.json") == {"<end>": tiny.VOCAB}
    again = jaxslide.load_tokenizer(out)
    assert (again.pad_token, again.encode("<end>")) == ("<unk>", [2, tiny.VOCAB])
    assert jaxslide.load(out).sampler == model.sampler


def test_a_tokenizer_whose_source_is_gone_is_saved_with_a_warning(source, tmp_path):
    model, tokenizer = jaxslide.load(source), jaxslide.load_tokenizer(source)
    shutil.rmtree(source)
    with pytest.warns(UserWarning, match="without its source's tokenizer.model"):
        jaxslide.save(model, tmp_path / "out", format="hf", tokenizer=tokenizer)
    settings = read(tmp_path / "out/tokenizer_config.json")
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"


def test_kept_keys_compile_nothing(source, model):
    model([tiny.ids(20)])
    with_more_keys = jaxslide.load(source, dtype="float32")
    with nothing_compiles():
        with_more_keys([tiny.ids(20)])


def test_the_keys_of_a_multimodal_source_with_and_without_its_tower(seeing, tmp_path):
    source = shutil.copytree(seeing.folder, tmp_path / "source")
    config = read(source / "config.json")
    parts = {
        name: config[name] | {f"in {name}": "kept"} for name in ("text_config", "vision_config")
    }
    edit(source / "config.json", note="kept", **parts)
    convert(source, tmp_path / "whole", format="hf")
    whole = read(tmp_path / "whole/config.json")
    assert whole["note"] == "kept" and all(whole[name][f"in {name}"] == "kept" for name in parts)
    jaxslide.save(jaxslide.load(source), tmp_path / "text", format="hf")
    text = read(tmp_path / "text/config.json")
    assert (text["note"], text["in text_config"]) == ("kept", "kept")
    assert not {"vision_config", "image_token_index"} & text.keys()


def test_another_tokenizer_leaves_the_image_settings(seeing, tokenizer, tmp_path):
    source = shutil.copytree(seeing.folder, tmp_path / "source")
    edit(source / "preprocessor_config.json", pan_and_scan_max_num_crops=3)
    convert(source, tmp_path / "out", format="hf", tokenizer=tokenizer)
    assert read(tmp_path / "out/preprocessor_config.json")["pan_and_scan_max_num_crops"] == 3
