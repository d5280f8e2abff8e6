"""What a release stored must open in every later one. Never rewrite tests/samples: add to it."""

import json
from pathlib import Path

import optax
import pytest
from PIL import Image

import jaxslide
from tests.support.checks import close


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_every_stored_format_opens_whole(version):
    folder = Path(__file__).parents[1] / "samples" / version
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


@pytest.mark.medium
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_int8_and_images_open_whole(version):
    folder = Path(__file__).parents[1] / "samples" / version / "int8_with_images"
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
    samples = Path(__file__).parents[1] / "samples"
    folder, checkpoint = samples / "v2" / "tool_use", samples / "v2" / "checkpoint"
    model, tokenizer = (
        jaxslide.load(checkpoint, dtype="float32"),
        jaxslide.load_tokenizer(checkpoint),
    )
    chat = jaxslide.Chat.load(model, tokenizer, folder / "conversation")
    assert chat.messages == json.loads((folder / "expected.json").read_text())["messages"]
    tokenizer.chat_template = "{{ raise_exception(mood ~ tools[0].name ~ tool_calls) }}"
    with pytest.raises(ValueError, match="gladadd"):
        chat.regenerate()
