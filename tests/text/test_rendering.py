"""Properties of the reader, for random messages and templates."""

import functools

from hypothesis import given, settings
from hypothesis import strategies as st

from jaxslide import encode
from tests.support import chats, tiny

TEMPLATES = [
    tiny.TEMPLATE,
    chats.FIRST_SYSTEM_PART,
    chats.CHATML,
    chats.FUNCTIONS,
    chats.NO_END_MARKER,
    chats.turns("m.content[0].text if m.content is not string else m.content"),
    chats.turns("m.content if m.role != 'system'"),
    chats.turns("m.content if loop.revindex < 3"),
    chats.turns("m.content[:8]"),
    chats.turns("m | tojson", before="{{ tools | tojson if tools }}"),
]
MARKERS = [*chats.CHATML_MARKERS, *chats.FUNCTION_MARKERS]
NOISE = ["", " ", "<", "<eos>", "<end_of", "_turn>", "<escape>", "<|im_end|>", "<bos>", "\n", "é"]


@functools.cache
def tokenizer_for(template, kind):
    return chats.with_markers(template, MARKERS, kind)


def conversation(draw, is_noisy):
    """Messages, tools and the words in them. The noise changes nothing else about them."""
    words = []

    def piece():
        words.append(f"w{len(words)}w")
        before, after = (draw(st.sampled_from(NOISE)) for _ in range(2))
        return before * is_noisy + words[-1] + after * is_noisy

    def content():
        form = draw(st.integers(0, 4))
        if form < 2:
            return piece()
        parts = [piece() for _ in range(draw(st.integers(1, 3)))]
        return parts if form == 2 else [chats.text(part) for part in parts]

    messages = [{"role": role, "content": content()} for role in draw(LEADING)]
    for _ in range(draw(st.integers(0, 2))):
        messages.append(chats.U(content()))
        if draw(st.integers(0, 3)) == 0:
            messages.append(chats.A(None, tool_calls=[chats.call("f", a=piece())]))
            messages.append({"role": "tool", "name": "f", "content": piece()})
        messages.append(chats.A(piece()))
    if draw(st.integers(0, 3)) or not messages:
        messages.append(chats.U(content()))
    tools = [chats.tool("f", piece())] if draw(st.integers(0, 4)) == 0 else None
    return messages, tools, words


LEADING = st.sampled_from([[], [], ["system"], ["developer"]])


@settings(max_examples=200)
@given(st.data(), st.sampled_from(TEMPLATES), st.sampled_from(["special", "ordinary"]))
def test_every_piece_is_in_the_prompt_as_text_or_there_is_an_error(data, template, kind):
    tokenizer, drawn = tokenizer_for(template, kind), []

    def draw(strategy):
        drawn.append(data.draw(strategy))
        return drawn[-1]

    messages, tools, words = conversation(draw, is_noisy=True)
    try:
        ids = encode(tokenizer, messages, tools=tools)
    except ValueError as error:
        assert "chat template" in str(error)
        return
    prompt = tokenizer.decode(ids)
    assert all(word in prompt for word in words)
    roles = {message["role"] for message in messages}
    is_rewritten = "developer" in roles or ((tools or "tool" in roles) and "tools" not in template)
    if not is_rewritten and all(isinstance(each["content"], str | None) for each in messages):
        usual = [{k: v for k, v in m.items() if v is not None} for m in messages]
        assert prompt == chats.theirs(tokenizer, usual, tools=tools)

    def structure(ids):
        used = [
            c for c in chats.controls(tokenizer, ids) if c in template or c in ("<bos>", "<eos>")
        ]
        return [control for control in used if control != "<escape>"]  # a reply may have that one

    replay = iter(drawn)
    quiet, quiet_tools, _ = conversation(lambda _: next(replay), is_noisy=False)
    assert structure(ids) == structure(encode(tokenizer, quiet, tools=quiet_tools))
