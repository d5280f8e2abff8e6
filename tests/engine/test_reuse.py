import numpy as np
import pytest
from PIL import Image

import jaxslide
from jaxslide import CacheError, complete, encode, generate, stream

STORY = "Once upon a time, far beyond the sliding window, there lived a very long prompt. " * 2
OPTIONS = {"max_new_tokens": 12, "stop_tokens": ()}


def prefilled(model, tokenizer, texts):
    """A cache with no room to spare, whose rings have wrapped if the text is the story."""
    rows = [encode(tokenizer, text) for text in texts]
    cache = model.init_cache(len(rows), len(encode(tokenizer, STORY)))
    return generate(model, rows, cache=cache, max_new_tokens=0).cache


def cached_tokens(model, tokenizer, prompts, cache, **options):
    """What each reply reused, once it is seen to be the reply that it is without a cache."""
    options |= OPTIONS | {"details": True}
    replies = complete(model, tokenizer, prompts, cache=cache, **options)
    for reply, alone in zip(replies, complete(model, tokenizer, prompts, **options), strict=True):
        assert (reply.text, reply.tokens) == (alone.text, alone.tokens)
        assert reply.prompt_tokens == alone.prompt_tokens
        np.testing.assert_allclose(reply.logprobs, alone.logprobs, atol=1e-4)
    return [reply.cached_tokens for reply in replies]


def test_a_cache_saves_reading_the_start_of_a_prompt(model, tokenizer):
    cache = prefilled(model, tokenizer, [STORY])
    length = int(cache.lengths[0])
    assert length > cache.ring_size
    assert cached_tokens(model, tokenizer, [STORY + "The end"], cache) == [length]
    assert cached_tokens(model, tokenizer, [STORY], cache) == [length - 1]
    pieces = stream(model, tokenizer, STORY + "So", cache=cache, **OPTIONS)
    assert ["".join(pieces)] == complete(model, tokenizer, [STORY + "So"], **OPTIONS)
    assert cached_tokens(model, tokenizer, [STORY], cache.rewind(length)) == [0]

    # These part from the cache's ids only in spaces. The ring has lost the keys for the second.
    assert cached_tokens(model, tokenizer, [STORY[:-1] + "So"], cache) == [length - 1]
    assert cached_tokens(model, tokenizer, [STORY.replace(" ", "  ", 1)], cache) == [0]


def test_a_cache_has_one_row_for_all_prompts_or_one_for_each(model, tokenizer, monkeypatch):
    cache = prefilled(model, tokenizer, [STORY, "Once", "On"])
    long, *short = cache.lengths.tolist()
    prompts = [STORY + "And then", STORY + "So", STORY + "!"]
    assert cached_tokens(model, tokenizer, prompts, cache) == [long, *short]
    with pytest.raises(CacheError, match="3 rows.*cache.take"):
        stream(model, tokenizer, STORY, cache=cache)
    expected = complete(model, tokenizer, prompts, **OPTIONS)
    monkeypatch.setattr("jaxslide.ops.backend.batch_size", lambda: 1)
    replies = complete(model, tokenizer, prompts, cache=cache.take([0]), details=True, **OPTIONS)
    assert [(each.text, each.cached_tokens) for each in replies] == [(t, long) for t in expected]


@pytest.mark.parametrize("prompt", ["The end", "", STORY[:20], STORY[:-3] + "!"])
def test_a_prompt_that_leaves_out_cached_text_is_refused(model, tokenizer, prompt):
    cache = prefilled(model, tokenizer, [STORY])
    with pytest.raises(CacheError, match=r"does not begin with.*whole text.*generate\(cache="):
        stream(model, tokenizer, prompt, cache=cache)


def test_a_cache_of_another_architecture_is_refused(model, build, tokenizer):
    wider, _ = build(sliding_window=9)
    with pytest.raises(CacheError, match="another model"):
        stream(wider, tokenizer, STORY, cache=prefilled(model, tokenizer, [STORY]))


def test_the_image_in_a_cache_is_not_taken_for_the_prompts(seeing, tokenizer):
    red, blue = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    chat = jaxslide.Chat(seeing.model, tokenizer, max_new_tokens=0)
    chat.send("What?", images=[red])
    prompt = [{"role": "user", "content": "What?"}]
    before_image = chat.cache.tokens[0].tolist().index(seeing.model.image_token)
    reused = cached_tokens(seeing.model, tokenizer, [prompt], chat.cache, images=[[blue]])
    assert reused == [before_image]


def test_a_chat_says_who_takes_a_cache(model, tokenizer):
    with pytest.raises(TypeError, match="`complete` and `stream` take yours"):
        jaxslide.Chat(model, tokenizer, cache=None)
