import json

import numpy as np
import pytest

import jaxslide
from jaxslide import CacheError, Chat, CheckpointError
from tests.support.checks import close, python, same_tree, with_our_devices
from tests.support.tiny import ids

RESUME = """
import json, sys, jaxslide
source, saved = sys.argv[1:]
model, tokenizer = jaxslide.load(source, dtype="float32"), jaxslide.load_tokenizer(source)
caches = [jaxslide.load_cache(model, f"{saved}/{length}") for length in (7, 8, 21)]
outs = [jaxslide.generate(model, [[]], cache=cache, max_new_tokens=12) for cache in caches]
chat = jaxslide.Chat.load(model, tokenizer, f"{saved}/chat", max_new_tokens=12)
print(json.dumps([[out.logprobs[0].tolist() for out in outs], chat.send("Next"), chat.messages]))
"""


def test_caches_and_conversations_resume_in_another_process(chat, model, spec, folder, tmp_path):
    for length in (7, 8, 21):
        cache = jaxslide.generate(model, [ids(length)], max_new_tokens=0).cache
        jaxslide.save_cache(model, cache, tmp_path / str(length))
        same_tree(jaxslide.load_cache(model, tmp_path / str(length)), cache)
    chat.send("Héllo 😀")
    chat.save(tmp_path / "chat")

    done = python("-c", RESUME, folder, tmp_path, env=with_our_devices())
    logprobs, reply, messages = json.loads(done.stdout)
    for length, row in zip((7, 8, 21), logprobs, strict=True):
        close(row, spec.logprobs(ids(length), spec.greedy(ids(length), 12)))
    assert (reply, messages) == (chat.send("Next"), chat.messages)


def test_a_conversation_that_has_not_begun_keeps_its_reach(chat, model, tmp_path):
    chat.save(tmp_path)
    loaded = Chat.load(model, chat.tokenizer, tmp_path)
    assert (
        loaded.cache.ring_size == chat.cache.ring_size < Chat(model, chat.tokenizer).cache.ring_size
    )


def test_what_is_saved_refuses_another_model_and_a_newer_format(
    chat, model, folder, build, tmp_path
):
    chat.send("Hello")
    chat.save(tmp_path)
    table = np.array(model.params["embed_tokens"]["weight"])
    table[[5, 6]] = table[[6, 5]]
    strangers = {
        "weights differ": model.replace(params=model.params | {"embed_tokens": {"weight": table}}),
        "sliding_window was 8": build(sliding_window=16)[0],
        "dtype was float32": jaxslide.load(folder, dtype="bfloat16"),
        "weights": model.with_lora(2),
    }
    for cause, stranger in strangers.items():
        with pytest.raises(CacheError, match=f"different model: its {cause}"):
            Chat.load(stranger, chat.tokenizer, tmp_path)
    with pytest.raises(CheckpointError, match="conversation, not a cache"):
        jaxslide.load_cache(model, tmp_path)
    with pytest.raises(CheckpointError, match="overwrite"):
        chat.save(tmp_path)
    with pytest.raises(CheckpointError, match="never overwritten"):
        chat.save(folder, overwrite=True)

    manifest = tmp_path / "jaxslide.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(CheckpointError, match="version 99.*Upgrade"):
        Chat.load(model, chat.tokenizer, tmp_path)
