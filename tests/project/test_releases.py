"""A program written against a release works in every later one. Never edit its record."""

import json

import pytest

import jaxslide
from tests.support import release

RELEASED = release.recorded()
# Each has its upgrade step in the changelog.
CHANGED = {
    f"{draft}.{method}"
    for draft in ("LookupDraft", "ModelDraft")
    for method in ("start", "guess", "finish")
}


def test_every_released_call_is_still_a_valid_call():
    today = release.signatures()
    for function, old in RELEASED["signatures"].items():
        if function in CHANGED:
            continue
        new = today[function]
        positional = [parameter for parameter in old if "POSITIONAL" in parameter[1]]
        assert [name for name, *_ in new[: len(positional)]] == [name for name, *_ in positional]
        by_name = {name: (kind, default) for name, kind, default in new}
        for name, kind, default in old:
            new_kind, new_default = by_name.pop(name)
            assert new_kind in (kind, "POSITIONAL_OR_KEYWORD"), (function, name)
            assert default in (None, "optional", new_default), (function, name)
            assert default is None or new_default is not None, (function, name)
        required = [name for name, (_, default) in by_name.items() if default is None]
        assert not required, function


def test_classes_keep_their_fields_members_and_bases():
    today = release.attributes()
    for name, old in RELEASED["attributes"].items():
        assert set(old) <= set(today[name]), name


def test_every_released_command_line_still_means_the_same():
    today = release.flags()
    for flag, old in RELEASED["flags"].items():
        new = today.pop(flag)
        is_now_repeatable = (old["action"], new["action"]) == ("_StoreAction", "_AppendAction")
        assert new["action"] == old["action"] or is_now_repeatable, flag
        for trait in ("nargs", "default"):
            assert new[trait] == old[trait], flag
        assert old["required"] or not new["required"], flag
        if new["choices"] is not None:
            assert old["choices"] and set(old["choices"]) <= set(new["choices"]), flag
    commands = {flag.split()[0] for flag in RELEASED["flags"]}
    assert not [f for f, new in today.items() if new["required"] and f.split()[0] in commands]


@pytest.fixture(scope="module")
def demo():
    return jaxslide.load("demo", dtype="float32"), jaxslide.load_tokenizer("demo")


@pytest.mark.colab
def test_the_demo_samples_the_released_tokens_with_every_sampler_in_one_batch(demo):
    """A row with a key of its own is sampled as the first row of a call with that key is."""
    model, tokenizer = demo
    samplers, seeds = zip(*map(json.loads, RELEASED["tokens"]), strict=True)
    out = jaxslide.generate(
        model,
        [jaxslide.encode(tokenizer, release.PROMPTS[0])] * len(seeds),
        max_new_tokens=release.NUM_TOKENS,
        sampler=[jaxslide.Sampler(**each) for each in samplers],
        key=list(seeds),
        stop_tokens=(),
    )
    assert out.tokens.tolist() == [first for first, _ in RELEASED["tokens"].values()]


@pytest.mark.long
@pytest.mark.parametrize("sampler", release.SAMPLERS, ids=str)
def test_the_demo_samples_the_released_tokens(demo, sampler):
    for seed in release.seeds_of(sampler):
        assert release.sampled(*demo, sampler, seed).tokens.tolist() == release.tokens(
            sampler, seed
        )


def test_a_draft_leaves_the_released_tokens_as_they_are(demo):
    sampler, draft = release.LIKE_GEMMAS, jaxslide.LookupDraft(min_match=1)
    out = release.sampled(*demo, sampler, 1, draft=draft)
    assert 0 < out.accepted.sum() < out.drafted.sum()
    assert out.tokens.tolist() == release.tokens(sampler, 1) != release.tokens(sampler, 0)
