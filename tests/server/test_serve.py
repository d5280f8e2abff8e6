"""The server as a real process, through the `openai` package, lm-eval and plain HTTP."""

import contextlib
import http.client
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from PIL import Image

import jaxslide
from jaxslide import Sampler
from jaxslide.cli.main import main
from tests.support import servers, traffic
from tests.support.checks import close
from tests.support.engines import engine_of
from tests.support.pictures import data_url, showing
from tests.support.servers import serving, wait_until
from tests.support.tiny import ids, log_softmax

openai = pytest.importorskip("openai")
jsonschema = pytest.importorskip("jsonschema")
# The `openai` package calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
KEY, HI = "sesame", [{"role": "user", "content": "Hi there"}]
ENDLESS = {"prompt": [5], "max_tokens": 2000, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def server(seeing):
    flags = ["--vision", "--batch-size=2", "--max-queue=4", f"--api-key={KEY}", "--name=tiny"]
    flags += ["--api-key=another", "--allow-origin=https://Ours.example/"]
    with serving(f"--model={seeing.folder}", *flags, key=KEY) as server:
        yield server


@pytest.fixture
def alone(seeing, tokenizer):
    def alone(prompt, rows=1, **options):
        options = {"max_new_tokens": 20, "details": True} | options
        return jaxslide.complete(seeing.model, tokenizer, [prompt] * rows, **options)

    return alone


def sent(server, path, body=None, headers=None):
    connection = http.client.HTTPConnection(server.address, timeout=120)
    headers = {"Authorization": f"Bearer {KEY}"} if headers is None else headers
    body = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, body, headers)
    return connection


def fetch(*arguments):
    with contextlib.closing(sent(*arguments)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def metric(server, name):
    lines = fetch(server, "/metrics")[1].splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"jaxslide_{name}"))


def test_chat_choices_are_those_of_complete_streamed_or_not(server, alone):
    options = {"temperature": 0.9, "top_p": 0.95, "frequency_penalty": 0.5, "logit_bias": {9: 2}}
    expected = alone(HI, 3, sampler=Sampler(**options), key=jax.random.key(7), stop="e")
    options |= {"seed": 7, "n": 3, "stop": "e", "max_completion_tokens": 20, "user": "me"}
    options |= {"model": "tiny", "messages": HI}
    whole = server.client.chat.completions.create(**options)
    assert [choice.message.content for choice in whole.choices] == [r.text for r in expected]
    assert len({reply.text for reply in expected}) == 3
    reasons = [reply.finish_reason.name.lower() for reply in expected]
    assert [choice.finish_reason for choice in whole.choices] == reasons
    assert whole.usage.prompt_tokens == expected[0].prompt_tokens
    assert whole.usage.completion_tokens == sum(len(reply.tokens) for reply in expected)

    usage = {"include_usage": True}
    with server.client.chat.completions.stream(**options, stream_options=usage) as stream:
        *_, last = (event.snapshot for event in stream if event.type == "chunk")
    assert [choice.message.content for choice in last.choices] == [r.text for r in expected]
    assert [choice.finish_reason for choice in last.choices] == reasons
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1


def test_without_a_seed_calls_differ(server):
    options = {"model": "tiny", "prompt": "a", "temperature": 2, "extra_body": {"ignore_eos": True}}
    first, second = (server.client.completions.create(**options) for _ in range(2))
    assert first.choices[0].text != second.choices[0].text and first.usage.completion_tokens == 16


def test_chat_logprobs(server, alone):
    (reply,) = alone(HI, top_logprobs=3)
    options = {"model": "tiny", "messages": HI, "max_tokens": 20, "logprobs": True}
    whole = server.client.chat.completions.create(**options, top_logprobs=3).choices[0]
    close([each.logprob for each in whole.logprobs.content], reply.logprobs)
    tops = [[top.logprob for top in each.top_logprobs] for each in whole.logprobs.content]
    close(tops, reply.top_logprobs)
    chunks = server.client.chat.completions.create(**options, stream=True)
    streamed = [each.token for chunk in chunks for each in chunk.choices[0].logprobs.content]
    assert streamed == [each.token for each in whole.logprobs.content]


def test_batches_of_ids_with_echo(server, spec, tokenizer):
    prompts = [ids(150, vocab=380), ids(1, 1, vocab=380), tokenizer("Gå in the 家").input_ids]
    options = {"model": "tiny", "echo": True, "logprobs": 2, "max_tokens": 3}
    response = server.client.completions.create(prompt=prompts, **options)
    assert response.usage.prompt_tokens == sum(map(len, prompts))
    for prompt, choice in zip(prompts, response.choices, strict=True):
        tokens = prompt + spec.greedy(prompt, 3)
        expected = log_softmax(spec.logits(tokens))[:-1]
        assert choice.logprobs.token_logprobs[0] is choice.logprobs.top_logprobs[0] is None
        close(choice.logprobs.token_logprobs[1:], expected[np.arange(len(expected)), tokens[1:]])
        close([max(top.values()) for top in choice.logprobs.top_logprobs[1:]], expected.max(axis=1))
    (choice,) = server.client.completions.create(
        prompt="Gå in", **options | {"max_tokens": 0}
    ).choices
    assert choice.text == "Gå in" and choice.logprobs.text_offset == [0, 0, 1, 1, 2, 3]
    assert choice.logprobs.tokens == ["<bos>", "G", "bytes:\\xc3", "bytes:\\xa5", " ", "in"]


def test_an_echo_is_scored_once_for_all_choices(server):
    before = metric(server, "cached_tokens_total")
    options = {"model": "tiny", "echo": True, "logprobs": 2, "max_tokens": 1, "n": 3}
    first, *others = server.client.completions.create(prompt=ids(99, 7, 380), **options).choices
    assert metric(server, "cached_tokens_total") - before == 2 * 98
    for choice in others:
        close(choice.logprobs.token_logprobs[1:], first.logprobs.token_logprobs[1:])


def test_a_schema_and_an_image(server, alone):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    schema["additionalProperties"] = False
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": True}}
    create = server.client.chat.completions.create
    (choice,) = create(model="tiny", messages=HI, response_format=form).choices
    jsonschema.validate(json.loads(choice.message.content), schema)

    messages = showing(data_url(Image.new("RGB", (8, 8), "red")))
    (choice,) = create(model="tiny", messages=messages, max_tokens=20, logprobs=True).choices
    close([each.logprob for each in choice.logprobs.content], alone(messages)[0].logprobs)


def test_the_key_and_the_name_are_those_of_the_flags(server):
    assert fetch(server, "/v1/models", None, {})[0] == 401
    assert [model.id for model in server.client.models.list()] == ["tiny"]
    for origin, status in (("https://ours.example", 200), ("https://other.example", 403)):
        headers = {"Authorization": "Bearer another", "Origin": origin}
        assert fetch(server, "/v1/models", None, headers)[0] == status


def test_a_full_queue_is_429_and_those_who_leave_free_their_places(server):
    before = metric(server, "generated_tokens_total")
    bodies = [ENDLESS | {"stream": index % 2 == 0} for index in range(6)]
    connections = [sent(server, "/v1/completions", body) for body in bodies]
    wait_until(lambda: (metric(server, "running"), metric(server, "waiting")) == (2, 4))
    with pytest.raises(openai.RateLimitError):
        server.client.completions.create(model="tiny", prompt="a")
    for connection in connections:
        connection.close()
    wait_until(lambda: metric(server, "running") + metric(server, "waiting") == 0)
    assert metric(server, 'requests_total{end="cancelled"}') == 6
    assert metric(server, "generated_tokens_total") - before < 6 * 2000


def test_a_client_that_reads_nothing_holds_nobody_up(server):
    body = ENDLESS | {"n": 6, "max_tokens": 300, "logprobs": 20}
    done = metric(server, 'requests_total{end="length"}')
    with contextlib.closing(sent(server, "/v1/completions", body)) as slow:
        wait_until(lambda: metric(server, 'requests_total{end="length"}') == done + 6)
        assert len(server.client.completions.create(model="tiny", prompt="a", n=6).choices) == 6
        assert slow.getresponse().read().count(b"data: ") == 6 * 300 + 1


def test_lm_eval_gives_the_scores_of_its_own_back_end(
    server, model, folder, tokenizer, monkeypatch
):
    pytest.importorskip("lm_eval")
    from jaxslide.bench.evaluation import EvalModel

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    responses, scores = servers.evaluate_with_transformers(folder)
    assert len(responses) == 6 * 6 * 2 + 6 + 6 and "choosing acc,none" in scores
    for ours in (
        servers.evaluate_over_http(server, folder),
        servers.evaluate(EvalModel(engine_of(model, tokenizer))),
    ):
        assert ours[0] == pytest.approx(responses, abs=1e-3)
        assert ours[1] == pytest.approx(scores, rel=1e-3)


def test_seeded_random_bodies_disturb_nobody(server):
    statuses = traffic.disturb(server.address, KEY, seed=0, count=150).statuses
    assert statuses.keys() <= {200, 400, 422, 429} and min(statuses[200], statuses[400]) > 20
    wait_until(lambda: metric(server, "running") + metric(server, "waiting") == 0)
    assert "Traceback" not in server.log.read_text()


def test_a_port_in_use_is_explained(server, capsys):
    assert main(["serve", f"--port={server.address.partition(':')[2]}"]) == 1
    assert "Choose another --port" in capsys.readouterr().err


def test_sigterm_finishes_what_is_running(server):  # the last, since it ends the server
    with ThreadPoolExecutor(3) as pool:
        body = ENDLESS | {"max_tokens": 600}
        calls = [pool.submit(fetch, server, "/v1/completions", body) for _ in range(3)]
        wait_until(lambda: metric(server, "waiting") == 1 and metric(server, "running") == 2)
        server.process.send_signal(signal.SIGTERM)
        assert [call.result()[1].count("data: ") for call in calls] == [601] * 3
    assert server.process.wait(60) == 0 and "Traceback" not in server.log.read_text()
