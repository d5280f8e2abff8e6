"""docs/reference/ is current, and describes everything that is public."""

import argparse
import inspect
import operator
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

import jaxslide
from tests.support import release

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def script():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/write_reference.py")))


@pytest.fixture(scope="module")
def definitions(script):
    return [each for owner in script.public() for each in (owner, *script.members(owner))]


def test_the_pages_are_current(script):
    stale = [
        name
        for name, text in script.pages().items()
        if (script.FOLDER / name).read_text(encoding="utf-8") != text
    ]
    assert not stale, "Run `python scripts/write_reference.py`, and commit the result."


def listed(script, definition, kinds):
    """The names in a docstring's lists of these kinds, such as the one under "Args:"."""
    sections = [each for each in script.sections(definition) if each.kind.value in kinds]
    return {entry.name.lstrip("*") for section in sections for entry in section.value}


def test_every_public_name_has_one_topic(script):
    assert sorted(each.name for each in script.public()) == sorted([*jaxslide.__all__, "EvalModel"])


def test_every_name_and_parameter_is_described(script, definitions):
    missing = [script.title(each) for each in definitions if not each.docstring]
    for each in filter(lambda each: each.docstring, definitions):
        described = listed(script, each, ("parameters", "attributes"))
        described |= set(re.findall(r"`(\w+)`", each.docstring.value))
        names = [parameter.name for parameter in script.parameters(each)]
        names += [name for name in each.members if name.isupper()]  # an enum's
        missing += [f"{script.title(each)}({name})" for name in names if name not in described]
    assert not missing, f"Describe these in their docstrings: {', '.join(missing)}"


def test_no_docstring_describes_a_parameter_that_is_gone(script, definitions):
    for each in definitions:
        names = {parameter.name for parameter in script.parameters(each)}
        takes_options = any(part.startswith("**options") for part in script.parameter_list(each))
        if not takes_options:  # whose keys may be described one by one
            assert listed(script, each, ("parameters",)) <= names, script.title(each)


def test_the_signatures_read_from_the_source_are_those_that_python_sees(script, definitions):
    for each in definitions:
        name = script.title(each)
        if not name.startswith("EvalModel") and (read := script.parameters(each)):
            real = inspect.signature(operator.attrgetter(name)(jaxslide)).parameters.values()
            assert [
                # griffe gives `*args` and `**kwargs` an empty default.
                (p.name, p.kind.name, p.default is p.empty and "VAR_" not in p.kind.name)
                for p in real
                if p.name != "self"
            ] == [(p.name, p.kind.name.upper(), p.default is None) for p in read], name


def test_every_released_method_is_listed_except_those_of_flax_and_the_draft_protocol(
    script, definitions
):
    unlisted = release.recorded()["signatures"].keys() - set(map(script.title, definitions))
    assert {name for name in unlisted if not name.endswith(".replace")} == {
        f"{draft}.{method}"
        for draft in ("LookupDraft", "ModelDraft")
        for method in ("check", "start", "guess", "finish")
    }


def test_shapes_keep_their_quotes(script):
    assert 'Gemma.unembed(residual: Float[Array, "*rows hidden"])' in script.pages()["api.md"]
    assert 'Int[ArrayLike, "..."]' in script.pages()["api.md"]


def test_defaults_are_shown_as_values(script):
    page = script.pages()["api.md"]
    assert "    beta: float = 0.1,\n" in page and "    max_top_k: int = 255,\n" in page


def test_every_flag_has_a_meaning_and_states_its_default(script):
    page = script.pages()["commands.md"]
    for name, parser in script.commands().items():
        section = page.partition(f"## jaxslide {name}\n")[2].partition("\n## ")[0]
        for action in parser._actions:
            if action.default is argparse.SUPPRESS:  # --help
                continue
            spelled, meaning, default = script.flag_row(action)
            assert meaning and not meaning.startswith("default") and spelled in section, spelled
            if type(action.default) in (int, float, str):
                assert default == str(action.default), spelled


def test_every_link_leads_to_one_heading(script):
    pages = script.pages()
    anchors = {
        name: [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")  # as GitHub makes them
            for heading in re.findall(r"^#+ (.*)", text, re.MULTILINE)
        ]
        for name, text in pages.items()
    }
    for name, text in pages.items():
        links = re.findall(r"\]\(([\w.]*)#([^)]+)\)", text)
        assert links and not [
            link for link in links if anchors[link[0] or name].count(link[1]) != 1
        ]


def test_only_text_outside_code_spans_is_escaped(script):
    text = 'Gemma.__call__ takes "layers.*.mlp_out", <bos> and `<eos>` in `**options`.'
    assert script.escaped(text) == (
        r'Gemma.\_\_call\_\_ takes "layers.\*.mlp_out", \<bos> and `<eos>` in `**options`.'
    )
