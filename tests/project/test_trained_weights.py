"""Trained weights. JAXSLIDE_TEST_CHECKPOINT names a Hugging Face folder of Gemma 3 270M."""

import json
import os
from pathlib import Path

import numpy as np
import optax
import pytest

import jaxslide
from jaxslide.checkpoints.convert import convert
from tests.support import servers
from tests.support.checks import close, python, rows, torch_logits, transformers_model
from tests.support.tiny import END_OF_TURN, log_softmax

SOURCE, GGUF = (os.environ.get(f"JAXSLIDE_TEST_{name}") for name in ("CHECKPOINT", "GGUF"))
pytestmark = [pytest.mark.trained, pytest.mark.skipif(not SOURCE, reason="no checkpoint is named")]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    convert(SOURCE, folder)
    return folder


@pytest.fixture(scope="module")
def model(converted):
    return jaxslide.load(converted, dtype="float32")


@pytest.fixture(scope="module")
def tokenizer(converted):
    return jaxslide.load_tokenizer(converted)


@pytest.fixture(scope="module")
def reference():
    return transformers_model(SOURCE)


@pytest.fixture(scope="module")
def diary(tokenizer):
    """A fact, over 1,000 tokens about other things, and the start of the fact again."""
    rng = np.random.default_rng(0)
    doings = ["walked to the market", "repaired the fence", "read by the window", "baked bread"]
    days = " ".join(f"On day {day} we {rng.choice(doings)}." for day in range(1, 112))
    ids = jaxslide.encode(
        tokenizer, f"The secret password is zanzibar. {days} The secret password is"
    )
    assert len(ids) > 1020
    return ids


def test_1500_generated_tokens_have_transformers_logits(model, tokenizer, reference):
    prompt = jaxslide.encode(tokenizer, "The history of the city begins")
    options = {"sampler": jaxslide.Sampler(top_k=64, top_p=0.95), "stop_tokens": ()}
    out = jaxslide.generate(model, [prompt], max_new_tokens=1500, **options)
    ids = prompt + rows(out)[0]
    assert out.lengths[0] == 1500 and len(set(ids)) > 200
    expected = torch_logits(reference, ids)
    after = zip(expected[len(prompt) - 1 :], rows(out)[0], strict=False)
    close(
        out.logprobs[0],
        [row[t] - np.log(np.exp(row.astype(float)).sum()) for row, t in after],
        2e-3,
    )

    cache, start, worst = model.init_cache(1, 2048), 0, 0.0
    for size in [100, 1, 1, 1, 1] * 14 + [1] * (len(ids) - 14 * 104):
        logits, cache = model([ids[start : start + size]], cache)
        worst = max(worst, np.abs(np.asarray(logits)[0] - expected[start : start + size]).max())
        start += size
    print(f"Largest difference in {start} positions: {worst:.1e}")
    assert start == len(ids) and worst < 2e-3


@pytest.mark.long
@pytest.mark.parametrize(
    ("forms", "attention"), [("gpu", "portable"), ("tpu", "portable"), ("cpu", "ragged")]
)
def test_the_command_writes_1500_exact_tokens_in_each_accelerators_forms(
    model, tokenizer, reference, forms, attention, tmp_path
):
    never_chosen = tokenizer.pad_token_id
    jaxslide.save(model.replace(stop_tokens=(never_chosen,)), tmp_path, tokenizer=tokenizer)
    text = "The history of the city begins"
    flags = f"--raw --json --temperature 0 --repetition-penalty 1.3 --attention {attention}"
    flags += f" --max-new-tokens 1500 --dtype float32 --mesh 1,1 --model {tmp_path}"
    variables = {**os.environ, "JAXSLIDE_FORMS": forms}
    out = json.loads(
        python("-m", "jaxslide", "generate", text, *flags.split(), env=variables).stdout
    )
    prompt, tokens = jaxslide.encode(tokenizer, text), out["tokens"]
    assert len(tokens) == 1500 and len(set(tokens)) > 200

    logits = torch_logits(reference, prompt + tokens)[len(prompt) - 1 : -1]
    expected = [log_softmax(row.astype(float))[t] for row, t in zip(logits, tokens, strict=True)]
    for position, row in enumerate(logits):
        seen = list({*prompt, *tokens[:position]})
        row[seen] = np.where(row[seen] < 0, row[seen] * 1.3, row[seen] / 1.3)
    print(f"Largest difference: {np.abs(np.subtract(out['logprobs'], expected)).max():.1e}")
    assert logits.argmax(-1).tolist() == tokens
    close(out["logprobs"], expected, atol=2e-3)


def test_a_fact_1000_tokens_back_is_recalled_as_transformers_does(
    model, tokenizer, reference, diary
):
    (tokens,) = rows(jaxslide.generate(model, [diary], max_new_tokens=6))
    assert "zanzibar" in tokenizer.decode(tokens)
    assert (
        torch_logits(reference, diary + tokens)[len(diary) - 1 : -1].argmax(-1).tolist() == tokens
    )


@pytest.mark.long
def test_speculation_past_the_window_equals_plain_decoding(model, converted, diary):
    cache = jaxslide.generate(model, [diary[:600]], max_new_tokens=0).cache
    options = {"max_new_tokens": 32, "cache": cache, "sampler": jaxslide.Sampler(top_k=64)}
    plain = jaxslide.generate(model, [[]], **options)
    rounded = jaxslide.load(converted, dtype="bfloat16")
    for draft in (jaxslide.LookupDraft(), jaxslide.ModelDraft(rounded)):
        out = jaxslide.generate(model, [[]], draft=draft, **options)
        assert rows(out) == rows(plain) and out.accepted[0] > 0
        close(out.logprobs, plain.logprobs, atol=2e-3)


@pytest.mark.long
def test_a_short_lora_run_teaches_a_format_that_ends_its_turn(model, tokenizer):
    words = [
        "apple",
        "river",
        "stone",
        "cloud",
        "tiger",
        "piano",
        "candle",
        "forest",
        "window",
        "bottle",
        "garden",
        "pencil",
    ]
    records = [{"prompt": f"Label {w}", "completion": json.dumps({"label": w})} for w in words]
    training, held_out = records[:8], jaxslide.make_batch(tokenizer, records[8:], length=20)
    state = jaxslide.TrainState.create(model.with_lora(8), optax.adam(1e-3))
    before = jaxslide.loss(state.model, held_out)
    for step in range(24):
        batch = jaxslide.make_batch(tokenizer, training[step % 2 :: 2], length=20)
        state, _ = jaxslide.train_step(state, batch, remat=False, donate=True)
    after = jaxslide.loss(state.model, held_out)
    print(f"Held-out loss: {before:.2f} before, {after:.2f} after")
    assert after < before / 4

    chat = jaxslide.Chat(state.model.merged(), tokenizer, max_new_tokens=16)
    assert json.loads(chat.send("Label ocean")) == {"label": "ocean"}
    assert rows(chat.last)[0][-1] == END_OF_TURN


@pytest.mark.skipif(not GGUF, reason="needs the GGUF file that the checkpoint was made from")
def test_the_gguf_file_matches_the_folder(model, tokenizer, diary):
    expanded = jaxslide.load(GGUF, dtype="bfloat16")  # the folder's weights are rounded so
    assert expanded.config == model.config
    widened = model.replace(params=optax.tree.cast(expanded.params, "float32"))
    close(widened([diary[:100]])[0], model([diary[:100]])[0], atol=2e-3)

    rebuilt = jaxslide.load_tokenizer(GGUF)
    sources = sorted(Path(jaxslide.__file__).parent.rglob("*.py"))
    # A text-only GGUF file ends before the image token.
    texts = [path.read_text(encoding="utf-8").replace("<image_soft_token>", "") for path in sources]
    for text in [
        *texts,
        "Ünïcödé 日本語のテキスト 😀\t\t<table>   x" + " " * 70,
        "<start_of_turn>",
    ]:
        assert rebuilt.encode(text) == tokenizer.encode(text)
        assert jaxslide.encode(rebuilt, text) == jaxslide.encode(tokenizer, text)


@pytest.mark.long
def test_lm_eval_gives_the_scores_of_its_own_back_end(model, tokenizer, monkeypatch):
    from jaxslide.bench.evaluation import EvalModel

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    responses, scores = servers.evaluate_with_transformers(SOURCE)
    with servers.serving(f"--model={SOURCE}", "--dtype=float32", "--mesh=1,1") as server:
        over_http = servers.evaluate_over_http(server, SOURCE)
    for ours in (over_http, servers.evaluate(EvalModel(jaxslide.Engine(model, tokenizer)))):
        pairs = zip(ours[0], responses, strict=True)
        worst = max(abs(a - b) for a, b in pairs if isinstance(a, float))
        print(f"\n{ours[1]}; log-likelihoods differ by at most {worst:.1e}")
        assert ours[0] == pytest.approx(responses, abs=1e-3)
        assert ours[1] == pytest.approx(scores, rel=1e-3)
