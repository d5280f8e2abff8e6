"""`with_vocab`: new tokens, whose rows train beside LoRA and survive every format."""

import dataclasses
import json
from functools import partial

import jax
import numpy as np
import optax
import pytest

import jaxslide
from jaxslide import Batch, CheckpointError, Config, Gemma, TrainState, train_step
from jaxslide.core.quantization import INT4
from tests.support import tiny
from tests.support.checks import close, long, same_tree, torch_logits, transformers_model
from tests.support.tiny import VOCAB, ids

SIZE = VOCAB + 4
SGD = optax.sgd(1.0)
TOKENS = np.reshape(ids(24), (2, 12))
TOKENS[0, 3:6] = TOKENS[1, 8:11] = [VOCAB, VOCAB + 3, VOCAB + 1]
BATCH = Batch(TOKENS, np.ones((2, 12), bool))


def logits(model):
    return model(TOKENS)[0]


def as_if_trained(model):
    """Factors and new rows that are far from their first values."""
    model = model.with_vocab(SIZE).with_lora(2)
    noise = optax.tree.random_like(jax.random.key(0), model.adapter.params)
    return model.replace(adapter=model.adapter.replace(params=optax.tree.scale(0.05, noise)))


@pytest.fixture(params=["gemma3", long("gemma4"), long("untied")])
def base(request, model, folder, spec, load_gemma4, tmp_path_factory):
    """A model with a tied head, a per-layer table or a head of its own, and its folder."""
    if request.param == "gemma4":
        model, _, folder = load_gemma4()
    if request.param == "untied":
        weights = spec.weights | {
            "lm_head.weight": spec.weights["model.embed_tokens.weight"][::-1].copy()
        }
        untied = tiny.Spec(spec.config | {"tie_word_embeddings": False}, weights)
        folder = untied.write(tmp_path_factory.mktemp("untied"))
        model = jaxslide.load(folder, dtype="float32")
    return model, folder


def test_new_rows_start_as_the_mean_and_an_adapters_rows_replace_them(model, spec):
    def reference(rows):
        weights = spec.weights | {"model.embed_tokens.weight": np.vstack([table, rows])}
        return [dataclasses.replace(spec, weights=weights).logits(row) for row in TOKENS]

    table = spec.weights["model.embed_tokens.weight"]
    wide = model.with_vocab(SIZE).with_lora(2)
    assert wide.config.vocab_size == SIZE
    close(wide.params["embed_tokens"]["weight"][VOCAB:], [table.mean(0)] * 4, atol=1e-7)
    same_tree(model.with_lora(2).with_vocab(SIZE), wide)

    rows = as_if_trained(model).adapter.params["embed_tokens"]
    changed = wide.replace(
        adapter=wide.adapter.replace(params=wide.adapter.params | {"embed_tokens": rows})
    )
    close(logits(changed), reference(rows["lora_rows"]))
    wider = changed.with_vocab(SIZE + 1).adapter.params["embed_tokens"]["lora_rows"]
    close(wider, [*rows["lora_rows"], table.mean(0)], atol=1e-7)


def test_a_step_moves_the_new_rows_as_full_training_would_and_resumes(base, tmp_path):
    wide = base[0].with_vocab(SIZE)
    state = TrainState.create(wide.with_lora(2), SGD)
    stepped, loss = train_step(state, BATCH, microbatches=2)
    whole, whole_loss = train_step(TrainState.create(wide, SGD), BATCH)
    close(loss, whole_loss)
    tables = [name for name in wide.params if name.startswith(("embed", "lm_head"))]
    for name in tables:
        close(stepped.weights[name]["lora_rows"], whole.weights[name]["weight"][VOCAB:])
        assert (
            abs(stepped.weights[name]["lora_rows"] - state.weights[name]["lora_rows"]).max() > 1e-3
        )

    jaxslide.save_state(stepped, tmp_path)
    fresh = TrainState.create(base[0].with_vocab(SIZE).with_lora(2), SGD)
    same_tree(jaxslide.load_state(fresh, tmp_path), stepped)


def test_they_survive_merging_and_every_format(base, tmp_path):
    model, folder = base
    trained = as_if_trained(model)
    expected = logits(trained)
    assert abs(expected - logits(trained.without_lora()))[..., VOCAB:].max() > 0.1
    close(logits(trained.merged()), expected)
    for format in ("orbax", "hf", "peft"):
        jaxslide.save(trained, tmp_path / format, format=format, base=folder)
    same_tree(jaxslide.load(tmp_path / "orbax", dtype="float32"), trained)
    close(logits(jaxslide.load(tmp_path / "hf", dtype="float32")), expected)
    for source, adapter in [(tmp_path / "peft", None), (folder, tmp_path / "orbax")]:
        loaded = jaxslide.load(source, adapter=adapter, dtype="float32")
        same_tree(loaded.adapter, trained.adapter)
        close(logits(loaded), expected)


@pytest.mark.long
def test_transformers_and_peft_agree_about_the_exports(base, tmp_path):
    peft = pytest.importorskip("peft")
    trained = as_if_trained(base[0])
    for format in ("hf", "peft"):
        jaxslide.save(trained, tmp_path / format, format=format)
    resized = transformers_model(base[1])
    resized.resize_token_embeddings(SIZE, mean_resizing=False)
    adapted = peft.PeftModel.from_pretrained(resized, tmp_path / "peft")
    for theirs in (transformers_model(tmp_path / "hf"), adapted):
        close(logits(trained)[0], torch_logits(theirs, TOKENS[0].tolist()), atol=3e-4)


@pytest.mark.parametrize("quantize", ["int8", long("int4")])
def test_on_a_quantized_base_the_new_rows_are_never_rounded(base, quantize, tmp_path):
    model = base[0].quantized(quantize)
    trained = as_if_trained(model)
    table = trained.params["embed_tokens"]
    same_tree(jax.tree.map(lambda part: part[:VOCAB], table), model.params["embed_tokens"])
    expected = logits(trained)
    atol = 3e-3 if quantize == "int4" else 1e-4  # a CPU's int4 products take 16-bit activations
    close(logits(trained.merged()), expected, atol)

    jaxslide.save(model, tmp_path / "base")
    jaxslide.save(trained, tmp_path / "peft", format="peft")
    jaxslide.save(trained, tmp_path / "hf", format="hf")
    close(logits(jaxslide.load(tmp_path / "hf", dtype="float32")), expected, atol)
    for source, options in [(tmp_path / "base", {}), (base[1], {"quantize": quantize})]:
        loaded = jaxslide.load(source, adapter=tmp_path / "peft", dtype="float32", **options)
        assert loaded.params["embed_tokens"]["weight"].dtype == np.int8
        np.testing.assert_array_equal(logits(loaded), expected)


@pytest.mark.long
@pytest.mark.parametrize(("size", "quantize"), [(SIZE, "int8"), (SIZE + 1, None)])
def test_a_mesh_gives_one_devices_step_and_resumes_its_state(load_gemma4, size, quantize, tmp_path):
    def start(mesh):
        model = jaxslide.load(load_gemma4()[2], dtype="float32", mesh=mesh, quantize=quantize)
        return TrainState.create(model.with_vocab(size).with_lora(2), SGD)

    alone, _ = train_step(start(None), BATCH)
    state = start(jax.make_mesh((2, 2), ("data", "model")))
    spread, _ = train_step(state, BATCH)
    jax.tree.map(partial(close, atol=5e-3), spread.weights, alone.weights)  # steps of up to 80
    for model in (spread.model, spread.model.merged()):
        table = model.params["embed_tokens_per_layer"]["weight"]
        assert table.sharding.is_fully_replicated == bool(size % 2)
    jaxslide.save_state(alone, tmp_path)
    same_tree(jaxslide.load_state(state, tmp_path).weights, alone.weights)


@pytest.mark.long
def test_a_table_in_int4_as_from_a_gguf_file_keeps_its_values(model, tmp_path):
    parts = INT4.quantize(model.params["embed_tokens"]["weight"])
    table = dict(zip(("weight", "scale"), parts, strict=True))
    model = model.replace(params=model.params | {"embed_tokens": table})
    trained = as_if_trained(model)
    jaxslide.save(model, tmp_path / "base")
    jaxslide.save(trained, tmp_path / "peft", format="peft")
    loaded = jaxslide.load(tmp_path / "base", adapter=tmp_path / "peft", dtype="float32")
    for each in (trained, loaded):
        same_tree(jax.tree.map(lambda part: part[..., :VOCAB], each.params["embed_tokens"]), table)
    np.testing.assert_array_equal(logits(loaded), logits(trained))


@pytest.mark.long
def test_a_model_with_a_tower_exports_its_new_tokens(seeing, tmp_path):
    peft = pytest.importorskip("peft")
    trained = as_if_trained(seeing.model.astype("float32"))
    for format in ("hf", "peft"):
        jaxslide.save(trained, tmp_path / format, format=format, base=seeing.folder)
    resized = transformers_model(seeing.folder)
    resized.resize_token_embeddings(SIZE, mean_resizing=False)
    adapted = peft.PeftModel.from_pretrained(resized, tmp_path / "peft")
    row = [5, VOCAB, 6, VOCAB + 3]
    for theirs in (transformers_model(tmp_path / "hf"), adapted):
        close(trained([row])[0][0], torch_logits(theirs, row), atol=3e-4)


def test_gemma_3s_spare_ids_are_the_first_new_tokens():
    def new_rows(size):
        model = jax.eval_shape(lambda: Gemma.random(config, 0).with_vocab(size).with_lora(2))
        return model.config.vocab_size, len(model.adapter.params["embed_tokens"]["lora_rows"])

    config = Config.preset("4b").replace(layer_types=[tiny.GLOBAL])
    assert new_rows(262147) == (262208, 63)
    assert new_rows(262245) == (262245, 100)


def test_a_smaller_size_and_rows_for_another_base_are_refused(model, folder, tmp_path):
    for size in (VOCAB - 1, 400.0, None):
        with pytest.raises((ValueError, TypeError), match="size"):
            model.with_vocab(size)
    jaxslide.save(as_if_trained(model), tmp_path, format="peft")
    settings = json.loads((tmp_path / "adapter_config.json").read_text())
    for indices, cause in [([400, 401, 402, 403], "do not continue"), ([1, 2, 3, 387], "changed")]:
        settings["trainable_token_indices"] = indices
        (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
        with pytest.raises(CheckpointError, match=cause):
            jaxslide.load(folder, adapter=tmp_path)


@pytest.mark.long
def test_an_adapter_that_replaces_the_table_exports_its_new_tokens_too(model, folder, tmp_path):
    trained = as_if_trained(model)
    replaced = ("embed_tokens.weight", "lm_head.weight")
    trained = trained.replace(adapter=trained.adapter.replace(replaced=replaced))
    jaxslide.save(trained, tmp_path, format="peft")
    assert "trainable_token_indices" not in (tmp_path / "adapter_config.json").read_text()
    close(logits(jaxslide.load(folder, adapter=tmp_path, dtype="float32")), logits(trained))


@pytest.mark.long
def test_finetune_teaches_a_token_that_the_tokenizer_gained_and_can_go_on(tmp_path):
    model, tokenizer = jaxslide.load("demo", dtype="float32"), jaxslide.load_tokenizer("demo")
    messages = [{"role": "user", "content": "Say <yes>."}]
    before = jaxslide.encode(tokenizer, messages)
    tokenizer.add_tokens(["<yes>"])
    new = len(tokenizer) - 1
    assert new in jaxslide.encode(tokenizer, messages) and new not in before

    data = [{"prompt": "Say <yes>.", "completion": "<yes>"}] * 8
    options = {"steps": 40, "learning_rate": 1e-2, "report": lambda _: None}
    first = jaxslide.finetune(model.with_vocab(new + 1), tokenizer, data, tmp_path / "a", **options)
    loaded = jaxslide.load(tmp_path / "a", dtype="float32")
    saved_tokenizer = jaxslide.load_tokenizer(tmp_path / "a")
    assert jaxslide.complete(loaded, saved_tokenizer, [messages], max_new_tokens=4) == ["<yes>"]

    second = jaxslide.finetune(loaded, tokenizer, data, tmp_path / "b", **options)
    close(second.metrics[0]["validation_loss"], first.metrics[-1]["validation_loss"], atol=1e-6)
    rows = [each.model.adapter.params["embed_tokens"]["lora_rows"] for each in (first, second)]
    assert abs(rows[0] - rows[1]).max() > 1e-3
