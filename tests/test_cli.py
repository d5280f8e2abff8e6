import io
import json
import shutil
import sys

import pytest

import jaxslide
from jaxslide.cli import terminal
from jaxslide.cli.main import main
from tests.support.checks import python


@pytest.fixture
def cli(capsys, monkeypatch, folder):
    def cli(command, *flags, stdin=b"", model=folder, status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        shared = [f"--model={model}", "--max-new-tokens=12", "--dtype=float32"]
        try:
            code = main([command, *shared, *map(str, flags)])
        except SystemExit as exit:
            code = exit.code
        captured = capsys.readouterr()
        assert code == status, captured.err
        return captured

    return cli


def test_help_imports_nothing_heavy():
    done = python("-X", "importtime", "-m", "jaxslide", "generate", "--help")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--max-new-tokens" in done.stdout and "argparse" in imported
    assert not imported & {"jax", "numpy", "transformers"}


def test_importing_changes_no_setting_and_needs_no_transformers():
    program = """
import sys, jax, flax.linen, optax
before = dict(jax.config.values)
from jaxslide import *
assert dict(jax.config.values) == before
print(*sys.modules)
"""
    imported = set(python("-c", program).stdout.split())
    assert "jaxslide.text.chat" in imported and not imported & {"transformers", "torch"}


def test_text_on_standard_output_and_figures_on_standard_error(cli, model, tokenizer):
    messages = [{"role": "user", "content": "Héllo\nthere"}]
    (expected,) = jaxslide.complete(model, tokenizer, [messages], max_new_tokens=12)
    out, err = cli("generate", "Héllo\nthere")
    assert out == expected + "\n" and "tokens/s" in err and "KiB" in err
    assert cli("generate", stdin="\ufeffHéllo\r\nthere\r\n".encode()).out == out

    result = json.loads(cli("generate", "Héllo\nthere", "--json").out)
    assert (result["text"], result["finish_reason"], len(result["logprobs"])) == (
        expected,
        "length",
        12,
    )
    assert result["prompt_tokens"] == len(jaxslide.encode(tokenizer, messages))


def test_sampling_defaults_come_from_the_checkpoint(cli, folder, tmp_path):
    sampling = shutil.copytree(folder, tmp_path / "sampling")
    (sampling / "generation_config.json").write_text('{"do_sample": true, "top_k": 20}')

    def text(*flags, **options):
        return cli("generate", "Hello", *flags, **options).out

    seeded = text("--seed=1", model=sampling)
    assert seeded == text("--seed=1", "--top-k=20") != text("--seed=2", model=sampling)
    assert text("--temperature=0", model=sampling) == text() != seeded


@pytest.mark.parametrize("draft", ["lookup", "model"])
def test_a_draft_changes_only_the_report(cli, folder, draft):
    out, err = cli("generate", "Hello", "--draft", folder if draft == "model" else draft)
    assert out == cli("generate", "Hello").out and "acceptance" in err


@pytest.mark.parametrize(
    "flags, cause",
    [
        ([], "prompt is empty"),
        (["Hi", "--temperature=-1"], "temperature"),
        (["Hi", "--max-new-tokens=-1"], "--max-new-tokens"),
        (["Hi", "--seed=-1"], "--seed"),
        (["Hi", "--dtype=float16"], "bfloat16"),
        (["Hi", "--model=./absent"], "does not exist"),
        (["Hi", "--model="], "hub id"),
        (["Hi", "--draft=demo"], "another tokenizer"),
        (["Hi", "--raw", "--system=x"], "--raw"),
        (["x" * 3000], "limit of 2048"),
    ],
)
def test_a_mistake_is_one_line(cli, flags, cause):
    out, err = cli("generate", *flags, status=1)
    assert not out and cause in err and err.count("\n") == 1


def test_an_unknown_flag_is_two_lines(cli):
    assert cli("generate", "--top-q=1", status=2).err.count("\n") == 2


def test_chat_undoes_saves_and_resumes(cli, model, tokenizer, tmp_path):
    chat = jaxslide.Chat(model, tokenizer, system="Be brief.", max_new_tokens=12)
    one, wrong, two, three = (
        chat.send("One"),
        chat.fork().send("Oops"),
        chat.send("Two\nlines"),
        chat.send("/three"),
    )
    script = f"One\nOops\n/undo\n\nTwo\\\nlines\n/regenerate\n/save {tmp_path}\n/quit\nNever\n"
    out = cli("chat", "--system=Be brief.", stdin=script.encode()).out
    assert out == f"{one}\n{wrong}\n{two}\n{two}\n"
    assert cli("chat", f"--resume={tmp_path}", stdin=b"//three").out == f"{three}\n"


def test_chat_outlives_a_mistake(cli):
    out, err = cli("chat", stdin=b"/undo\n" + b"x" * 3000 + b"\nHello\n", status=1)
    assert "Cannot undo" in err and "limit is 2048" in err
    assert out == cli("generate", "Hello").out


def test_text_cannot_drive_the_terminal():
    screen, pipe = io.StringIO(), io.StringIO()
    screen.isatty = lambda: True
    for file in (screen, pipe):
        terminal.show("\x1b[2J[red]é\n", file)
    assert (screen.getvalue(), pipe.getvalue()) == ("\\x1b[2J[red]é\n", "\x1b[2J[red]é\n")
