"""Hugging Face folders as users have them, whole and damaged."""

import codecs
import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxslide
from jaxslide import CheckpointError
from tests.support.checks import close, multimodal, same_tree, torch_logits, transformers_model
from tests.support.tiny import Spec, ids

UP = "model.layers.1.mlp.up_proj.weight"
TABLE = "model.embed_tokens.weight"


@pytest.fixture
def small():
    return Spec.create()


def shard(spec, folder):
    """Two shards, with one layer split between them."""
    spec.write(folder)
    (folder / "model.safetensors").unlink()
    files = {
        name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(spec.weights)
    }
    for file in set(files.values()):
        save_file(
            {name: spec.weights[name] for name in files if files[name] == file}, folder / file
        )
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": files})
    )
    return folder


def logits(source):
    return jaxslide.load(source, dtype="float32")([ids(20)])[0][0]


@pytest.mark.parametrize("prefix", ["model.", "", "language_model.model.", "model.language_model."])
def test_every_layout_in_shards(small, tmp_path, prefix):
    weights = {prefix + name.removeprefix("model."): w for name, w in small.weights.items()}
    config = small.config
    if "language" in prefix:
        config = {"model_type": "gemma3", "text_config": config | {"tie_word_embeddings": False}}
        weights["vision_tower.vision_model.post_layernorm.bias"] = np.ones(4, np.float32)
    weights[f"{prefix}rotary_emb.inv_freq"] = np.ones(8, np.float32)
    close(logits(shard(Spec(config, weights), tmp_path)), small.logits(ids(20)))


@pytest.mark.parametrize("form", ["untied", "tied and differing", "tied and equal", "head only"])
def test_heads_as_transformers_reads_them(small, tmp_path, form):
    table = small.weights[TABLE]
    small.weights["lm_head.weight"] = (
        table[::-1].copy() if form[-3:] in ("ied", "ing") else table.copy()
    )
    small.config["tie_word_embeddings"] = form != "untied"
    if form == "head only":
        del small.weights[TABLE]
    expected = torch_logits(transformers_model(small.write(tmp_path / "in")), ids(20))
    close(logits(tmp_path / "in"), expected)
    jaxslide.save(jaxslide.load(tmp_path / "in", dtype="float32"), tmp_path / "out", format="hf")
    close(torch_logits(transformers_model(tmp_path / "out"), ids(20)), expected)


@pytest.mark.parametrize("stored", [jnp.bfloat16, np.float16])
def test_the_tensors_dtype_counts_and_not_the_configs(small, tmp_path, stored):
    small.weights = {name: w.astype(stored) for name, w in small.weights.items()}
    small.config["torch_dtype"] = "float32"
    close(logits(small.write(tmp_path)), small.logits(ids(20)))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_resaved_files_and_awkward_paths(model, tokenizer, folder, tmp_path, monkeypatch, encoding):
    copy = shutil.copytree(folder, tmp_path / "my models" / "gemma [é]")
    for name in ("config.json", "tokenizer_config.json"):
        reordered = dict(reversed(json.loads((copy / name).read_text()).items()))
        (copy / name).write_text(json.dumps(reordered, indent="\t"), encoding, newline="\r\n")
    for name in ("tokenizer.json", "chat_template.jinja"):
        (copy / name).write_bytes(
            codecs.BOM_UTF8 + (copy / name).read_bytes().replace(b"\n", b"\r\n")
        )
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    hello = [{"role": "user", "content": "Hello"}]
    for source in ("~/my models/gemma [é]", "my models/gemma [é]/"):
        same_tree(jaxslide.load(source, dtype="float32"), model)
        assert jaxslide.encode(jaxslide.load_tokenizer(source), hello) == jaxslide.encode(
            tokenizer, hello
        )


def test_a_repositorys_code_is_never_run(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for name in ("config.json", "tokenizer_config.json"):
        mapping = {
            "auto_map": {"AutoTokenizer": ["custom.T", "custom.T"], "AutoConfig": "custom.C"}
        }
        (copy / name).write_text(json.dumps(json.loads((copy / name).read_text()) | mapping))
    assert jaxslide.load(copy).config.vocab_size == len(jaxslide.load_tokenizer(copy))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "name, value, cause",
    [
        (UP, None, "missing tensor layers.1.mlp.up_proj.weight"),
        (UP, np.zeros((32, 48), np.float32), r"up_proj.weight has shape \[32, 48\].*\[48, 32\]"),
        (TABLE, np.zeros((400, 32), np.float32), r"embed_tokens.weight has shape \[400, 32\]"),
        (UP, np.full((48, 32), np.nan, np.float32), "up_proj.weight holds NaN"),
        (UP, np.full((48, 32), -np.inf, jnp.bfloat16), "up_proj.weight holds NaN or infinity"),
        (UP, np.zeros((768, 1), np.uint8), "already quantized"),
        (UP, np.zeros((48, 32), jnp.float8_e4m3fn), "already quantized"),
        (UP + "_scale_inv", np.ones(1, np.float32), "unexpected tensor .*weight_scale_inv"),
        ("model.layers.2.mlp.up_proj.weight", np.ones(1, np.float32), "unexpected tensor layers.2"),
        (UP.removeprefix("model."), np.ones(1, np.float32), "twice"),
    ],
)
def test_bad_tensors_are_named(small, tmp_path, name, value, cause):
    small.weights = {k: w for k, w in (small.weights | {name: value}).items() if w is not None}
    with pytest.raises(CheckpointError, match=cause):
        jaxslide.load(shard(small, tmp_path))


SECOND = "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize(
    "file, damage, cause",
    [
        (SECOND, None, f"missing the shard {SECOND}"),
        (SECOND, lambda data: data[:-10], "truncated"),
        (SECOND, lambda data: b"", "truncated"),
        (SECOND, lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (
            INDEX,
            lambda data: data.replace(b'"model-00002', b'"../model-00002'),
            "outside its folder",
        ),
        (INDEX, lambda data: data.replace(b'"model-00002', b'"/model-00002'), "outside its folder"),
        (INDEX, lambda data: b"{}", "no weight_map"),
        (INDEX, None, "Pickled weights"),
        ("config.json", None, "no config.json"),
        ("config.json", lambda data: data[:-5], "Cannot read .*config.json"),
        ("config.json", lambda data: b"[]", "JSON object"),
    ],
)
def test_damaged_files_are_named(small, tmp_path, file, damage, cause):
    path = shard(small, tmp_path) / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(CheckpointError, match=cause):
        jaxslide.load(tmp_path)


def test_sources_that_are_no_checkpoint(folder, tmp_path):
    for source, cause in [
        (tmp_path / "absent", "does not exist"),
        ("./absent", "does not exist"),
        ("gemma-3-1b-it", "hub id such as"),
        (folder / "config.json", "is a file"),
        ("", "Expected a hub id"),
    ]:
        with pytest.raises(CheckpointError, match=cause):
            jaxslide.load(source)
    with pytest.raises(CheckpointError, match="no tokenizer.json"):
        jaxslide.load_tokenizer(tmp_path)


@pytest.mark.parametrize("original_format", [True, False])
def test_the_text_part_of_what_transformers_saves(small, tmp_path, original_format):
    theirs = multimodal(small)
    theirs.save_pretrained(tmp_path, save_original_format=original_format, max_shard_size="50KB")
    close(logits(tmp_path), torch_logits(theirs, ids(20)))
