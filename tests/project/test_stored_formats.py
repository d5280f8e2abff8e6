"""What a release stored must open in every later one. Never rewrite tests/samples: add to it."""

import json
import shutil
from pathlib import Path

import jax
import jax.export
import numpy as np
import optax
import pytest
from PIL import Image

import jaxslide
from jaxslide.cli.main import main
from tests.support.checks import close, same_tree

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.mark.parametrize("version", ["v1", pytest.param("v2", marks=pytest.mark.colab), "v3"])
def test_every_stored_format_opens_whole(version):
    folder = SAMPLES / version
    expected = json.loads((folder / "expected.json").read_text())
    model = jaxslide.load(folder / "checkpoint", dtype="float32")
    tokenizer = jaxslide.load_tokenizer(folder / "checkpoint")
    assert (model.stop_tokens, model.sampler) == ((1, 5), jaxslide.Sampler(top_k=3))

    cache = jaxslide.load_cache(model, folder / "cache")
    assert (cache.lengths[0], cache.furthest[0]) == (18, 20)
    close(model([[7]], cache)[0][0, 0, :8], expected["logits"], atol=1e-6)

    chat = jaxslide.Chat.load(model, tokenizer, folder / "conversation", max_new_tokens=3)
    assert chat.messages == expected["messages"]
    assert chat.regenerate() == expected["messages"][-1]["content"]

    fresh = jaxslide.TrainState.create(model.replace(adapter=None).with_lora(2), optax.adam(0.1))
    batch = jaxslide.make_batch(tokenizer, ["Once upon a time"])
    state, _ = jaxslide.train_step(jaxslide.load_state(fresh, folder / "state"), batch)
    assert state.step == 2
    close(jaxslide.loss(state.model, batch), expected["loss after another step"], atol=1e-5)


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
def test_int8_and_images_open_whole(version):
    folder = SAMPLES / version / "int8_with_images"
    expected = json.loads((folder / "expected.json").read_text())
    model = jaxslide.load(folder / "checkpoint", dtype="float32", vision=True)
    tokenizer = jaxslide.load_tokenizer(folder / "checkpoint")
    chat = jaxslide.Chat.load(model, tokenizer, folder / "conversation", max_new_tokens=3)
    assert (model.quantize, chat.cache.quantize) == ("int8", "int8")
    assert chat.messages == expected["messages"]

    _, pixels = jaxslide.encode_with_images(model, tokenizer, "Hello", Image.linear_gradient("L"))
    logits, _ = model([[*[model.image_token] * 4, 7]], chat.cache, images=pixels)
    close(logits[0, -1, :8], expected["logits"], atol=1e-6)
    assert chat.regenerate() == expected["messages"][-1]["content"]


def test_a_conversation_with_tools_opens_whole():
    folder, checkpoint = SAMPLES / "v2" / "tool_use", SAMPLES / "v2" / "checkpoint"
    model, tokenizer = (
        jaxslide.load(checkpoint, dtype="float32"),
        jaxslide.load_tokenizer(checkpoint),
    )
    chat = jaxslide.Chat.load(model, tokenizer, folder / "conversation")
    assert chat.messages == json.loads((folder / "expected.json").read_text())["messages"]
    tokenizer.chat_template = "{{ raise_exception(mood ~ tools[0].name ~ tool_calls) }}"
    with pytest.raises(ValueError, match="gladadd"):
        chat.regenerate()


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_a_cache_opens_under_its_hooks_alone(version):
    model = jaxslide.load(SAMPLES / version / "checkpoint", dtype="float32")
    folder = SAMPLES / version / "hooked_cache"
    assert jaxslide.load_cache(model.with_hooks({"embed": lambda x, _: x * x}), folder).lengths == 2
    for other in (model, model.with_hooks({"embed": lambda x, _: x + x})):
        with pytest.raises(jaxslide.CacheError, match="hooks differ"):
            jaxslide.load_cache(other, folder)


def test_an_adapter_still_knows_its_base():
    samples = SAMPLES / "v3"
    assert jaxslide.load(samples / "run/base", adapter=samples / "peft").adapter is not None


def test_gemma_4_opens_whole():
    folder = SAMPLES / "v3" / "gemma4"
    expected = json.loads((folder / "expected.json").read_text())
    model = jaxslide.load(folder / "base", adapter=folder / "peft", dtype="float32")
    assert model.suppress_tokens == (9, 3)
    cache = jaxslide.load_cache(model, folder / "cache")
    close(model([[7]], cache)[0][0, 0], expected["logits"], atol=1e-5)

    fresh = jaxslide.TrainState.create(model.replace(adapter=None).with_lora(2), optax.adam(0.1))
    state = jaxslide.load_state(fresh, folder / "state")
    assert state.step == 1
    same_tree(state.model.adapter.params, model.adapter.params)


def copied(version, name, tmp_path):
    """Resuming writes to a sample. Also returns what is expected of it."""
    folder = shutil.copytree(SAMPLES / version / name, tmp_path / name)
    return folder, json.loads((folder / "expected.json").read_text())


def test_an_unfinished_run_loads_or_says_how_to_get_its_model():
    assert jaxslide.load(SAMPLES / "v3/best_run/out").adapter is not None
    with pytest.raises(jaxslide.CheckpointError, match="Repeat its finetune command"):
        jaxslide.load(SAMPLES / "v2/run/out")


@pytest.mark.parametrize(
    ("version", "name"), [("v1", "run"), ("v2", "run"), ("v3", "run"), ("v3", "best_run")]
)
def test_an_interrupted_run_resumes_to_the_same_weights(version, name, tmp_path, capsys):
    folder, expected = copied(version, name, tmp_path)
    files = {"model": "base", "data": "data.txt", "out": "out"}
    assert (
        main(["finetune", *expected["flags"], *(f"--{k}={folder / v}" for k, v in files.items())])
        == 0
    )
    assert "Resuming at step 2" in capsys.readouterr().err
    factors = jax.tree.leaves(
        jax.device_get(jaxslide.load(folder / "out", dtype="float32").adapter)
    )
    close([abs(each).sum() for each in factors], expected["sizes of the factors"], atol=1e-3)
    if version != "v1":  # which kept no metrics
        old, new = (
            [json.loads(line) for line in (each / "out/metrics.jsonl").read_text().splitlines()]
            for each in (SAMPLES / version / name, folder)
        )
        assert len(new) == 5 and new[:3] == [pytest.approx(row, abs=1e-4) for row in old]


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_a_killed_batch_resumes_to_the_same_file(version, tmp_path, capsys):
    folder, expected = copied(version, "batch", tmp_path)
    files = [str(folder / name) for name in ("in.jsonl", "out.jsonl")]
    command = ["batch", *files, f"--model={SAMPLES / version}/checkpoint", *expected["flags"]]
    assert main([*command, "--top-k=2"]) == 1 and "a different" in capsys.readouterr().err
    assert main(command) == 0
    assert "2/4" in capsys.readouterr().err
    assert (folder / "out.jsonl").read_text().splitlines(keepends=True) == expected["lines"]


@pytest.mark.colab
@pytest.mark.filterwarnings("ignore:Exported being deserialized seems to be older")
def test_an_exported_function_takes_and_returns_every_pytree():
    samples = SAMPLES / "v2"
    expected = json.loads((samples / "exported/expected.json").read_text())
    model = jaxslide.load(samples / "checkpoint", dtype="float32")
    seeing = jaxslide.load(samples / "int8_with_images/checkpoint", dtype="float32", vision=True)
    tokens, drafts = (
        np.array([[5, 6, 7]]),
        [jaxslide.LookupDraft(2), jaxslide.ModelDraft(seeing, 3)],
    )
    out, scores, passed_on = jax.export.deserialize(
        bytearray((samples / "exported/reply").read_bytes())
    ).call(
        model,
        jaxslide.load_cache(model, samples / "cache"),
        jaxslide.Sampler(top_k=5),
        jaxslide.Batch(tokens, tokens > 5),
        drafts,
    )
    assert out.tokens.tolist() == expected["tokens"] and out.cache.lengths[0] == 21 + out.lengths[0]
    close(out.logprobs, expected["logprobs"])
    assert scores.entropy.shape == out.tokens.shape
    assert jax.tree.structure(passed_on) == jax.tree.structure(drafts)
