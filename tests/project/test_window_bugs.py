"""The three public bug reports that jaxslide exists to rule out, through every entry point."""

import json

import jax
import numpy as np
import pytest

import jaxslide
from jaxslide.cli.main import main
from tests.support import gemma4
from tests.support.checks import close, is_greedy, long, rows
from tests.support.tiny import BOS, END_OF_TURN, EOS, LOCAL, ids


@pytest.fixture(scope="module", params=["gemma 3", "e2b", *map(long, ["e4b", "dense", "moe"])])
def case(request, model, spec, folder, load_gemma4):
    return (model, spec, folder) if request.param == "gemma 3" else load_gemma4(request.param)


def by_hand(model, prompt, count, call=lambda model, tokens, cache: model(tokens, cache)):
    cache, tokens = model.init_cache(1, 64, max_rewind=0), list(prompt)
    for position in range(len(prompt) + count - 1):
        logits, cache = call(model, np.array([tokens[position : position + 1]]), cache)
        if position + 1 == len(tokens):
            tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :]


@jax.jit
def forty_tokens(model, prompts, mask):
    return jaxslide.generate(model, prompts, mask=mask, max_new_tokens=40, stop_tokens=())


def inside_jit(model, prompt, count):
    padded = np.array([[0] * (21 - len(prompt)) + prompt])
    return rows(forty_tokens(model, padded, padded > 0))[0][:count]


def turn_by_turn(model, prompt, count):
    out, tokens = jaxslide.generate(model, [prompt], max_new_tokens=0), []
    for _ in range(count):
        out = jaxslide.generate(model, [[]], cache=out.cache, max_new_tokens=1)
        tokens += rows(out)[0]
    return tokens


ENTRY_POINTS = {
    "model": by_hand,
    "jitted model": lambda *given: by_hand(*given, call=jax.jit(jaxslide.Gemma.__call__)),
    "generate": lambda m, p, n: rows(jaxslide.generate(m, [p], max_new_tokens=n, stop_tokens=()))[
        0
    ],
    "jitted generate": inside_jit,
    "continued generate": turn_by_turn,
}
# Report 1 is a wrong position once the prompt outgrows the window; report 2 a long answer's decay.
REPORTS = pytest.mark.parametrize(
    "length, count", [(21, 4), (3, 40)], ids=["report_1_position", "report_2_ring_and_mask"]
)


def test_report_1_the_length_does_not_stop_at_the_window(case):
    model, spec, _ = case
    _, cache = model([ids(21)[:20]], model.init_cache(1, 64, max_rewind=0))
    logits, cache = model([ids(21)[20:]], cache)
    assert cache.lengths.tolist() == [21] and cache.layers[0].keys.shape[2] == 8
    close(logits[0, 0], spec.logits(ids(21))[20])


def test_report_2_every_step_of_a_long_answer_has_the_right_logits(case):
    model, spec, _ = case
    is_greedy(spec, ids(3), jaxslide.generate(model, [ids(3)], max_new_tokens=400, stop_tokens=()))


@REPORTS
@pytest.mark.parametrize("entry", ENTRY_POINTS.values(), ids=ENTRY_POINTS)
def test_array_entry_points(case, entry, length, count):
    model, spec, _ = case
    assert entry(model, ids(length), count) == spec.greedy(ids(length), count)


@REPORTS
def test_text_entry_points(case, tokenizer, folder, capsys, length, count):
    model, spec, source = case
    for letters in ("xy", "yx", "xz"):  # the reference must not end before it is past the window
        text = (letters * length)[: length - 1]
        prompt = [BOS, *tokenizer.convert_tokens_to_ids(list(text))]
        tokens = spec.greedy(prompt, count, stop=[EOS])
        if len(tokens) == count:
            break
    expected = tokenizer.decode(tokens, skip_special_tokens=True)
    assert len(tokens) == count
    assert jaxslide.complete(model, tokenizer, [text], max_new_tokens=count) == [expected]
    assert "".join(jaxslide.stream(model, tokenizer, text, max_new_tokens=count)) == expected

    main(
        [
            "generate",
            text,
            "--raw",
            "--json",
            f"--model={source}",
            f"--tokenizer={folder}",
            f"--max-new-tokens={count}",
            "--dtype=float32",
        ]
    )
    assert json.loads(capsys.readouterr().out)["tokens"] == tokens

    engine = jaxslide.Engine(model, tokenizer, batch_size=1, max_length=64, max_rewind=0)
    assert engine.run([text], max_new_tokens=count)[0].tokens == tokens

    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": text}], add_generation_prompt=True
    )
    chat = jaxslide.Chat(model, tokenizer, max_new_tokens=count, max_rewind=0)
    chat.send(text)
    assert rows(chat.last) == [spec.greedy(prompt["input_ids"], count, stop=[EOS, END_OF_TURN])]


@pytest.mark.parametrize("agrees", [True, False], ids=["self", "disagreeing"])
@pytest.mark.parametrize("seed", range(8))
def test_report_3_rollback_on_a_wrapped_window(build, tokenizer, seed, agrees):
    shape = {"layer_types": [LOCAL] * 2, "sliding_window": 6, "vocab_size": 64, "head_dim": 8}
    shape |= {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    model, spec = build(seed=seed, **shape)
    small = model if agrees else build(seed=seed + 100, **shape)[0]
    prompt, draft = ids(12, seed, vocab=64), jaxslide.ModelDraft(small, 12, min_confidence=0)
    out = jaxslide.generate(model, [prompt], max_new_tokens=8, stop_tokens=(), draft=draft)
    assert out.lengths[0] == 8 and (out.acceptance_rate == 1) == agrees
    is_greedy(spec, prompt, out)
    close(model([[5]], out.cache)[0][0, 0], spec.logits([*prompt, *rows(out)[0], 5])[-1])
    if seed == 0:
        engine = jaxslide.Engine(
            model, tokenizer, batch_size=1, max_length=64, draft=draft, max_rewind=0
        )
        assert [engine.run([prompt], max_new_tokens=8, stop_tokens=())[0].tokens] == rows(out)


@pytest.mark.parametrize("flavour", ["e2b", *map(long, ["e4b", "dense", "moe"])])
@pytest.mark.parametrize("agrees", [True, False], ids=["self", "disagreeing"])
def test_report_3_on_gemma_4(load_gemma4, flavour, agrees, tmp_path):
    model, spec, _ = load_gemma4(flavour)
    small = model if agrees else jaxslide.load(gemma4.Spec.create(flavour, 1).write(tmp_path))
    draft = jaxslide.ModelDraft(small, 12, min_confidence=0)
    out = jaxslide.generate(model, [ids(12)], max_new_tokens=30, stop_tokens=(), draft=draft)
    assert out.lengths[0] == 30 and (out.acceptance_rate == 1) == agrees
    is_greedy(spec, ids(12), out)
    out = jaxslide.generate(model, [[5]], cache=out.cache, max_new_tokens=2, stop_tokens=())
    is_greedy(spec, out.cache.tokens[0, :43].tolist(), out)
