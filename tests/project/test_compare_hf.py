"""`convert/compare_hf.py`, on the tiny model."""

import importlib.util
import json
import re
import runpy
import sys
from pathlib import Path

import pytest

import jaxslide
from tests.support import gemma4, gemma4_text
from tests.support.assistants import AssistantSpec
from tests.support.checks import python
from tests.support.gemma4_folders import TEXT_IDS, as_published, write_multimodal

SCRIPT = Path(__file__).parents[2] / "convert" / "compare_hf.py"
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")


@pytest.fixture
def compare(monkeypatch, capsys):
    """In this process, so that a test can break jaxslide."""
    main = runpy.run_path(str(SCRIPT))["main"]
    main.__globals__["in_its_own_process"] = lambda function, *arguments: function(*arguments)

    def compare(*arguments):
        monkeypatch.setattr("sys.argv", ["compare_hf.py", *map(str, arguments)])
        return main(), *capsys.readouterr()

    return compare


def largest(out, where):
    return float(re.search(rf"logits {where} the window: (\S+)", out)[1])


@pytest.mark.long
@pytest.mark.torch
def test_as_a_user_runs_it_on_a_multimodal_checkpoint(seeing):
    out = python(SCRIPT, seeing.folder, "--mesh=1,1").stdout
    assert "PASSED" in out and "32 of 32" in out and 0 < largest(out, "past") < 1e-4


@pytest.mark.long
@pytest.mark.torch
@pytest.mark.parametrize("layout", ["text", "multimodal", "unified"])
def test_gemma_4_passes_whatever_it_suppresses(compare, layout, tmp_path):
    spec = gemma4.Spec.create("dense" if layout == "unified" else "e2b")
    spec.weights["model.embed_tokens.weight"][TEXT_IDS:] = 0  # so that it writes no image's id
    if layout == "text":
        spec.write(tmp_path)
    else:
        as_published(spec, write_multimodal(spec, tmp_path, unified=layout == "unified"))
    gemma4_text.tokenizer().save_pretrained(tmp_path)
    generation = {"suppress_tokens": list(range(200))}
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    status, out, _ = compare(tmp_path)
    assert status == 0 and "32 of 32" in out and 0 < largest(out, "past") < 1e-4


@pytest.mark.long
@pytest.mark.torch
def test_a_drafts_acceptance_is_reported_and_a_changed_text_fails(compare, tmp_path, monkeypatch):
    spec = gemma4.Spec.create(sliding_window=32)
    folder = spec.write(tmp_path / "model")
    gemma4_text.tokenizer().save_pretrained(folder)
    drafter = AssistantSpec.create(spec)
    drafter.config["text_config"]["sliding_window"] = 32

    def accepted(draft):
        status, out, _ = compare(folder, "--mesh=1,1", "--draft", draft)
        found = re.findall(
            r"accepted (\w+) the window: (\d+) of (\d+).* 4 of 4 texts are unch", out
        )
        assert status == 0 and [where for where, _, _ in found] == ["within", "past"]
        return [int(right) / int(count) for _, right, count in found]

    assert accepted(folder) == [1, 1]
    assert max(accepted(drafter.write(tmp_path / "drafter"))) < 0.5

    def generate(model, prompts, generate=jaxslide.generate, draft=None, **options):
        if draft is not None:
            prompts = [prompt[:-1] for prompt in prompts]
        return generate(model, prompts, draft=draft, **options)

    monkeypatch.setitem(vars(jaxslide), "generate", generate)
    status, out, _ = compare(folder, "--mesh=1,1", "--draft", folder)
    assert status == 1 and "FAILED" in out and "4 of 4 texts" not in out


def test_a_window_that_is_off_by_one_fails(compare, folder, monkeypatch):
    status, out, _ = compare(folder)
    assert status == 0 and "PASSED" in out and "32 of 32" in out

    def load(*arguments, load=jaxslide.load, **options):
        model = load(*arguments, **options)
        wider = model.config.replace(sliding_window=model.config.sliding_window + 1)
        return model.replace(config=wider)

    monkeypatch.setitem(vars(jaxslide), "load", load)
    status, out, _ = compare(folder)
    assert status == 1 and "FAILED" in out
    assert largest(out, "within") < 1e-4 < 1e-2 < largest(out, "past")


def test_what_cannot_be_compared_is_explained(compare, folder, tmp_path, monkeypatch):
    (tmp_path / "short.txt").write_text("Hi")
    for arguments, cause in [
        (["demo"], "--to hf"),
        ([tmp_path / "absent"], "does not exist"),
        ([folder, "--tokens=2"], "more than the window"),
        ([folder, "--text", tmp_path / "short.txt"], "Change --tokens or --text"),
    ]:
        status, out, err = compare(*arguments)
        assert status == 2 and not out and cause in err
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "needs torch" in compare(folder)[2]
