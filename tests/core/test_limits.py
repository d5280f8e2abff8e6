import jax
import jax.numpy as jnp
import pytest

import jaxslide


@pytest.mark.parametrize(
    "call",
    [
        lambda model, _: model.with_lora(10**6),
        lambda model, _: model.init_cache(10**6),
        lambda model, _: jaxslide.LookupDraft(10**5),
        lambda model, _: jaxslide.LookupDraft(max_match=10**5),
        lambda model, _: jaxslide.ModelDraft(model, 10**5),
        lambda model, tokenizer: jaxslide.complete(model, tokenizer, ["a"] * 10**5),
        lambda model, tokenizer: jaxslide.stream(model, tokenizer, "a", stop=["b"] * 10**4),
        lambda _, tokenizer: jaxslide.encode(tokenizer, "a" * (2**26 + 1)),
    ],
)
def test_a_size_past_its_limit_is_refused(model, tokenizer, call):
    with pytest.raises(ValueError, match="the limit is"):
        call(model, tokenizer)


def test_sizes_in_tokens_are_bounded_by_the_context(model, spec):
    assert model.init_cache(1, 16, max_rewind=2**31).ring_size < 2 * 2048
    stops = spec.greedy([5], 1)
    out = jaxslide.generate(model, [[5]], max_new_tokens=999_999_999, stop_tokens=stops)
    assert out.tokens.shape == (1, 2048) and out.lengths[0] == 1


def test_running_out_of_memory_says_what_to_lower(model, monkeypatch):
    monkeypatch.setattr("jaxslide.model.gemma.allocate", lambda *_: jnp.zeros((2**30, 2**28)))
    with pytest.raises(Exception, match="Lower batch_size or max_length"):
        model.init_cache()


def test_weights_cast_to_float16_are_refused(model, tokenizer):
    cast = jax.tree.map(lambda weight: weight.astype("float16"), model)
    for call in (
        lambda: cast([[5]]),
        lambda: jaxslide.complete(cast, tokenizer, ["a"]),
        lambda: jaxslide.loss(cast, jaxslide.make_batch(tokenizer, ["a"])),
    ):
        with pytest.raises(ValueError, match="overflow float16"):
            call()
