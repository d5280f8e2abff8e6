"""Seeded random calls for a real server, while another client streams and /health is polled."""

import collections
import contextlib
import http.client
import itertools
import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from PIL import Image

from tests.support.pictures import data_url

ODD = [
    None,
    True,
    0,
    -1,
    7,
    8.0,
    0.5,
    1e308,
    2**31,
    10**30,
    "",
    "a",
    "\ud800",
    "<bos>",
    "²",
    [],
    {},
]
ODD += [[[]], [None], ["a", 1], {"a": {}}, {"type": []}, "\0", "x" * 5000, [0] * 3000]
PIXEL = data_url(Image.new("RGB", (2, 2)))
TOOL = {"name": "f", "parameters": {"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {}}}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
USER = {"role": "user", "content": "Hi"}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "multipleOf": 3}}}
COMMON = {
    **{"n": 2, "seed": 1, "stream": True, "stream_options": {"include_usage": True}},
    **{"temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.1},
    **{"presence_penalty": 1, "logit_bias": {"9": 2}, "stop": ["e", "<eos>a"], "min_tokens": 1},
    **{"ignore_eos": True, "prompt_cache_key": "a", "user": "me", "metadata": {"a": 1}},
}
ROUTES = {
    "/v1/completions": {
        "prompt": ["Once", ["a", "b"], [5, 6], [[5], [6, 7]]],
        "extras": {"logprobs": 2, "echo": True},
    },
    "/v1/chat/completions": {
        "messages": [
            [USER],
            [{"role": "system", "content": [{"type": "text", "text": "Be brief."}]}, USER],
            [USER | {"content": [{"type": "image_url", "image_url": {"url": PIXEL}}]}],
            [USER, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": {}}],
        ],
        "extras": {
            **{"logprobs": True, "tool_choice": "none", "chat_template_kwargs": {}},
            "tools": [{"type": "function", "function": TOOL}],
            "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        },
    },
}


def random_call(rng):
    """A valid call, of which often one value, at any depth, has been made odd."""
    path = rng.choice(list(ROUTES))
    (name, prompts), (_, extras) = ROUTES[path].items()
    fields = rng.sample(list((COMMON | extras).items()), rng.randrange(5))
    body = {name: rng.choice(prompts), "max_tokens": 4, **dict(fields)}
    return path, json.dumps(_with_an_odd_value(body, rng) if rng.random() < 0.7 else body)


def _with_an_odd_value(value, rng, depth=0):
    if not isinstance(value, dict | list) or not value or (depth and rng.random() < 0.25):
        return rng.choice(ODD)
    copy = value.copy()
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    copy[key] = _with_an_odd_value(copy[key], rng, depth + 1)
    return copy


@contextlib.contextmanager
def response_to(address, key, path, body=None):
    with contextlib.closing(http.client.HTTPConnection(address, timeout=300)) as connection:
        connection.request(
            "POST" if body else "GET", path, body, {"Authorization": f"Bearer {key}"}
        )
        yield connection.getresponse()


@contextlib.contextmanager
def bystanders(address, key):
    """Yields the seconds waited for /health and between pieces of a stream. Both must go well."""
    waits, done = SimpleNamespace(health=[], stream=[]), threading.Event()
    body = {"prompt": [5], "max_tokens": 40, "ignore_eos": True, "stream": True, "temperature": 0}

    def poll():
        while not done.wait(0.02):
            began = time.monotonic()
            with response_to(address, key, "/health") as response:
                assert response.status == 200
            waits.health.append(time.monotonic() - began)

    def stream():
        texts = set()
        while not done.is_set():
            with response_to(address, key, "/v1/completions", json.dumps(body)) as response:
                pieces = [(time.monotonic(), line) for line in response if line.strip()]
            if response.status != 429:
                times, (*lines, last) = zip(*pieces, strict=True)
                assert last == b"data: [DONE]\n"
                texts.add("".join(json.loads(line[6:])["choices"][0]["text"] for line in lines))
                waits.stream += [b - a for a, b in itertools.pairwise(times)]
        assert len(texts) == 1

    with ThreadPoolExecutor(2) as pool:
        running = [pool.submit(poll), pool.submit(stream)]
        try:
            yield waits
        finally:
            done.set()
        for each in running:
            each.result()


def disturb(address, key, seed, count):
    rng, statuses = random.Random(seed), collections.Counter()
    with bystanders(address, key) as waits:
        for _ in range(count):
            path, body = random_call(rng)
            with response_to(address, key, path, body) as response:
                text = response.read()
            assert response.status < 500 and b"server_error" not in text, body[:2000]
            statuses[response.status] += 1
    return SimpleNamespace(statuses=statuses, waits=waits)
