"""Runs the examples in the README and the docs, with a tiny model in place of Gemma."""

import io
import re
import shlex
from pathlib import Path

import pytest
from PIL import Image

import jaxslide
from jaxslide.cli.main import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
LONG = (
    "activations",
    "chat",
    "control",
    "engine",
    "generation",
    "hardware",
    "quantization",
    "training",
)


def in_its_tier(page):
    is_long = page.stem in LONG
    return pytest.param(
        page, id=page.name, marks=pytest.mark.long if is_long else pytest.mark.medium
    )


@pytest.mark.parametrize("page", [in_its_tier(page) for page in PAGES])
def test_examples_run_and_links_lead_somewhere(page, tmp_path, monkeypatch, request):
    source = request.getfixturevalue("seeing").folder if page.stem == "images" else "demo"
    text = re.sub(r"google/gemma-3-[\w-]+", str(source), page.read_text(encoding="utf-8"))
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target

    monkeypatch.chdir(tmp_path)
    for name in re.findall(r"\w+\.jpg", text):
        Image.new("RGB", (20, 10), "teal").save(name)
    names = {}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
        elif language == "jsonl":
            name = "prompts.jsonl" if page.stem == "engine" else "train.jsonl"
            Path(name).write_text(code, encoding="utf-8")
        elif language == "sh":
            for command in re.findall(r"(?:^|&& )jaxslide (.*)", code, re.MULTILINE):
                monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
                shortened = re.sub(r"--steps \d+", "--steps 2", command)
                if command.startswith("bench"):  # its first check, and no more
                    shortened = shortened.replace("bench", "bench --minutes 1e-9", 1)
                assert main(shlex.split(shortened, comments=True)) == 0, command


def test_every_public_name_is_documented():
    manual = " ".join(page.read_text(encoding="utf-8") for page in PAGES)
    for name in jaxslide.__all__:
        assert getattr(jaxslide, name).__doc__ and re.search(rf"[`.]{name}\b", manual), name
