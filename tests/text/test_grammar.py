"""A random model knows no JSON, so whatever matches here is the grammar's doing."""

import json
import re
import sys

import jax
import numpy as np
import pytest

import jaxslide
from jaxslide import FinishReason, Grammar, Sampler
from jaxslide.cli.main import main
from jaxslide.text import grammar as module
from jaxslide.text.matcher import Matcher
from tests.support import tiny
from tests.support.checks import long
from tests.support.compilations import nothing_compiles

pytest.importorskip("llguidance")
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", None, "é😀"]}, "maxItems": 3},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
}
PATTERN = r"(\d{3}/[a-c]+-){4}é"
CHOICES = ["yes", "yes, sir", "<eos>", "<end_of_turn>", "a▁b", "(x|y)*\n"]


def complete(model, tokenizer, seed, **options):
    grammars = [Grammar.json(SCHEMA), Grammar.regex(PATTERN), Grammar.choice(CHOICES), None]
    options = {"grammar": grammars, "max_new_tokens": [200, 200, 200, 20]} | options
    options |= {"sampler": Sampler(temperature=3.0), "key": jax.random.key(seed), "details": True}
    return jaxslide.complete(model, tokenizer, ["Go:"] * 4, **options)


def test_every_reply_matches_and_a_new_grammar_compiles_nothing(model, tokenizer):
    jsonschema, chosen = pytest.importorskip("jsonschema"), set()
    for seed in range(24):
        as_json, as_regex, choice, _ = replies = complete(model, tokenizer, seed)
        assert {reply.finish_reason for reply in replies[:3]} == {FinishReason.STOP}
        jsonschema.validate(json.loads(as_json.text), SCHEMA)
        outside_strings = re.sub(r'"(\\.|[^"\\])*"', "", as_json.text)
        assert not re.search(r"\s", re.sub("[,:] ", "", outside_strings))
        assert re.fullmatch(PATTERN, as_regex.text)
        chosen.add(choice.text)
    assert chosen == set(CHOICES)
    with nothing_compiles():
        replies = complete(model, tokenizer, 0, grammar=Grammar.choice(["no"]))
    assert [reply.text for reply in replies] == ["no"] * 4


def test_greedy_takes_the_best_token_that_can_still_match(model, spec, tokenizer):
    options = ["the winter on the river", "the winter in the other north", "the wind", "the"]
    texts = [tokenizer.decode([token]) for token in range(tiny.VOCAB)]
    prompt, reply, text = jaxslide.encode(tokenizer, "Go:"), [], ""
    while tiny.EOS not in reply:
        allowed = [any(each.startswith(text + more) for each in options) for more in texts]
        allowed[tiny.EOS] = text in options
        logits = spec.logits(prompt + reply)[-1]
        logits[tiny.EOS] -= 100
        reply.append(int(np.where(allowed, logits, -np.inf).argmax()))
        text += texts[reply[-1]]
    sampler = Sampler(temperature=0, logit_bias={tiny.EOS: -100})
    options = {"grammar": Grammar.choice(options), "sampler": sampler}
    (ours,) = jaxslide.complete(model, tokenizer, ["Go:"], details=True, **options)
    assert ours.tokens == reply
    assert "".join(jaxslide.stream(model, tokenizer, "Go:", **options)) == ours.text
    (cut,) = jaxslide.complete(model, tokenizer, ["Go:"], details=True, max_new_tokens=3, **options)
    assert (cut.tokens, cut.finish_reason) == (reply[:3], FinishReason.LENGTH)


@pytest.mark.parametrize("kind", ["lookup", long("model"), long("lookup on a mesh")])
def test_a_draft_changes_nothing_and_a_step_asks_the_host_once(
    model, folder, tokenizer, kind, monkeypatch
):
    target, draft = model, jaxslide.ModelDraft(model, min_confidence=0)
    if "mesh" in kind:
        mesh = jax.make_mesh((2, 2), ("data", "model"))
        target = jaxslide.load(folder, dtype="float32", mesh=mesh)
    if "lookup" in kind:
        draft = jaxslide.LookupDraft(min_match=1)
    masks, asked, accepted = Matcher.masks, [], 0
    monkeypatch.setattr(Matcher, "masks", lambda *given: asked.append(1) or masks(*given))
    loose = [Grammar.regex(r"[ -~]{30}"), Grammar.regex("(ab|c){9}"), Grammar.json(SCHEMA), None]
    for seed in range(4):
        plain = complete(model, tokenizer, seed, grammar=loose)
        asked.clear()
        drafted = complete(target, tokenizer, seed, grammar=loose, draft=draft)
        assert [reply.tokens for reply in drafted] == [reply.tokens for reply in plain]
        assert len(asked) <= sum(len(each.tokens) - each.accepted + 1 for each in drafted[:3])
        accepted += sum(reply.accepted for reply in drafted[:3])
    assert accepted > 10


def test_a_chat_and_the_command_line_take_a_grammar(model, folder, tokenizer, tmp_path, capsys):
    chat = jaxslide.Chat(model, tokenizer, grammar=Grammar.choice(["yes", "no"]), max_rewind=8)
    assert {chat.send("One?"), chat.send("Two?"), chat.regenerate()} <= {"yes", "no"}
    assert chat.send("Three?", grammar=Grammar.regex("[0-9]{5}")).isdecimal()

    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA, indent=2), encoding="utf-16")
    command = ["generate", "Hi", f"--model={folder}", "--max-new-tokens=200"]
    for schema in (tmp_path / "schema.json", json.dumps(SCHEMA)):
        assert main([*command, f"--json-schema={schema}"]) == 0
        assert list(json.loads(capsys.readouterr().out)) == ["name", "age", "pets"]
    assert main([*command, '--json-schema={"type": "array", "uniqueItems": true}']) == 1
    assert "uniqueItems" in capsys.readouterr().err


DEAD_END = {"type": "object", "properties": {"n": {"type": "integer"}}}
DEAD_END |= {"patternProperties": {"^n$": {"type": "integer"}}, "additionalProperties": False}


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it takes the whole timeout")
def test_a_grammar_that_takes_too_long_to_build_is_refused(monkeypatch):
    monkeypatch.setattr(module, "MAX_GRAMMAR_SECONDS", 1)
    multiples = [{"type": "integer", "multipleOf": step} for step in range(900, 1000)]
    with pytest.raises(ValueError, match="building it takes over 1 seconds"):
        Grammar.json({"anyOf": multiples})
    Grammar.json(multiples[0])
    Grammar.json(DEAD_END | {"patternProperties": {"^n": {"type": "integer"}}})


@pytest.mark.parametrize(
    "make, given, cause",
    [
        (Grammar.json, {"type": "array", "uniqueItems": True}, "not supported.*uniqueItems"),
        (Grammar.json, {"type": "integer", "minimum": 5, "maximum": 2}, "not supported"),
        (Grammar.json, {"$ref": "other.json"}, "not supported"),
        (Grammar.json, {"x-guidance": {"lenient": True}}, "x-guidance"),
        (Grammar.json, "{'type': 'object'}", "not valid JSON"),
        (Grammar.json, ["string"], "A schema is like"),
        (Grammar.json, {"items": {"type": "integer", "multipleOf": 2**30}}, "multipleOf is"),
        (Grammar.json, DEAD_END, "stuck after .*patternProperties"),
        (Grammar.json, {"type": "array", "items": {"properties": {"a": DEAD_END}}}, "stuck"),
        (Grammar.json, {"$ref": "#"}, "stuck"),
        (Grammar.regex, "(?=a)a", "not supported"),
        (Grammar.regex, "(", "not supported"),
        (Grammar.regex, "", "non-empty"),
        (Grammar.choice, "yes", "a list"),
        (Grammar.choice, [], "a list"),
    ],
)
def test_what_cannot_be_enforced_is_refused_up_front(make, given, cause):
    with pytest.raises(ValueError, match=re.compile(cause, re.DOTALL)):
        make(given)


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"stop": "e"}, "cut"),
        ({"stop_tokens": ()}, "needs a stop token"),
        ({"grammar": SCHEMA}, "Grammar.json"),
        ({"grammar": [None, None]}, "2 values"),
    ],
)
def test_options_that_would_break_the_match_are_refused(model, tokenizer, options, cause):
    options = {"grammar": Grammar.choice(["yes"])} | options
    with pytest.raises(ValueError, match=cause):
        jaxslide.complete(model, tokenizer, ["Go:"], **options)
