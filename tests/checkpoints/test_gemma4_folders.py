"""Gemma 4's weights in and out: against transformers and PEFT, and through each stored format."""

import json
import runpy
import shutil

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file, save_file

import jaxslide
from jaxslide import CacheError, CheckpointError
from jaxslide.checkpoints.convert import convert
from jaxslide.checkpoints.reading import describe
from jaxslide.checkpoints.sources import locate
from jaxslide.cli.main import main
from tests.support import gemma4, gemma4_text, tiny
from tests.support.checks import close, rows, same_tree, torch_logits, transformers_model
from tests.support.gemma4_folders import TEXT_IDS, as_published, write_multimodal

pytestmark = pytest.mark.filterwarnings("error::UserWarning:jaxslide")
LONG_WITH_TORCH = [pytest.mark.long, pytest.mark.torch]
IDS = tiny.ids(20, vocab=TEXT_IDS)
REFERENCES = gemma4_text.CONFIGS.parent / "tiny.py"


def load(source, **options):
    return jaxslide.load(source, dtype="float32", **options)


@pytest.fixture(scope="module")
def e2b():
    return gemma4.Spec.create("e2b")


@pytest.fixture(scope="module")
def plain(e2b, tmp_path_factory):
    folder = e2b.write(tmp_path_factory.mktemp("plain"))
    gemma4_text.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def published(e2b, tmp_path_factory):
    return as_published(e2b, write_multimodal(e2b, tmp_path_factory.mktemp("published")))


def test_a_plain_folder_has_the_references_logits(plain, e2b):
    close(load(plain)([IDS])[0][0], e2b.logits(IDS))


@pytest.mark.parametrize(
    ("flavour", "unified"),
    [("e2b", False), ("e4b", False), ("dense", False), ("dense", True), ("moe", False)],
)
def test_multimodal_folders_give_their_decoder_in_and_out(flavour, unified, tmp_path):
    spec = gemma4.Spec.create(flavour)
    expected = load(spec.write(tmp_path / "plain"))
    source = write_multimodal(spec, tmp_path / "source", unified)
    close(torch_logits(transformers_model(source), IDS), spec.logits(IDS))
    same_tree(load(source), expected)
    assert describe(locate(source)).config == expected.config

    with pytest.warns(UserWarning, match="Only the text decoder .* vision and audio"):
        convert(source, tmp_path / "orbax", verify=True)
    convert(tmp_path / "orbax", tmp_path / "converted", format="hf", verify=True)
    jaxslide.save(load(as_published(spec, source)), tmp_path / "saved", format="hf")
    for name in ("converted", "saved"):
        same_tree(load(tmp_path / name), expected)
        close(torch_logits(transformers_model(tmp_path / name), IDS), spec.logits(IDS))
        keys = json.loads((tmp_path / name / "config.json").read_text())
        assert not [key for key in keys if "audio" in key or "vision" in key or "image" in key]


def test_the_command_says_what_it_leaves_behind(published, tmp_path, capsys):
    with pytest.warns(UserWarning, match="converted and checked.*left behind"):
        convert(published, tmp_path / "out", format="hf", verify=True)
    assert main(["convert", str(tmp_path / "out"), str(tmp_path / "again")]) == 0
    assert "left behind" not in capsys.readouterr().err


def test_a_shard_with_nothing_but_towers_is_not_needed(published, plain, tmp_path):
    weights = load_file(published / "model.safetensors")
    shards = {name: "text" if "language_model" in name else "absent" for name in weights}
    save_file({name: weights[name] for name in shards if shards[name] == "text"}, tmp_path / "text")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    shutil.copy(published / "config.json", tmp_path)
    same_tree(load(tmp_path), load(plain))


def test_only_layers_that_share_may_lack_their_keys(tmp_path):
    for name in ("layers.2.self_attn.k_proj.weight", "layers.4.layer_scalar"):
        spec = gemma4.Spec.create("e2b")
        del spec.weights[f"model.{name}"]
        with pytest.raises(CheckpointError, match=f"missing tensor {name}"):
            load(spec.write(tmp_path))


@pytest.mark.long
@pytest.mark.torch
@pytest.mark.skipif(not REFERENCES.exists(), reason="needs transformers' tiny models")
@pytest.mark.parametrize("flavour", ["e2b", "e4b", "dense", "moe"])
def test_every_form_that_transformers_saves_has_its_logits(flavour, tmp_path):
    pytest.importorskip("torch")
    made = runpy.run_path(str(REFERENCES))
    models = [made["text_model"](flavour), made["multimodal_model"](flavour)]
    if flavour == "dense":
        models.append(made["unified_model"]())
    ids = made["tokens"](23)[0].tolist()
    for number, theirs in enumerate(models):
        for is_published in (False, True):
            folder = made["save"](theirs, tmp_path / f"{number} {is_published}", is_published)
            close(load(folder)([ids])[0][0], torch_logits(theirs, ids))


@pytest.mark.long
@pytest.mark.torch
@pytest.mark.parametrize("preset", ["e2b", "26b", "31b"])
def test_a_random_model_exports(preset, tmp_path):
    config = jaxslide.Config.preset(preset)
    sizes = {"vocab_size": tiny.VOCAB, "hidden_size": 32, "intermediate_size": 32, "head_dim": 8}
    sizes["moe_intermediate_size"] = min(config.moe_intermediate_size, 8)
    layers = {"layer_types": [tiny.LOCAL, tiny.GLOBAL] * 2, "sliding_window": 8}
    layers["num_kv_shared_layers"] = min(config.num_kv_shared_layers, 2)
    model = jaxslide.Gemma.random(config.replace(**sizes, **layers), 0, dtype="float32")
    jaxslide.save(model, tmp_path, format="hf")
    same_tree(load(tmp_path), model)
    close(torch_logits(transformers_model(tmp_path), IDS), model([IDS])[0][0])


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_quantized_weights_come_back_and_export_their_values(plain, e2b, quantize, tmp_path):
    model = load(plain, quantize=quantize)
    jaxslide.save(model, tmp_path / "saved")
    convert(plain, tmp_path / "converted", quantize=quantize, verify=True)
    for name in ("saved", "converted"):
        same_tree(load(tmp_path / name), model)
        assert describe(locate(tmp_path / name)).quantize == quantize

    convert(tmp_path / "saved", tmp_path / "hf", format="hf")
    expected = e2b.weights | tiny.matrices(model)
    same_tree(load_file(tmp_path / "hf/model.safetensors"), expected)
    table = "model.embed_tokens_per_layer.weight"
    close(expected[table], tiny.rounded(e2b.weights[table]), atol=1e-7)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_quantized_experts_come_back_and_export_their_values(quantize, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxslide.storage.tensors.BLOCK_VALUES", 7000)  # three experts, or six
    monkeypatch.setattr("jaxslide.checkpoints.precision._VALUES_AT_ONCE", 500)
    spec = gemma4.Spec.create("moe")
    model = load(spec.write(tmp_path / "plain"), quantize=quantize)
    jaxslide.save(model, tmp_path / "saved")
    convert(tmp_path / "plain", tmp_path / "converted", quantize=quantize, verify=True)
    for name in ("saved", "converted"):
        same_tree(load(tmp_path / name), model)

    convert(tmp_path / "saved", tmp_path / "hf", format="hf")
    values = tiny.matrices(model)
    same_tree(load_file(tmp_path / "hf/model.safetensors"), spec.weights | values)
    for name in ("gate_up_proj", "down_proj"):
        stack = f"model.layers.1.experts.{name}"
        close(values[stack], spec.weights[stack], atol=0.004 if quantize == "int8" else 0.15)


def test_an_export_stops_where_a_turn_ends_or_waits_for_a_tool(plain, tmp_path):
    convert(plain, tmp_path / "out", format="hf")
    ends = jaxslide.load_tokenizer(plain).convert_ids_to_tokens(load(tmp_path / "out").stop_tokens)
    assert ends == ["<eos>", "<turn|>", "<|tool_response>"]


@pytest.fixture(scope="module")
def suppressing(plain, e2b, tmp_path_factory):
    """A folder that suppresses the two likeliest tokens after `IDS`, and the tokens by rank."""
    ranked = np.argsort(-e2b.logits(IDS)[-1]).tolist()
    folder = shutil.copytree(plain, tmp_path_factory.mktemp("suppressing") / "model")
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": ranked[:2]}))
    return folder, ranked


def test_suppressed_tokens_are_never_chosen(suppressing):
    folder, ranked = suppressing
    assert rows(jaxslide.generate(load(folder), [IDS], max_new_tokens=1)) == [[ranked[2]]]


def test_suppressed_tokens_survive_every_format(suppressing, tmp_path):
    folder, ranked = suppressing
    model = load(folder)
    assert model.suppress_tokens == tuple(ranked[:2])
    for format in ("orbax", "hf"):
        convert(folder, tmp_path / format, format=format, verify=True)
        assert load(tmp_path / format).suppress_tokens == model.suppress_tokens
    for changed in [(), (7,)]:
        jaxslide.save(model.replace(suppress_tokens=changed), tmp_path / "saved", overwrite=True)
        assert load(tmp_path / "saved").suppress_tokens == changed

    adapted = model.with_lora(2).replace(suppress_tokens=())
    jaxslide.save(adapted, tmp_path / "peft", format="peft", base=folder)
    assert load(tmp_path / "peft").suppress_tokens == ()
    (tmp_path / "peft/generation_config.json").write_text('{"top_k": 3}')
    assert load(tmp_path / "peft").suppress_tokens == model.suppress_tokens


@pytest.mark.long
def test_suppressed_tokens_survive_a_finetune(suppressing, tmp_path):
    folder, ranked = suppressing
    (tmp_path / "data.txt").write_text("Once upon a time\n\nThe end\n\nMy name is Mira.\n")
    paths = [f"--model={folder}", f"--data={tmp_path / 'data.txt'}", f"--out={tmp_path / 'out'}"]
    assert main(["finetune", *paths, "--steps=1", "--batch-size=1", "--dtype=float32"]) == 0
    assert load(tmp_path / "out").suppress_tokens == tuple(ranked[:2])


def test_a_cache_opens_only_with_its_generation(plain, e2b, model, tmp_path):
    ours = load(plain)
    _, cache = ours([IDS[:10]], ours.init_cache(1, 32))
    jaxslide.save_cache(ours, cache, tmp_path / "4")
    logits, _ = ours([IDS[10:]], jaxslide.load_cache(ours, tmp_path / "4"))
    close(logits[0], e2b.logits(IDS)[10:])

    jaxslide.save_cache(model, model.init_cache(1, 32), tmp_path / "3")
    with pytest.raises(CacheError, match="model_type was gemma3_text, not gemma4_text"):
        jaxslide.load_cache(ours, tmp_path / "3")
    with pytest.raises(CacheError, match="model_type was gemma4_text, not gemma3_text"):
        jaxslide.load_cache(model, tmp_path / "4")


@pytest.mark.long
def test_a_conversation_and_a_training_state_come_back(plain, model, tokenizer, tmp_path):
    ours, own_tokenizer = load(plain), jaxslide.load_tokenizer(plain)
    chat = jaxslide.Chat(ours, own_tokenizer, max_new_tokens=12)
    chat.send("Hello")
    chat.save(tmp_path / "chat")
    again = jaxslide.Chat.load(ours, own_tokenizer, tmp_path / "chat", max_new_tokens=12)
    assert again.send("More") == chat.send("More") and again.messages == chat.messages
    with pytest.raises(CacheError, match="model_type"):
        jaxslide.Chat.load(model, tokenizer, tmp_path / "chat")

    def new_state(model, key):
        return jaxslide.TrainState.create(model.with_lora(2, key=key), optax.adam(0.1))

    jaxslide.save_state(new_state(ours, 1), tmp_path / "state")
    restored = jaxslide.load_state(new_state(ours, 2), tmp_path / "state")
    same_tree(restored.weights, new_state(ours, 1).weights)
    with pytest.raises(CheckpointError, match="other frozen weights"):
        jaxslide.load_state(new_state(model, 1), tmp_path / "state")


def with_peft(base, folder, target_modules="all-linear", **more):
    """Save a random adapter with PEFT, by default on every linear module, and return its logits."""
    peft = pytest.importorskip("peft")
    import torch

    torch.manual_seed(0)
    options = peft.LoraConfig(r=2, target_modules=target_modules, init_lora_weights=False, **more)
    model = peft.get_peft_model(transformers_model(base), options).eval()
    model.save_pretrained(folder, save_embedding_layers=False)
    return torch_logits(model, IDS)


@pytest.mark.parametrize(
    "layout", ["plain", "published", pytest.param("unified", marks=LONG_WITH_TORCH)]
)
def test_adapters_match_peft_in_and_out(layout, request, tmp_path):
    if layout == "unified":
        base = write_multimodal(gemma4.Spec.create("dense"), tmp_path / "base", unified=True)
    else:
        base = request.getfixturevalue(layout)
    expected = with_peft(base, tmp_path / "in")
    names = " ".join(load_file(tmp_path / "in/adapter_model.safetensors"))
    assert ("embed_vision" in names) == (layout != "plain")
    assert ("per_layer_model_projection" in names) == (layout != "unified")
    model = load(tmp_path / "in")
    close(model([IDS])[0][0], expected)

    from peft import PeftModel

    jaxslide.save(model, tmp_path / "out", format="peft", base=base)
    close(
        torch_logits(PeftModel.from_pretrained(transformers_model(base), tmp_path / "out"), IDS),
        expected,
    )
    jaxslide.save(model, tmp_path / "merged", format="hf")
    close(torch_logits(transformers_model(tmp_path / "merged"), IDS), expected)


@pytest.mark.long
@pytest.mark.torch
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_on_the_experts_or_the_router_is_honoured_or_refused_by_name(tmp_path):
    base = gemma4.Spec.create("moe").write(tmp_path / "base")
    dense = r".*\.(self_attn|mlp)\.\w+_proj"
    expected = with_peft(base, tmp_path / "whole", dense, modules_to_save=["router", "experts"])
    close(load(tmp_path / "whole")([IDS])[0][0], expected)

    with_peft(base, tmp_path / "router", ["router.proj"])
    with pytest.raises(CheckpointError, match=r"router\.proj\.lora_A.* is not LoRA on"):
        load(tmp_path / "router")
    with_peft(base, tmp_path / "experts", dense, target_parameters=["experts.down_proj"])
    with pytest.raises(CheckpointError, match=r"target_parameters=.*experts\.down_proj"):
        load(tmp_path / "experts")


def test_an_adapters_keys_for_layers_that_share_are_left_behind(plain, tmp_path):
    """Earlier versions of transformers gave those layers the modules, and never called them."""
    with_peft(plain, tmp_path)
    expected = load(tmp_path)
    path = tmp_path / "adapter_model.safetensors"
    weights = load_file(path)
    unused = {
        name.replace("layers.0", "layers.3"): np.full_like(factor, np.nan)
        for name, factor in weights.items()
        if "layers.0.self_attn.k_proj" in name or "layers.0.self_attn.v_proj" in name
    }
    assert len(unused) == 4
    save_file(weights | unused, path)
    same_tree(load(tmp_path), expected)


def test_a_mesh_gets_the_same_weights(plain):
    spread = load(plain, mesh=jax.make_mesh((2, 4), ("data", "model")))
    same_tree(spread.params, load(plain).params)
    table = spread.params["embed_tokens_per_layer"]["weight"]
    assert table.addressable_shards[0].data.shape[0] == tiny.VOCAB // 4
