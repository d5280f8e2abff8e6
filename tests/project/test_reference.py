"""docs/reference/ is current, and describes everything that is public."""

import argparse
import dataclasses
import inspect
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

import jaxslide

SCRIPT = Path(__file__).parents[2] / "scripts" / "write_reference.py"


@pytest.fixture(scope="module")
def script():
    return SimpleNamespace(**runpy.run_path(str(SCRIPT)))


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


def test_every_name_and_parameter_is_described(script, definitions):
    missing = [each.name for each in definitions if not each.docstring]
    for each in definitions:
        described = {*script.entries(each.docstring), *re.findall(r"`(\w+)`", each.docstring)}
        names = [name for name, *_ in script.parameters(each) if name != "*"]
        missing += [f"{each.name}({name})" for name in names if name not in described]
    assert not missing, f"Describe these in their docstrings: {', '.join(missing)}"


def test_no_docstring_describes_a_parameter_that_is_gone(script, definitions):
    for each in definitions:
        names = {name for name, *_ in script.parameters(each)}
        if "**options" not in names:  # whose keys may be described one by one
            listed = "".join(re.findall(r"^Args:\n(?: .*\n?)+", each.docstring, re.MULTILINE))
            assert script.entries(listed).keys() <= names, each.name


def test_what_is_read_from_the_source_is_what_python_sees(script, definitions):
    by_name = {each.name: each for each in definitions}
    for name in jaxslide.__all__:
        value = getattr(jaxslide, name)
        is_made_by_a_call = dataclasses.is_dataclass(value) or "__init__" in vars(value)
        callables = {name: value} if inspect.isfunction(value) or is_made_by_a_call else {}
        for member, found in vars(value).items() if inspect.isclass(value) else ():
            is_method = isinstance(found, classmethod | staticmethod) or inspect.isfunction(found)
            # Flax adds `replace` to every pytree.
            if not member.startswith("_") and member != "replace":
                assert f"{name}.{member}" in by_name or not isinstance(found, property)
                callables |= {f"{name}.{member}": getattr(value, member)} if is_method else {}
        for full_name, function in callables.items():
            real = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
            read = script.parameters(by_name[full_name])
            assert [(n.lstrip("*"), default is None) for n, _, default in read if n != "*"] == [
                (each.name, each.default is each.empty) for each in real
            ], full_name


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
        r'Gemma.\_\_call_\_ takes "layers.\*.mlp_out", \<bos> and `<eos>` in `**options`.'
    )
