"""The accelerators' forms, forced on wherever the tests run, against independent references."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxslide
from jaxslide.ops import attention, online_softmax, products, writes
from jaxslide.ops.backend import forced_forms
from tests.support import release, tiny
from tests.support.checks import close, is_greedy, long, rows
from tests.support.compilations import traced_apart
from tests.support.machine import run_random_operations
from tests.support.rings import check_attention

accelerators = pytest.mark.parametrize("forms", ["gpu", "tpu"], indirect=True)
every_platform = pytest.mark.parametrize("forms", ["cpu", "gpu", "tpu"], indirect=True)


@pytest.fixture
def forms(request):
    with forced_forms(request.param):
        yield request.param


@pytest.fixture(scope="module", autouse=True)
def small_blocks():
    """So that a tiny cache has several blocks, prefixes and runs, and a short chunk is prefill."""
    with pytest.MonkeyPatch.context() as patch, traced_apart(__name__):
        patch.setattr(online_softmax, "KEY_BLOCK", 16)
        patch.setattr(online_softmax, "_LARGE_KEY_BLOCK", 16)
        patch.setattr(online_softmax, "FEW_QUERIES", 16)
        yield


@every_platform
def test_one_plain_row_is_written_with_dynamic_update_slice(forms):
    buffer, chunk, one = np.zeros((1, 2, 16, 4), "f"), np.ones((1, 2, 1, 4), "f"), np.ones(1, "i")
    program = partial(writes.write, axis=2, wraps=True)
    text = jax.jit(program).lower(buffer, chunk, one, one).compile().as_text()
    assert "dynamic-update-slice(" in text


@accelerators
@pytest.mark.parametrize("num_rows", [1, 2, 7, 8, 9])
@pytest.mark.parametrize("stored", ["int8", "float32"])
def test_projections_and_their_gradients(forms, num_rows, stored):
    rng = np.random.default_rng(num_rows)
    weight, x = rng.integers(-127, 128, (6, 40)), rng.normal(size=(num_rows, 40)).astype("f")
    project = partial(products.project, weight=weight.astype(stored), dtype=jnp.dtype("float32"))
    y, pull_back = jax.vjp(project, x)
    close(y, x.astype(float) @ weight.T, atol=1e-3)
    close(pull_back(y / 1000)[0], np.asarray(y / 1000, float) @ weight, atol=1e-3)


@every_platform
@pytest.mark.parametrize(
    ("time", "group", "quantize"), [(1, 1, False), (1, 4, True), (5, 3, False), (21, 2, True)]
)
@pytest.mark.parametrize("window", [None, 30])
def test_attention_at_every_length(forms, time, group, quantize, window):
    capacity = 32 if window else 120  # a global buffer's last block overlaps
    longest = [0, 1, 16, 17, 32, 33, 64, 65, 81, 97, 113, 120]
    for length in longest:
        lengths = [length, length // 3]
        check_attention(attention.attend, lengths, capacity, window, time, group, quantize)


@pytest.mark.long
@accelerators
def test_random_sequences_of_operations(forms, model, spec):
    run_random_operations(model, spec, examples=20, roomy=601)


@accelerators
@pytest.mark.parametrize("draft", [None, "lookup", long("model")])
def test_generation_past_the_window(forms, model, spec, draft):
    prompts = [tiny.ids(7) * 10, tiny.ids(3, seed=1)][: 2 if draft else 1]
    guesser = {
        "lookup": jaxslide.LookupDraft(min_match=1),
        "model": jaxslide.ModelDraft(model),
    }
    out = jaxslide.generate(
        model,
        prompts,
        max_new_tokens=70,
        cache=model.init_cache(len(prompts), 141, max_rewind=0),
        stop_tokens=(),
        draft=guesser.get(draft),
    )
    assert (out.lengths == 70).all() and (draft is None or out.accepted.sum() > 0)
    for row, prompt in enumerate(prompts):
        is_greedy(spec, prompt, out, row)


@accelerators
def test_int8_weights_and_cache(forms, spec, folder):
    model = jaxslide.load(folder, dtype="float32", quantize="int8")
    weights = {n: tiny.rounded(w) if w.ndim == 2 else w for n, w in spec.weights.items()}
    ids, logits = tiny.ids(47), []
    cache = model.init_cache(1, 47, quantize="int8")
    for piece in np.split(ids, [33, 38, *range(39, 47)]):
        new, cache = model(piece[None], cache)
        logits.append(new[0])
    expected = tiny.Spec(spec.config, weights).logits(ids, stored=tiny.rounded)
    close(np.concatenate(logits), expected)


@accelerators
def test_bfloat16_stays_within_its_tolerance(forms, spec, folder):
    model, prompt = jaxslide.load(folder, dtype="bfloat16"), tiny.ids(70)
    cache = model.init_cache(1, 96)
    out = jaxslide.generate(model, [prompt], max_new_tokens=20, cache=cache, stop_tokens=())
    close(out.logprobs[0], spec.logprobs(prompt, rows(out)[0]), atol=0.1)


@pytest.mark.long
@accelerators
def test_gradients_through_a_cache_equal_those_without_one(forms, model):
    ids = np.array([tiny.ids(40)])

    def in_two_calls(model):
        _, cache = model(ids[:, :37], model.init_cache(1, 48))
        return model(ids[:, 37:], cache)[0][0, -1, 5]

    def without_a_cache(model):
        return jaxslide.score(model, ids, [[5]])[0, 0] + jax.nn.logsumexp(model(ids)[0][0, -1])

    ours, theirs = (jax.jit(jax.grad(f))(model) for f in (in_two_calls, without_a_cache))
    jax.tree.map(partial(close, atol=2e-3), ours, theirs)


@pytest.mark.long
@accelerators
def test_on_a_mesh(forms, spec, folder):
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices()[:4])
    model = jaxslide.load(folder, dtype="float32", mesh=mesh)
    prompts = [tiny.ids(length, seed=length) for length in (40, 3, 9, 17)]
    out = jaxslide.generate(
        model, prompts, max_new_tokens=12, cache=model.init_cache(4, 56), stop_tokens=()
    )
    for row, prompt in enumerate(prompts):
        is_greedy(spec, prompt, out, row)


@pytest.mark.long
@accelerators
def test_the_demo_samples_the_released_tokens(forms):
    case = release.SAMPLERS[-1], 0
    model, tokenizer = jaxslide.load("demo", dtype="float32"), jaxslide.load_tokenizer("demo")
    assert release.sampled(model, tokenizer, *case).tokens.tolist() == release.tokens(*case)
