"""Random traffic for an `Engine`, and the check that each reply is the one it would get alone."""

import dataclasses

import jax
import numpy as np

import jaxslide
from jaxslide import Grammar, Sampler
from tests.support.checks import close

LENGTH = 512
KINDS = [  # few, since each compiles a loop of its own when it runs alone
    {},
    {"sampler": Sampler(top_k=20, top_p=0.9), "stop": ["e", "ab"]},
    {"sampler": Sampler(temperature=1.3, min_p=0.01), "stop_tokens": range(40, 56)},
    {
        "sampler": Sampler(top_k=200, frequency_penalty=0.7, logit_bias={9: 3.0, 1: 5.0}),
        "min_new_tokens": 2,
        "top_logprobs": 3,
    },
    {"grammar": Grammar.regex("[a-f]{3,30}")},
]
KEYS = [jax.random.key(seed) for seed in range(8)]


def engine_of(model, tokenizer, **options):
    sizes = {"batch_size": 3, "max_length": LENGTH, "max_rewind": 8}
    return jaxslide.Engine(model, tokenizer, **sizes | options)


def drained(engine):
    replies = {}
    while engine.busy:
        replies |= {event.request: event.reply for event in engine.step() if event.reply}
    return replies


def play(engine, seed, count, kinds=KINDS):
    """Prompts that share prefixes of any length arrive, and some are cancelled, at random."""
    rng, texts = np.random.default_rng(seed), [""]
    live, finished = {}, []
    while count or engine.busy:
        for _ in range(min(rng.poisson(0.3), count)):
            count -= 1
            base = texts[rng.integers(len(texts))]
            base = base[: rng.choice([len(base), rng.integers(len(base) + 1)])][:150]
            prompt = base + "".join(rng.choice(list("abc "), rng.integers(1, 60)))
            options = kinds[rng.integers(len(kinds))] | {"key": KEYS[rng.integers(len(KEYS))]}
            options["max_new_tokens"] = int(rng.integers(2, 40))
            live[engine.submit(prompt, **options)] = (prompt, options, [])
            texts.append(prompt)
        if live and rng.random() < 0.04:
            engine.cancel(leaving := list(live)[rng.integers(len(live))])
            del live[leaving]
        for event in engine.step():
            prompt, options, events = live[event.request]
            events.append(event)
            if reply := event.reply:
                assert "".join(each.text for each in events) == reply.text
                assert [token.id for each in events for token in each.tokens] == reply.tokens
                finished.append((prompt, options, reply))
                texts.append(prompt + reply.text)
                del live[event.request]
    assert not live and engine.stats.running == engine.stats.waiting == 0
    return finished


def check_each_alone(model, tokenizer, finished):
    for prompt, options, reply in finished:
        same_reply(reply, *jaxslide.complete(model, tokenizer, [prompt], details=True, **options))


def same_reply(reply, expected):
    varying = dict.fromkeys(["logprobs", "top_logprobs", "cached_tokens", "drafted", "accepted"])
    assert dataclasses.replace(reply, **varying) == dataclasses.replace(expected, **varying)
    close(reply.logprobs, expected.logprobs)
    close(reply.top_logprobs or [], expected.top_logprobs or [])
