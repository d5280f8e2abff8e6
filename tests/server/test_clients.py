"""Real clients, with their default settings, against a real server in each format of calls.

The server's model is a tiny one that has learned the few conversations here by heart. Its layers
are all local, so how a client words its tools plays no part in the reply.
"""

import json

import numpy as np
import optax
import pydantic
import pytest

import jaxslide
from tests.support import chats, gemma4_text, tiny
from tests.support.chats import A, R, U
from tests.support.openai_forms import validated
from tests.support.servers import serving

pytestmark = [pytest.mark.long, pytest.mark.clients]
TOKENIZERS = {
    "Gemma 3": tiny.tokenizer,
    "FunctionGemma": lambda: tiny.tokenizer(chats.FUNCTIONS, chats.FUNCTION_MARKERS),
    "Gemma 4": gemma4_text.tokenizer,
}
SIZES = {
    **{"vocab_size": tiny.VOCAB, "hidden_size": 64, "intermediate_size": 128, "head_dim": 16},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "query_pre_attn_scalar": 16},
    **{"layer_types": [tiny.LOCAL] * 2, "sliding_window": 64, "max_position_embeddings": 4096},
}
WITHOUT_TELEMETRY = {
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
    "OTEL_SDK_DISABLED": "true",
    "no_proxy": "127.0.0.1",
}
WEATHER, ANSWER = "Is it warm in Oslo?", "It is mild."
FOR_TOOL, FOR_OUTPUT, FOR_JSON = "Who is Mira?", "Tell me of Mira.", "Mira, in JSON."
IN_TWO_STEPS = "Who lives in Rome?"


class Person(pydantic.BaseModel):
    """A person."""

    age: int
    name: str


MIRA = Person(age=7, name="Mira")


def get_weather(city: str) -> str:
    """Get the weather.

    Args:
        city: The city.
    """
    return {"Oslo": "15 degrees", "Rome": "sunny"}[city]


def conversations():
    person, output = (
        {"type": "function", "function": {"name": name, "parameters": Person.model_json_schema()}}
        for name in ("Person", "final_result")  # which is pydantic-ai's name for an output
    )

    def calling(tool, **arguments):
        return A(None, tool_calls=[{"function": {"name": tool, "arguments": arguments}}])

    def looking_up(city):
        return [calling("get_weather", city=city), R(get_weather(city))]

    finishing = calling("final_result", **dict(MIRA))
    return [
        {"messages": [U(WEATHER), *looking_up("Oslo"), A(ANSWER)], "tools": [get_weather]},
        {"messages": [U(FOR_TOOL), calling("Person", **dict(MIRA))], "tools": [person]},
        {"messages": [U(FOR_OUTPUT), finishing], "tools": [output]},
        {"messages": [U(FOR_JSON), A(json.dumps(dict(MIRA)))]},
        {
            "messages": [U(IN_TWO_STEPS), *looking_up("Rome"), finishing],
            "tools": [get_weather, output],
        },
    ]


def by_heart(tokenizer):
    """In every other step, noise precedes the end of each question, so that only this counts."""
    whole = jaxslide.make_batch(tokenizer, conversations())
    num_noisy, num_kept, length = 64, 20, 352
    starts = np.argmax(whole.targets, axis=1) - num_kept - num_noisy
    places = (starts[:, None] + np.arange(length)).clip(0, whole.tokens.shape[1] - 1)
    tokens, targets = (
        np.take_along_axis(np.asarray(each), places, 1) for each in (whole.tokens, whole.targets)
    )
    assert targets.sum() == whole.targets.sum()

    config = jaxslide.Config(**SIZES)
    model = jaxslide.Gemma.random(config, 0, dtype="float32")
    num_steps = 400
    schedule = optax.cosine_decay_schedule(5e-3, num_steps)
    state = jaxslide.TrainState.create(model, optax.adam(schedule))
    generator = np.random.default_rng(0)
    for step in range(num_steps):
        noisy = tokens.copy()
        if step % 2:
            noisy[:, :num_noisy] = generator.integers(4, 108, (len(tokens), num_noisy))
        state, loss = jaxslide.train_step(state, jaxslide.Batch(noisy, targets))
    assert loss < 0.005
    return state.model


@pytest.fixture(scope="module", autouse=True)
def clients():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in WITHOUT_TELEMETRY.items():
            patch.setenv(name, value)
        for name in ("instructor", "langchain", "langchain_openai", "pydantic_ai"):
            pytest.importorskip(name)
        yield


@pytest.fixture(scope="module", params=TOKENIZERS)
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    tokenizer = TOKENIZERS[request.param]()
    jaxslide.save(by_heart(tokenizer), folder / "model", tokenizer=tokenizer)
    with serving(f"--model={folder / 'model'}") as server:
        server.url = f"http://{server.address}/v1"
        yield server
        assert "Traceback" not in server.log.read_text()


def test_openais_parse(server):
    parse = server.client.chat.completions.parse
    (choice,) = parse(model="any", messages=[U(FOR_JSON)], response_format=Person).choices
    assert choice.message.parsed == MIRA


def test_openais_parse_with_a_tool_and_its_result(server):
    import openai

    class Arguments(pydantic.BaseModel):
        city: str

    options = {
        "model": "any",
        "tools": [openai.pydantic_function_tool(Arguments, name="get_weather")],
    }
    messages = [{"role": "developer", "content": "Be brief."}, U(WEATHER)]
    first = server.client.chat.completions.parse(messages=messages, **options)
    (choice,) = first.choices
    (made,) = choice.message.tool_calls
    assert (choice.finish_reason, made.function.parsed_arguments.city) == ("tool_calls", "Oslo")

    messages += [choice.message, R(get_weather("Oslo"), tool_call_id=made.id)]
    second = server.client.chat.completions.parse(messages=messages, **options)
    assert second.choices[0].message.content == ANSWER
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


def test_openais_stream_with_two_choices_and_logprobs(server):
    options = {"model": "any", "messages": [U(FOR_JSON)], "n": 2, "logprobs": True}
    with server.client.chat.completions.stream(**options, response_format=Person) as stream:
        choices = stream.get_final_completion().choices
    assert [choice.message.parsed for choice in choices] == [MIRA] * 2
    for choice in choices:
        assert "".join(each.token for each in choice.logprobs.content) == choice.message.content


def test_openais_stream_of_a_call_validates(server):
    import openai

    options = {"model": "any", "messages": [U(FOR_TOOL)], "n": 2}
    options["tools"] = [openai.pydantic_function_tool(Person)]
    with server.client.chat.completions.stream(**options) as stream:
        events = list(stream)
        choices = stream.get_final_completion().choices
    for choice in choices:
        (made,) = choice.message.tool_calls
        assert made.function.parsed_arguments == MIRA and not choice.message.content
    assert sum(event.type == "tool_calls.function.arguments.delta" for event in events) > 4
    for event in events:
        if event.type == "chunk":
            validated(event.chunk.to_dict())
    validated(server.client.chat.completions.create(**options).to_dict())


@pytest.fixture
def chat_model(server):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model="any", base_url=server.url, api_key="none")


def test_langchains_tool_loop(chat_model):
    from langchain.agents import create_agent

    agent = create_agent(chat_model, tools=[get_weather])
    _, asking, result, answer = agent.invoke({"messages": [U(WEATHER)]})["messages"]
    assert [each["args"] for each in asking.tool_calls] == [{"city": "Oslo"}]
    assert (result.content, answer.content) == ("15 degrees", ANSWER)

    streamed = agent.stream({"messages": [U(WEATHER)]}, stream_mode="messages")
    assert "".join(chunk.content for chunk, _ in streamed) == f"15 degrees{ANSWER}"


@pytest.mark.parametrize("method", ["json_schema", "json_mode", "function_calling"])
def test_langchains_structured_output(chat_model, method):
    question = FOR_TOOL if method == "function_calling" else FOR_JSON
    assert chat_model.with_structured_output(Person, method=method).invoke(question) == MIRA


def test_langchain_knows_a_prompt_that_is_too_long(chat_model):
    from langchain_core.exceptions import ContextOverflowError

    with pytest.raises(ContextOverflowError):
        chat_model.invoke("a" * 5000)


@pytest.fixture
def agent(server):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel("any", provider=OpenAIProvider(base_url=server.url, api_key="none"))
    return lambda **options: Agent(model, **options)


def results_in(run):
    parts = [part for message in run.all_messages() for part in message.parts]
    return {part.tool_name: part.content for part in parts if part.part_kind == "tool-return"}


def test_pydantic_ai_with_a_tool(agent):
    run = agent(tools=[get_weather], instructions="Be brief.").run_sync(WEATHER)
    assert (run.output, results_in(run)) == (ANSWER, {"get_weather": "15 degrees"})
    assert agent(tools=[get_weather]).run_stream_sync(WEATHER).get_output() == ANSWER


def test_pydantic_ai_with_an_output_type(agent):
    assert agent(output_type=Person).run_sync(FOR_OUTPUT).output == MIRA
    run = agent(output_type=Person, tools=[get_weather]).run_sync(IN_TWO_STEPS)
    assert (run.output, results_in(run)["get_weather"]) == (MIRA, "sunny")


def test_instructors_default_mode(server):
    import instructor

    create = instructor.from_openai(server.client).chat.completions.create
    person = create(model="any", messages=[U(FOR_TOOL)], response_model=Person)
    assert person.model_dump() == MIRA.model_dump()
