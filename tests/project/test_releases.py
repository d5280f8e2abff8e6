"""A program written against a release works in every later one. Never edit tests/releases."""

import json
from pathlib import Path

import pytest

import jaxslide
from tests.support import release

RECORDS = sorted((Path(__file__).parents[1] / "releases").glob("*.json"))


@pytest.fixture(scope="module", params=RECORDS, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


def test_every_released_call_is_still_a_valid_call(released):
    today = release.signatures()
    for function, old in released["signatures"].items():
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


def test_classes_keep_their_fields_members_and_bases(released):
    today = release.attributes()
    for name, old in released["attributes"].items():
        assert set(old) <= set(today[name]), name


def test_every_released_command_line_still_means_the_same(released):
    today = release.flags()
    for flag, old in released["flags"].items():
        new = today.pop(flag)
        for trait in ("action", "nargs", "default"):
            assert new[trait] == old[trait], flag
        assert old["required"] or not new["required"], flag
        if new["choices"] is not None:
            assert old["choices"] and set(old["choices"]) <= set(new["choices"]), flag
    commands = {flag.split()[0] for flag in released["flags"]}
    assert not [f for f, new in today.items() if new["required"] and f.split()[0] in commands]


@pytest.mark.medium
def test_the_demo_samples_the_released_tokens(released):
    model, tokenizer = jaxslide.load("demo", dtype="float32"), jaxslide.load_tokenizer("demo")
    for case, tokens in released["tokens"].items():
        assert release.sampled(model, tokenizer, *json.loads(case)) == tokens, case
    draft = jaxslide.LookupDraft(min_match=1)
    assert release.sampled(model, tokenizer, *json.loads(case), draft=draft) == tokens
