"""Gemma 4's drafter in the loop. A wrong one gives the right text, so its logits are checked."""

import dataclasses
import runpy

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest

import jaxslide
from jaxslide import Chat, Grammar, Sampler, generate
from jaxslide.decoding.step import _choose_for_draft
from jaxslide.ops.backend import forced_forms
from tests.decoding.test_drafts import PROMPTS, same_as_plain
from tests.support import gemma4, gemma4_text, tiny
from tests.support.assistants import AssistantSpec, Watched, read_by
from tests.support.checks import close, large_copies, long, lowered_loop, rows, same_tree, started
from tests.support.compilations import nothing_compiles
from tests.support.engines import check_each_alone, engine_of, play, same_reply
from tests.support.thinking import END, OPEN
from tests.support.tiny import LOCAL, VOCAB, ids

# At this temperature the noise decides much, and a random drafter that shares it is often right.
HOT = {"sampler": Sampler(temperature=4.0), "key": 3}
TOKENIZER = gemma4_text.tokenizer()
THEIR_MODELS = gemma4_text.CONFIGS.parent / "tiny.py"


@pytest.fixture(scope="module")
def with_drafter(load_gemma4, tmp_path_factory):
    """Gives a model, its draft, their references, and the draft's folder."""

    def load(flavour="e2b", **options):
        model, spec, _ = load_gemma4(flavour)
        drafter = AssistantSpec.create(spec)
        folder = drafter.write(tmp_path_factory.mktemp("assistant"))
        options = {"dtype": "float32", "min_confidence": 0} | options
        return model, jaxslide.load_draft(folder, **options), spec, drafter, folder

    return load


def tight(model, **options):
    """A cache whose rings hold the window and nothing more."""
    return model.init_cache(3, 64, max_rewind=0, **options)


def check_seen(spec, drafter, count):
    """The loop has made `count` guesses since the last look, each from the reference's logits."""
    seen = Watched.seen()
    assert len(seen) == count > 0
    for each in seen:
        close(each.logits, drafter.logits(spec, each.ids, each.guesses), 1e-3)
    return seen


# Its logits


@pytest.mark.parametrize("flavour", ["e2b", long("dense")])
def test_logits_past_the_window_after_rejections_and_after_a_rewind(with_drafter, flavour):
    model, draft, spec, drafter, _ = with_drafter(flavour)
    first = same_as_plain(model, PROMPTS, Watched.of(draft), cache=tight(model), **HOT)
    seen = check_seen(spec, drafter, first.drafted.sum())
    assert 0.05 < first.acceptance_rate < 0.95
    assert {len(each.guesses) for each in seen} == {0, 1, 2, 3}
    assert min(len(each.ids) for each in seen) < 8 and max(len(each.ids) for each in seen) > 40

    # The draft that comes back must not use the state of a token that is no longer the last.
    # A ring that has gone back by one has lost the oldest key of the window.
    for cache, prompts in [(first.cache.rewind(1), [[5], [6], [7, 8]]), (first.cache, [[]] * 3)]:
        options = HOT | {"cache": cache, "max_new_tokens": 10}
        check_seen(
            spec, drafter, same_as_plain(model, prompts, first.draft, **options).drafted.sum()
        )


@pytest.mark.parametrize("window", [7, 9])
def test_a_window_that_is_off_by_one_would_show(with_drafter, window):
    _, _, spec, drafter, _ = with_drafter("dense")
    wrong = drafter.logits(spec, ids(20), window=window)
    assert abs(wrong - drafter.logits(spec, ids(20))).max() > 0.01


@pytest.mark.parametrize("flavour", ["e2b", "dense"])
def test_the_reference_is_transformers_assistant(with_drafter, flavour):
    torch = pytest.importorskip("torch")
    from transformers import Gemma4AssistantForCausalLM

    _, _, spec, drafter, folder = with_drafter(flavour)
    theirs, report = Gemma4AssistantForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    _, keys = read_by(spec, ids(20))
    keys[LOCAL] = [part[:, -8:] for part in keys[LOCAL]]
    joined = np.random.default_rng(0).normal(size=64)
    logits, hidden = drafter.step(joined, keys, 20)
    with torch.no_grad():
        out = theirs.eval()(
            inputs_embeds=torch.tensor(joined).float()[None, None],
            position_ids=torch.tensor([[20]]),
            shared_kv_states=jax.tree.map(lambda part: torch.tensor(part).float()[None], keys),
        )
    same_scores(logits, out.logits[0, 0].numpy())
    close(hidden, out.last_hidden_state[0, 0].numpy())


def same_scores(ours, theirs):
    """transformers gives one low logit to every id outside the chosen clusters."""
    is_scored = np.isfinite(ours)
    close(ours[is_scored], theirs[is_scored], 1e-3)
    assert (theirs[~is_scored] < theirs[is_scored].min()).all()


@pytest.mark.long
@pytest.mark.torch
@pytest.mark.skipif(not THEIR_MODELS.exists(), reason="needs the reference models")
@pytest.mark.parametrize("flavour", ["e2b", "e4b", "dense", "moe", "unified"])
def test_logits_match_transformers_models_of_each_flavour(flavour, tmp_path):
    torch = pytest.importorskip("torch")
    theirs = runpy.run_path(str(THEIR_MODELS))
    is_unified = flavour == "unified"
    target = theirs["unified_model"]() if is_unified else theirs["multimodal_model"](flavour)
    assistant = theirs["assistant_model"](flavour)
    model = jaxslide.load(theirs["save"](target, tmp_path / "model"), dtype="float32")
    model = model.replace(suppress_tokens=tuple(theirs["MEDIA"].values()))
    draft, published = (
        jaxslide.load_draft(theirs["save"](assistant, tmp_path / str(form), form), dtype="float32")
        for form in (False, True)
    )
    same_tree(published.assistant.params, draft.assistant.params)
    published.check(model)

    def check(count):
        seen = Watched.seen()
        assert len(seen) == count > 0
        for each in seen:
            steps = len(each.guesses) + 1
            logits = theirs["draft_logits"](target, assistant, torch.tensor([each.ids]), steps)[0]
            if logits[:-1].argmax(-1).tolist() == each.guesses:  # unless it chose a media token
                same_scores(each.logits, logits[-1].numpy())
            else:
                count -= 1
        assert count > len(seen) / 2

    options = {"max_new_tokens": 12, "stop_tokens": ()}
    prompts = [ids(n, n, vocab=120) for n in (2, 19)]
    first = generate(model, prompts, draft=Watched.of(draft), **options)
    check(first.drafted.sum())
    assert first.accepted.sum() < first.drafted.sum()
    check(
        generate(
            model, [[], [5]], cache=first.cache.rewind(7), draft=first.draft, **options
        ).drafted.sum()
    )

    if flavour != "e2b":  # the engine's programs are costly, and it treats all flavours alike
        return
    engine = engine_of(model, TOKENIZER, draft=first.draft)
    for prompt in (ids(40, vocab=120), [*ids(40, vocab=120), 7, 8]):
        (reply,) = engine.run([prompt], **options)
        check(reply.drafted)
    assert reply.cached_tokens >= 39


@pytest.mark.long
def test_logits_after_a_reused_prefix_and_in_a_refilled_slot(with_drafter):
    model, draft, spec, drafter, _ = with_drafter()
    engine = engine_of(model, TOKENIZER, draft=Watched.of(draft))
    options = {"sampler": HOT["sampler"], "max_new_tokens": [4, 20, 9, 12, 12], "stop_tokens": ()}
    prompts = [ids(3), ids(40), ids(9, 1), [*ids(40), 7, 8], ids(40)]
    replies = engine.run(prompts, **options)
    check_seen(spec, drafter, sum(reply.drafted for reply in replies))
    assert replies[3].cached_tokens >= 39 and sum(reply.accepted for reply in replies) > 0
    plain = engine_of(model, TOKENIZER).run(prompts, **options)
    for reply, expected in zip(replies, plain, strict=True):
        same_reply(reply, expected)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:A reply ended with a thought")
def test_a_chat_that_thinks_is_asked_again_and_is_saved(with_drafter, tmp_path):
    model, draft, spec, drafter, _ = with_drafter()
    options = HOT | {"max_new_tokens": 20, "chat_template_kwargs": {"enable_thinking": True}}
    plain = Chat(model, TOKENIZER, **options)
    chat = Chat(model, TOKENIZER, draft=Watched.of(draft), **options)

    def in_both(act):
        act(chat), act(plain)
        same_reply(chat.reply, plain.reply)
        check_seen(spec, drafter, chat.reply.drafted)

    in_both(lambda each: each.send("Hello"))
    in_both(lambda each: list(each.stream("And then?")))
    in_both(lambda each: list(each.stream_again()))
    chat.save(tmp_path / "chat")
    chat = Chat.load(model, TOKENIZER, tmp_path / "chat", draft=Watched.of(draft), **options)
    in_both(lambda each: each.send("Go on."))
    assert chat.reply.cached_tokens > 0


@pytest.mark.long
def test_logits_from_an_int8_cache(with_drafter):
    model, draft, spec, drafter, _ = with_drafter()
    options = HOT | {"max_new_tokens": 30, "cache": tight(model, quantize="int8")}
    out = generate(model, PROMPTS, draft=Watched.of(draft), **options)
    assert rows(out) == rows(generate(model, PROMPTS, **options)) and out.accepted.sum() > 0

    def error(each, **rounding):
        expected = drafter.logits(spec, each.ids, each.guesses, **rounding)
        return abs(np.exp(each.logits) - np.exp(expected)).max()

    # A value on the edge between two steps may round either way, and moves the later logits.
    seen = Watched.seen()
    assert np.median([error(each, stored=tiny.rounded) for each in seen]) < 1e-4
    assert np.median([error(each) for each in seen]) > 1e-3


@pytest.mark.long
def test_it_is_given_the_state_that_hooks_have_changed(with_drafter):
    model, draft, spec, drafter, _ = with_drafter()
    direction = np.linspace(-1, 1, 32, dtype=np.float32)
    hooked = model.with_hooks({"layers.1.residual": lambda x, positions: x + direction})
    steered = gemma4.Spec(spec.config, spec.weights, lambda i, x: x + direction * (i == 1))
    out = same_as_plain(hooked, PROMPTS, Watched.of(draft), cache=tight(model), **HOT)
    check_seen(steered, drafter, out.drafted.sum())


@pytest.mark.long
@pytest.mark.parametrize("form", ["ragged", "gpu", "tpu"])
def test_logits_in_each_form_of_attention_past_its_blocks(with_drafter, form):
    model, draft, spec, drafter, _ = with_drafter()
    if form == "ragged":
        model = model.replace(attention=form)
    options = {"max_new_tokens": 4, "cache": model.init_cache(2, 1024, max_rewind=0)}
    with forced_forms("cpu" if form == "ragged" else form):
        out = generate(model, [ids(530), ids(3)], draft=Watched.of(draft), **options)
    check_seen(spec, drafter, out.drafted.sum())


@pytest.mark.long
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_on_a_mesh(with_drafter, load_gemma4):
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices()[:4])
    whole, draft, spec, drafter, folder = with_drafter("e4b", mesh=mesh)
    model = jaxslide.load(load_gemma4("e4b")[2], dtype="float32", mesh=mesh)
    queries = draft.assistant.params["layers_0"]["self_attn"]["q_proj"]["weight"]
    assert queries.addressable_shards[0].data.shape == (16, 24)

    options = HOT | {"max_new_tokens": 20, "stop_tokens": ()}
    expected = rows(generate(whole, PROMPTS[:2], **options))
    out = generate(model, PROMPTS[:2], draft=Watched.of(draft), **options)
    assert rows(out) == expected and out.accepted.sum() > 0
    check_seen(spec, drafter, out.drafted.sum())

    engine = engine_of(model, TOKENIZER, batch_size=2, draft=draft)
    engine.run(PROMPTS, **options)
    with nothing_compiles():
        assert [reply.tokens for reply in engine.run(PROMPTS[:2], **options)] == expected
    with jax.set_mesh(mesh):
        assert rows(generate(model, PROMPTS[:2], draft=draft, **options)) == expected
    with pytest.raises(ValueError, match="Load it with mesh=model.mesh"):
        generate(model, PROMPTS, draft=jaxslide.load_draft(folder))


# Its guesses


def test_a_drafter_with_broken_weights_changes_nothing(with_drafter):
    model, draft, *_ = with_drafter()
    draft = Watched.of(draft)

    def broken(name, factor):
        params = draft.assistant.params
        module = jax.tree.map(lambda x: x * factor if x.dtype.kind == "f" else x, params[name])
        return draft.replace(assistant=draft.assistant.replace(params=params | {name: module}))

    options = HOT | {"cache": tight(model)}
    for name in ("pre_projection", "embed_tokens"):
        assert not same_as_plain(model, PROMPTS, broken(name, jnp.nan), **options).drafted.any()
    for name in ("post_projection", "masked_embedding", "norm"):
        for factor in (jnp.nan, jnp.inf):
            same_as_plain(model, PROMPTS, broken(name, factor), **options)


def test_it_stops_after_an_unsure_guess_and_at_a_replys_limit(with_drafter):
    model, draft, *_ = with_drafter()
    draft = Watched.of(draft)
    options = HOT | {"cache": tight(model)}
    same_as_plain(model, PROMPTS, draft, **options)

    for limit, count in [(1, 0), (2, 1)]:  # the first step has no state to guess from
        out = same_as_plain(model, PROMPTS, draft, max_new_tokens=limit, **options)
        assert out.drafted.tolist() == [count] * 3
    with nothing_compiles():
        unsure = same_as_plain(model, PROMPTS, draft.replace(min_confidence=1), **options)
    # Each later step makes one guess, and gains one token more if that was right.
    assert set((30 - unsure.drafted - unsure.accepted).tolist()) <= {0, 1}


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": Sampler(top_k=20, top_p=0.9)},
        long({"sampler": [None, Sampler(min_p=0.2), Sampler(top_k=5)]}),
        {"sampler": Sampler(frequency_penalty=2.0, logit_bias={5: 3.0}), "min_new_tokens": 20},
        long({"process": lambda logits, tokens, length: logits + 3 * (jnp.arange(VOCAB) % 2)}),
    ],
    ids=["top-k", "each row's own", "penalties", "process"],
)
def test_a_guess_among_clusters_is_the_rows_own_choice(model, options):
    """Candidates in another order, without the worst, give the token that all the logits give."""

    state = started(model, PROMPTS, key=1, **options)
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(3, 20, VOCAB)).astype(np.float32)
    order = rng.permuted(np.broadcast_to(np.arange(VOCAB, dtype=np.int32), logits.shape), axis=2)
    kept = order[:, :, : VOCAB // 2]
    np.put_along_axis(logits, order[:, :, VOCAB // 2 :], -np.inf, axis=2)
    context = state.starts[:, None] + np.arange(20), state.cache.tokens
    choose = jax.jit(_choose_for_draft, static_argnums=1)
    among = choose(state, VOCAB, np.take_along_axis(logits, kept, 2), *context, kept)
    assert among.tolist() == choose(state, VOCAB, logits, *context).tolist()


@pytest.mark.long
def test_random_traffic_with_every_kind_of_request(with_drafter):
    model, draft, *_ = with_drafter()
    finished = play(engine_of(model, TOKENIZER, draft=draft), seed=0, count=20)
    check_each_alone(model, TOKENIZER, finished)
    assert sum(reply.accepted for _, _, reply in finished) > 0


@pytest.mark.long
def test_a_grammar_after_a_thought(with_drafter):
    model, draft, *_ = with_drafter()
    (end,) = gemma4_text.ids_of(TOKENIZER, END)
    options = {
        "grammar": Grammar.regex("[a-f]{20}"),
        "sampler": Sampler(temperature=4.0, logit_bias={end: 12.0}),
        "max_new_tokens": 200,
        "details": True,
    }
    prompts = [f"<bos>{text}{OPEN}" for text in ("Hi", "What is this?")]
    replies = jaxslide.complete(model, TOKENIZER, prompts, draft=draft, **options)
    plain = jaxslide.complete(model, TOKENIZER, prompts, **options)
    for reply, expected in zip(replies, plain, strict=True):
        same_reply(reply, expected)
    assert any(each.reasoning_tokens and len(each.text) == 20 and each.accepted for each in replies)


@pytest.mark.long
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("bfloat16", {"dtype": "float32"}),
        ("float32", {"dtype": "bfloat16", "quantize": "int4"}),
    ],
    ids=str,
)
def test_its_precision_need_not_be_the_models(with_drafter, dtype, options):
    model, draft, spec, drafter, _ = with_drafter(**options)
    out = generate(model.astype(dtype), PROMPTS, draft=Watched.of(draft), max_new_tokens=12, **HOT)
    assert out.accepted.sum() > 0 and out.cache.valid.all()
    errors = []
    for each in Watched.seen():
        expected = drafter.logits(spec, each.ids, each.guesses)
        in_both = np.isfinite(each.logits) & np.isfinite(expected)
        errors.append(abs(each.logits[in_both] - expected[in_both]).mean())
    assert 1e-4 < np.median(errors) < 0.2


# Its programs


@pytest.mark.long
@pytest.mark.colab
def test_under_jit_and_export(with_drafter):
    model, draft, *_ = with_drafter()

    def reply(model, tokens, draft):
        return generate(model, tokens, max_new_tokens=20, stop_tokens=(), draft=draft, **HOT)

    arguments = (model, np.array([ids(12)], np.int32), draft.replace(min_confidence=np.float32(0)))
    exported = jax.export.export(jax.jit(reply))(*arguments).serialize()
    out = jax.export.deserialize(exported).call(*arguments)
    assert rows(out) == rows(reply(*arguments[:2], None)) and out.accepted.sum() > 0
    same_tree(out.draft, arguments[2])


@pytest.mark.parametrize("batch", [1, long(3)])
def test_the_rings_are_read_and_then_updated_in_place(with_drafter, batch):
    # Wide rings, so that a ring is larger than any weight.
    model, draft, *_ = with_drafter()
    model = model.replace(config=model.config.replace(sliding_window=1500))
    config = draft.assistant.config
    config = dataclasses.replace(config, text=config.text.replace(sliding_window=1500))
    draft = draft.replace(assistant=draft.assistant.replace(config=config))
    cache = model.init_cache(batch, 2048)
    compiled = lowered_loop(model, [[5]] * batch, cache=cache, draft=draft).compile()
    assert compiled.memory_analysis().alias_size_in_bytes >= cache.nbytes
    copies = large_copies(compiled, batch * 1500 * 16)
    assert not [shape for shape in copies if {"16", "32"} & set(shape.split(","))]  # a head's width


@pytest.mark.parametrize(("flavour", "has_clusters"), [("e2b", True), long("dense", False)])
def test_clusters_spare_each_guess_a_pass_over_the_vocabulary(with_drafter, flavour, has_clusters):
    model, draft, *_ = with_drafter(flavour)
    loop = lowered_loop(model, [[5]] * 3, draft=draft, sampler=Sampler(top_k=20, top_p=0.9))
    text = loop.as_text()
    assert f"tensor<3x5x{VOCAB}xf32>" in text  # the model's own logits
    assert (f"tensor<3x1x{VOCAB}xf32>" in text) != has_clusters


# Another size


def test_a_drafter_for_another_model_is_refused_before_the_cache_is_donated(with_drafter, model):
    e2b, draft, *_ = with_drafter()
    for other, cause in [
        (with_drafter("e4b")[0], "sliding_attention's num_key_value_heads to be 1, and it is 2"),
        (e2b.replace(config=e2b.config.replace(sliding_window=9)), "window to be 8, and it is 9"),
        (model, "the model is a Gemma 3 of width 32"),
    ]:
        cache = other.init_cache(3, 64)
        with pytest.raises(ValueError, match=cause):
            generate(other, PROMPTS, draft=draft, cache=cache, donate=True)
        assert not cache.tokens.is_deleted()
        with pytest.raises(ValueError, match=cause):
            engine_of(other, TOKENIZER, draft=draft)
