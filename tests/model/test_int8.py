import json

import jax
import numpy as np
import optax
import pytest

import jaxslide
from jaxslide.cli.main import main
from jaxslide.ops import cpu_kernel
from tests.support import tiny
from tests.support.checks import (
    close,
    lowered_loop,
    rows,
    same_tree,
    torch_logits,
    transformers_model,
)


@pytest.fixture(scope="module")
def small(folder):
    return jaxslide.load(folder, dtype="float32", quantize="int8")


@pytest.fixture(scope="module")
def rounded(spec):
    """The reference, with each matrix rounded by the documented rule."""
    weights = {n: tiny.rounded(w) if w.ndim == 2 else w for n, w in spec.weights.items()}
    return tiny.Spec(spec.config, weights)


def test_weights_match_the_rounded_reference_in_a_quarter_of_the_memory(small, model, rounded):
    ids = tiny.ids(21)
    close(small([ids])[0][0], rounded.logits(ids))
    out = jaxslide.generate(small, [ids], max_new_tokens=20, stop_tokens=())
    assert rows(out) == [rounded.greedy(ids, 20)]
    close(out.logprobs[0], rounded.logprobs(ids, rows(out)[0]), atol=2e-3)
    ours, theirs = (sum(leaf.nbytes for leaf in jax.tree.leaves(m)) for m in (small, model))
    assert ours < 0.3 * theirs and (small.quantize, model.quantize) == ("int8", None)


@pytest.mark.parametrize("kernel", ["0", "1"])
@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"dtype": "bfloat16"}], ids=str)
def test_decoding_makes_no_wide_copy_of_narrow_weights(options, kernel, tmp_path):
    spec = tiny.Spec.create(layer_types=[tiny.LOCAL], vocab_size=8192, hidden_size=256)
    model = jaxslide.load(spec.write(tmp_path), **options)
    with cpu_kernel.enabled(kernel):
        compiled = lowered_loop(model, [[2]]).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8192 * 256


def test_saved_and_restored_as_int8(small, folder, tmp_path):
    jaxslide.save(small, tmp_path / "saved")
    assert main(["convert", str(folder), str(tmp_path / "cli"), "--quantize=int8", "--verify"]) == 0
    for name in ("saved", "cli"):
        same_tree(jaxslide.load(tmp_path / name, dtype="float32"), small)
    narrow = jaxslide.load(folder, dtype="bfloat16", quantize="int8")
    same_tree(jaxslide.load(tmp_path / "saved", dtype="bfloat16", quantize="int8"), narrow)
    close(narrow([[2, 5, 9]])[0], small([[2, 5, 9]])[0], atol=0.2)


def test_lora_trains_on_int8_and_survives_merging_and_export(small, rounded, tmp_path):
    batch = jaxslide.Batch(np.array([tiny.ids(20)]), np.ones((1, 20), bool))
    floats = jaxslide.load(rounded.write(tmp_path / "floats"), dtype="float32")
    ours, theirs = (
        jaxslide.train_step(jaxslide.TrainState.create(m.with_lora(2), optax.sgd(0.1)), batch)[0]
        for m in (small, floats)
    )
    jax.tree.map(close, ours.weights, theirs.weights)
    expected = theirs.model.merged()(batch.tokens)[0][0]
    assert abs(expected - floats(batch.tokens)[0][0]).max() > 0.01
    close(ours.model.merged()(batch.tokens)[0][0], expected)
    jaxslide.save(ours.model, tmp_path / "hf", format="hf")
    close(torch_logits(transformers_model(tmp_path / "hf"), tiny.ids(20)), expected)


@pytest.mark.parametrize("chunk", [1, 9, 27])
def test_the_cache_matches_a_reference_that_rounds_keys_and_values(model, spec, chunk):
    ids, logits = tiny.ids(27), []
    cache = model.init_cache(1, 32, quantize="int8")
    for first in range(0, 27, chunk):
        piece, cache = model([ids[first : first + chunk]], cache)
        logits.append(piece[0])
    expected = spec.logits(ids, stored=tiny.rounded)
    assert abs(expected - spec.logits(ids)).max() > 1e-2
    close(np.concatenate(logits), expected)
    close(model([ids[-4:]], cache.rewind(4).take([0]).grow(600))[0][0], expected[-4:])
    assert cache.nbytes < 0.35 * model.init_cache(1, 32).nbytes


def test_gradients_pass_through_the_rounding_of_the_cache(model):
    def gradient(quantize):
        cache = model.init_cache(1, 16, quantize=quantize)
        grads = jax.jit(jax.grad(lambda m: m([tiny.ids(6)], cache)[0][0, :, 5].sum()))(model)
        return grads.params["layers_0"]["self_attn"]["v_proj"]["weight"]

    exact = gradient(None)
    close(gradient("int8"), exact, atol=0.05 * abs(exact).max())


def test_speculation_with_both(small, model):
    options = {"max_new_tokens": 24, "stop_tokens": (), "quantize_cache": "int8"}
    prompts = [tiny.ids(5) * 3]
    plain = jaxslide.generate(small, prompts, **options)
    out = jaxslide.generate(small, prompts, draft=jaxslide.ModelDraft(model, 3), **options)
    assert rows(out) == rows(plain) and out.accepted.sum() > 0
    assert out.cache.quantize == out.draft.cache.quantize == "int8"


def test_a_conversation_with_both_is_saved_and_resumed(small, folder, tmp_path, capsys):
    tokenizer = jaxslide.load_tokenizer(folder)
    chat = jaxslide.Chat(small, tokenizer, max_new_tokens=6, max_rewind=8, quantize_cache="int8")
    first = chat.send("Hi")
    chat.save(tmp_path / "chat")
    resumed = jaxslide.Chat.load(small, tokenizer, tmp_path / "chat", max_new_tokens=6)
    assert resumed.cache.quantize == "int8" and resumed.send("More") == chat.send("More")
    flags = "--quantize int8 --quantize-cache int8 --max-new-tokens 6 --json"
    assert main(["generate", "Hi", "--model", str(folder), *flags.split()]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == first


def test_misuse_is_explained(small, folder, tmp_path, capsys):
    with pytest.raises(ValueError, match="quantize must be 'int8', 'int4', 'auto' or None"):
        jaxslide.load(folder, quantize="int2")
    with pytest.raises(ValueError, match="cache's quantize must be 'int8' or None"):
        small.init_cache(1, 8, quantize="int4")
    with pytest.raises(ValueError, match="quantize_cache must be 'int8' or None"):
        jaxslide.generate(small, [[2]], quantize_cache="int4")
    with pytest.raises(ValueError, match="Train an adapter"):
        jaxslide.TrainState.create(small, optax.sgd(1))
    with pytest.raises(jaxslide.CacheError, match="not int8"):
        jaxslide.generate(small, [[2]], cache=small.init_cache(1, 8), quantize_cache="int8")
    assert main(["convert", str(folder), str(tmp_path / "x"), "--quantize=int8", "--to=hf"]) == 1
    assert "Only the orbax format" in capsys.readouterr().err
