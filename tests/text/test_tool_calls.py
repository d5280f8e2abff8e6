import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxslide import Chat, complete
from tests.support import chats, tiny
from tests.support.chats import A, U, call, read_calls
from tests.support.checks import scripted

START, END, QUOTE = "<start_function_call>", "<end_function_call>", "<escape>"
TOKENIZERS = {
    kind: chats.with_markers(chats.FUNCTIONS, chats.FUNCTION_MARKERS, kind)
    for kind in chats.KINDS_OF_MARKER
}
KEYS = st.text("abc_", min_size=1, max_size=3)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | st.text(' {}[],:"\\\né<1'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


def parsed(kind, *texts):
    """Each text is encoded alone, so a marker that is split between two is only spelled out."""
    tokenizer = TOKENIZERS[kind]
    ids = [token for text in texts for token in tokenizer.encode(text, add_special_tokens=False)]
    return read_calls(tokenizer, ids)


@given(st.sampled_from(chats.KINDS_OF_MARKER), st.dictionaries(KEYS, VALUES, max_size=3))
def test_what_the_template_writes_is_read_back(kind, arguments):
    calls = [call("first.one", **arguments), call("second")]
    text = TOKENIZERS[kind].apply_chat_template([U("a"), A("So", tool_calls=calls)], tokenize=False)
    reply = text.partition("model\n")[2].removesuffix("<start_function_response>")
    assert parsed(kind, reply) == ("So", calls)


@pytest.mark.parametrize(
    "text",
    [f"{START}call:f{{a:{QUOTE}cut", f"{START}call:f{{a:}}{END}", f"{START}f(){END}", "call:f{}"],
)
def test_a_cut_or_malformed_call_stays_text(text):
    assert parsed("special", text) == (text, [])
    assert parsed("special", text, f"{START}call:g{{ a : Oslo, b:None }}{END}")[1] == [
        call("g", a="Oslo", b=None)
    ]


def test_markers_that_are_only_spelled_out_are_text():
    assert parsed("ordinary", "<", f"{START[1:]}call:f{{}}{END}")[1] == []
    _, calls = parsed("ordinary", f"{START}call:f{{a:{QUOTE}x<", f"escape>y{QUOTE}}}{END}")
    assert calls == [call("f", a=f"x{QUOTE}y")]


@pytest.mark.parametrize("kind", ["special", "ordinary"])
def test_a_chat_calls_a_tool_takes_its_result_and_is_saved_with_its_tools(build, kind, tmp_path):
    added = {"ordinary": ["call:f"]}
    added[kind] = [*added.get(kind, []), *chats.FUNCTION_MARKERS]
    tokenizer = tiny.tokenizer(chats.FUNCTIONS, **added)
    asks = ["\n", START, "call:f", *"{x:7}", END, "<start_function_response>", "!"]
    answers = ["<end_function_response>", "k", "<end_of_turn>", "?"]
    chains = (tokenizer.convert_tokens_to_ids(chain) for chain in (asks, answers))
    model = scripted(build, dict(pair for ids in chains for pair in itertools.pairwise(ids)))
    tools = [chats.tool("f")]

    chat = Chat(model, tokenizer, tools=tools)
    assert chat.send("Hi") == f"{START}call:f{{x:7}}{END}"
    assert chat.reply.tool_calls == chat.messages[-1]["tool_calls"] == [call("f", x=7)]
    (alone,) = complete(model, tokenizer, [[U("Hi")]], tools=tools, details=True)
    assert (alone.text, alone.tool_calls) == (chat.reply.text, chat.reply.tool_calls)

    chat.save(tmp_path)
    assert json.loads((tmp_path / "jaxslide.json").read_text())["version"] == 3
    chat = Chat.load(model, tokenizer, tmp_path)
    assert chat.send({"role": "tool", "name": "f", "content": {"celsius": 3}}) == "k"
    context = chat.cache.tokens[0, : chat.reply.prompt_tokens].tolist()
    assert tokenizer.decode(context) == chats.theirs(tokenizer, chat.messages[:-1], tools=tools)
    chat.undo()
    assert chat.messages == []
