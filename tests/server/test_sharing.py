"""Which prefixes the calls to a server share, and what a client can learn from that."""

import json

import pytest

import jaxslide
from tests.support import chats, stand_ins, tiny
from tests.support.pictures import showing
from tests.support.servers import API_KEY, blank_image, fetch


def cached(server, body, headers=None):
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    status, text = fetch(server, path, {"max_tokens": 4} | body, headers)
    assert status == 200, text
    return json.loads(text)["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_other_keys_addresses_and_cache_keys_share_nothing(serve, tokenizer):
    server, body = serve(tokenizer, api_key=()), {"prompt": tiny.ids(200, vocab=100)}
    assert [cached(server, body), cached(server, body)] == [0, 199]
    assert cached(server, body, {"Authorization": "Bearer other"}) == 0
    assert cached(server, body, {"Authorization": f"Bearer {API_KEY}", "X-Forwarded-For": "a"}) == 0
    assert [cached(server, body | {"prompt_cache_key": "a"}) for _ in range(2)] == [0, 199]
    server.http._transport.client = ("127.0.0.2", 1)
    assert cached(server, body) == 0


@pytest.mark.parametrize("form", ["text", "user", "system", "one call"])
def test_a_guess_learns_nothing_short_of_a_block_or_a_whole_message(serve, tokenizer, form):
    """Whatever a guess gets right of the secret, it and its repetition are reused as far."""
    start = "x" * 70 + " My PIN is "

    def seen_by(guess):
        server = serve(tokenizer)
        secret = start + "48151623\n\n and so on"
        cached(server, {"prompt": secret})
        cached(server, {"messages": [chats.U(secret)]})
        body = {
            "text": {"prompt": start + guess, "max_tokens": 0},
            "user": {"messages": [chats.U(start + guess)]},
            "system": {"messages": [chats.S(start + guess), chats.U("?")]},
            "one call": {"prompt": [start + guess + end * 99 for end in "ab"]},
        }[form]
        counts = [cached(server, body) for _ in range(2)]
        return counts, server.engine.stats.prefix_bytes

    wrong, *others = map(seen_by, ["99999999", "48159999", "48151623"])
    assert others == [wrong] * 2 and wrong[0][0] >= 64


def test_a_next_turn_a_system_prompt_and_a_calls_own_prefix_are_read_once(serve, tokenizer):
    chain = tokenizer.convert_tokens_to_ids(["\n", *"Yes", "▁", "<end_of_turn>"])
    server, system = serve(tokenizer, stand_ins.along(chain)), chats.S("Be brief. " * 15)

    def unread(*messages):
        count = cached(server, {"messages": [system, *messages], "max_tokens": 9})
        return tokenizer.decode(jaxslide.encode(tokenizer, [system, *messages])[count:])

    end, turns = "<end_of_turn>\n<start_of_turn>model\n", [chats.U("a" * 99)]
    unread(*turns)
    assert unread(chats.U("b" * 99)) == "b" * 99 + end
    for letter in "cd":
        turns += [chats.A("Yes "), chats.U(letter * 99)]  # the template trims the space
        assert unread(*turns) == f"<end_of_turn>\n<start_of_turn>user\n{letter * 99}{end}"
    shots = tiny.ids(150, vocab=100)
    assert cached(server, {"prompt": [shots + [200 + n] * 99 for n in range(4)]}) == 3 * 150


def test_a_turn_takes_the_place_of_the_snapshot_that_it_extends(server):
    turns, sizes = [], set()
    for question in "ab":
        turns.append(chats.U(question))
        reply = server.client.chat.completions.create(model="tiny", messages=turns, max_tokens=1)
        turns.append(chats.A(reply.choices[0].message.content))
        sizes.add(server.engine.stats.prefix_bytes)
    assert len(sizes) == 1 and reply.usage.prompt_tokens_details.cached_tokens > 10


def test_a_block_never_ends_inside_an_image(serve, seeing, tokenizer):
    server = serve(tokenizer, model=seeing.model)
    for padding in range(50, 56):  # which moves the image across the end of the first block
        image, *_ = showing(blank_image(8, 8))[0]["content"]
        for question in "ab":
            messages = [
                chats.U([chats.text(str(padding)[1] * padding), image, chats.text(question)])
            ]
            count = cached(server, {"messages": messages})
        ids, _ = jaxslide.encode_with_images(seeing.model, tokenizer, messages)
        assert count == (0 if ids[63] == ids[64] == tiny.SOFT else 64)
