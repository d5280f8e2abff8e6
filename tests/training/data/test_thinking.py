"""What a model learns from records in Gemma 4's format."""

import itertools

import pytest

import jaxslide
from tests.support import gemma4_text
from tests.support.chats import A, R, U, call, tool
from tests.support.gemma4_text import CURRENT_TEMPLATES, ids_of
from tests.support.tiny import BOS

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

THINK = {"enable_thinking": True}
OPENING = "<|channel>thought\n"
CALL = "<|tool_call>call:f{n:1}<tool_call|><|tool_response>"


def asks(content=None, **fields):
    return A(content, tool_calls=[call("f", n=1)], **fields)


@pytest.fixture(scope="module", params=CURRENT_TEMPLATES)
def tokenizer(request):
    return gemma4_text.tokenizer(gemma4_text.template_named(request.param))


def stretches(tokenizer, batch):
    """For each stretch of targets in the first row, the ids before it and its text."""
    tokens = batch.tokens[0].tolist()
    assert tokens[0] == BOS and tokens.count(BOS) == 1
    found = []
    for is_target, run in itertools.groupby(range(len(tokens)), batch.targets[0].__getitem__):
        positions = list(run)
        if is_target:
            found.append((tokens[: positions[0]], tokenizer.decode([tokens[i] for i in positions])))
    return found


def learned(tokenizer, record):
    return [text for _, text in stretches(tokenizer, jaxslide.make_batch(tokenizer, [record]))]


@pytest.mark.parametrize("result", ["Cold", {}, {"b": 1, "b0": 2, "a": "<turn|>"}])
def test_each_step_of_a_loop_is_learned_after_the_prompt_that_generates_it(tokenizer, result):
    messages = [U("Old"), A("Yes", weight=0), U("a"), asks(reasoning="One."), R(result)]
    messages += [asks("Wait.", thinking="Two."), R(result), A("Done", reasoning_content="Three.")]
    tools = [tool("f")]
    batch = jaxslide.make_batch(tokenizer, [{"messages": messages, "tools": tools}])
    prompts, texts = zip(*stretches(tokenizer, batch), strict=True)
    assert texts == (
        f"{OPENING}One.\n<channel|>{CALL}",
        f"Two.\n<channel|>Wait.{CALL}",
        "Three.\n<channel|>Done<turn|>",
    )
    for ids, count in zip(prompts, (3, 5, 7), strict=True):
        history = messages[:count]
        assert ids == jaxslide.encode(tokenizer, history, tools=tools, chat_template_kwargs=THINK)


def test_without_thinking_a_reply_follows_the_empty_thought_of_its_prompt(tokenizer):
    messages = [U("a"), asks("Wait."), R({}), A("b"), U("c"), A("d")]
    found = stretches(tokenizer, jaxslide.make_batch(tokenizer, [{"messages": messages}]))
    assert [text for _, text in found] == [f"Wait.{CALL}", "b<turn|>", "d<turn|>"]
    assert found[0][0] == jaxslide.encode(tokenizer, messages[:1])
    assert tokenizer.decode(found[1][0]).endswith("response:f{}<tool_response|>")
    question = tokenizer.decode(jaxslide.encode(tokenizer, [U("c")])[1:])
    assert tokenizer.decode(found[2][0]).endswith(question)

    record = {"prompt": messages[:1] + messages[3:5], "completion": messages[5:]}
    ((ids, _),) = stretches(tokenizer, jaxslide.make_batch(tokenizer, [record]))
    assert ids == jaxslide.encode(tokenizer, record["prompt"])


def test_a_reply_without_a_thought_closes_the_one_that_its_prompt_opens(tokenizer):
    record = {"messages": [U("a"), asks(), R("x"), A("b")], "chat_template_kwargs": THINK}
    _, (ids, text) = stretches(tokenizer, jaxslide.make_batch(tokenizer, [record]))
    assert ids == jaxslide.encode(tokenizer, record["messages"][:3], chat_template_kwargs=THINK)
    assert text == "<channel|>b<turn|>"


def test_a_turn_that_loses_its_thoughts_is_learned_without_them_and_is_reported(tokenizer):
    earlier = [U("a"), asks(reasoning="Old."), R("x"), A("b"), U("c")]
    record = {"messages": [*earlier, A("d", reasoning="New.")]}
    with pytest.warns(UserWarning, match="1 with thoughts before a later user message"):
        call, answer, (ids, text) = stretches(tokenizer, jaxslide.make_batch(tokenizer, [record]))
    assert (call[1], answer[1]) == (CALL, "b<turn|>")
    assert ids == jaxslide.encode(tokenizer, earlier, chat_template_kwargs=THINK)
    assert text == f"{OPENING}New.\n<channel|>d<turn|>"

    record["chat_template_kwargs"] = {"preserve_thinking": True}
    assert learned(tokenizer, record)[0] == f"{OPENING}Old.\n<channel|>{CALL}"


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [U("a"), A("b", reasoning="Hm."), U("Thanks")]},
        {"messages": [U("a"), A("b", reasoning="Hm."), U("c"), A("d", weight=0)]},
        {"prompt": "a", "completion": f"{OPENING}Hm.\n<channel|>b"},
        {"prompt": "a", "completion": [A("b", reasoning="Hm.")], "chat_template_kwargs": THINK},
        {
            "prompt": "<bos><|turn>system\n<|think|>\n<turn|>\n<|turn>user\na<turn|>\n",
            "completion": f"<|turn>model\n{OPENING}Hm.\n<channel|>b",
        },
    ],
)
def test_a_thought_is_learned_however_it_is_given(tokenizer, record):
    batch = jaxslide.make_batch(tokenizer, [record])
    ((ids, _),) = stretches(tokenizer, batch)
    assert ids == jaxslide.encode(tokenizer, [U("a")], chat_template_kwargs=THINK)
    expected = ids_of(tokenizer, f"{OPENING}Hm.\n<channel|>b<turn|>")
    assert batch.tokens[batch.targets].tolist() == expected


def test_results_inside_a_reply_are_not_learned(tokenizer):
    googles = asks("Done", tool_responses=[{"name": "f", "response": {"celsius": 3}}])
    assert learned(tokenizer, {"messages": [U("a"), googles]}) == [CALL, "Done<turn|>"]
    record = {"prompt": [U("a"), googles, U("b")], "completion": "c"}
    assert learned(tokenizer, record) == ["c<turn|>"]


def test_both_sides_of_a_pair_have_one_prompt_if_only_one_thinks(tokenizer):
    record = {"prompt": "a", "chosen": [A("b", reasoning="Hm.")], "rejected": "c"}
    batch = jaxslide.make_batch(tokenizer, [record])
    ids = jaxslide.encode(tokenizer, [U("a")], chat_template_kwargs=THINK)
    assert stretches(tokenizer, batch) == [(ids, f"{OPENING}Hm.\n<channel|>b<turn|>")]
    assert stretches(tokenizer, batch.rejected) == [(ids, "c<turn|>")]


def test_plain_text_has_one_bos_and_an_eos(tokenizer):
    assert learned(tokenizer, "Plain") == learned(tokenizer, "<bos>Plain") == ["Plain<eos>"]


@pytest.mark.parametrize(
    "record, cause",
    [
        (
            {
                "messages": [U("a"), A("b", reasoning="Hm.")],
                "chat_template_kwargs": {"enable_thinking": False},
            },
            "`enable_thinking` is false",
        ),
        ({"prompt": "a", "completion": "The tag <|channel> opens one."}, "would cut out"),
        ({"text": "<bos><|audio|>Hello"}, "only text"),
        ({"input_ids": ids_of(gemma4_text.tokenizer(), "<bos>a<|video|>")}, "only text"),
    ],
)
def test_what_could_not_be_learned_as_given_is_refused(tokenizer, record, cause):
    with pytest.raises(ValueError, match=cause):
        jaxslide.make_batch(tokenizer, [record])


def test_an_older_template_learns_what_it_can_and_refuses_the_rest():
    older = gemma4_text.tokenizer(gemma4_text.template_named("older 31B"))
    loop = [U("a"), asks(reasoning="Hm."), R("x"), A("b")]
    assert learned(older, {"messages": loop}) == [f"{OPENING}Hm.\n<channel|>{CALL}", "b<turn|>"]
    with pytest.raises(ValueError, match="leaves out the thought of message 2"):
        learned(older, {"messages": [U("a"), A("b", reasoning="Hm.")]})
    with pytest.raises(ValueError, match="text of message 2 after the results"):
        learned(older, {"messages": [U("a"), asks("Wait."), R("x"), A("b")]})
