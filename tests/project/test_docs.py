"""Checks the README and the docs. Their examples run with a tiny model in place of Gemma."""

import ast
import io
import re
import shlex
from pathlib import Path

import pytest
from PIL import Image

import jaxslide
from jaxslide.cli.main import main

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
FENCED = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# The examples of these pages are in the default run. All others are left to the long tier.
BY_DEFAULT = ("README", "checkpoints", "ring", "storage")


def read(path):
    return path.read_text(encoding="utf-8")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def has_examples(page):
    return any(language in ("python", "sh") for language, _ in FENCED.findall(read(page)))


def in_its_tier(page):
    marks = [] if page.stem in BY_DEFAULT else [pytest.mark.long]
    if page.stem == "images":  # whose model transformers makes
        marks.append(pytest.mark.torch)
    return pytest.param(page, id=name_of(page), marks=marks)


def run_examples(page, text, source, tmp_path, monkeypatch):
    """Run the examples in `text`, which is from `page`, with `source` in place of Gemma."""
    text = re.sub(r"google/gemma-[34]-[\w-]+", str(source), text)
    monkeypatch.chdir(tmp_path)
    for name in re.findall(r"\w+\.jpg", text):
        Image.new("RGB", (20, 10), "teal").save(name)
    names = {}
    for language, code in FENCED.findall(text):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
        elif language == "jsonl":  # the first such file that the page names
            Path(re.search(r"\w+\.jsonl", text)[0]).write_text(code, encoding="utf-8")
        elif language == "sh":
            for command in re.findall(r"(?:^|&& )jaxslide (.*)", code, re.MULTILINE):
                monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
                shortened = re.sub(r"--steps \d+", "--steps 2", command)
                if command.startswith("bench"):  # its first check, and no more
                    shortened = shortened.replace("bench", "bench --minutes 1e-9", 1)
                assert main(shlex.split(shortened, comments=True)) == 0, command


@pytest.mark.parametrize("page", [in_its_tier(page) for page in PAGES if has_examples(page)])
def test_examples_run(page, tmp_path, monkeypatch, request):
    source = request.getfixturevalue("seeing").folder if page.stem == "images" else "demo"
    if page.stem in ("gemma4", "thinking"):
        source = request.getfixturevalue("load_gemma4")()[2]
    run_examples(page, read(page), source, tmp_path, monkeypatch)


def test_the_example_of_messages_runs(tmp_path, monkeypatch):
    """It is quick enough for the default run, unlike the rest of its page."""
    page = DOCS / "how-to" / "chat.md"
    messages, _ = read(page).split("## Hold a conversation")
    run_examples(page, messages, "demo", tmp_path, monkeypatch)


def links(page):
    """The file and the anchor, which may be empty, of each link within the project."""
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", read(page)))
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        yield (page.parent / path if path else page).resolve(), anchor


def anchors(page):
    """What GitHub calls the page's headings."""
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_index_lists_every_page():
    listed = {target for target, _ in links(DOCS / "README.md")}
    pages = {page.resolve() for page in PAGES if page.name != "README.md"}
    assert not pages - listed


def strings_in(path):
    """The string literals of a file, with adjacent ones joined and f-strings cut at each field."""
    nodes = ast.walk(ast.parse(read(path)))
    return "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))


def test_troubleshooting_quotes_messages_that_exist():
    _, section = read(DOCS / "troubleshooting.md").split("## Messages from jaxslide")
    quoted = re.findall(r"^\| (`+)(.*?)\1 \|", section.split("\n## ")[0], re.MULTILINE)
    sources = [strings_in(path) for path in (ROOT / "jaxslide").rglob("*.py")]

    def is_in_one_file(message):
        parts = [part.strip() for part in message.split("…")]
        return any(all(part in source for part in parts) for source in sources)

    assert quoted
    assert not [message for _, message in quoted if not is_in_one_file(message)]


def test_the_manual_mentions_every_public_name():
    manual = " ".join(read(page) for page in PAGES if page.parent.name != "reference")
    assert not [name for name in jaxslide.__all__ if not re.search(rf"[`.]{name}\b", manual)]
