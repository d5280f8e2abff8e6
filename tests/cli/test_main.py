import inspect
import os
import shutil
from pathlib import Path

import jax
import pytest

import jaxslide
from jaxslide.cli.compilations import repair
from jaxslide.cli.parser import build_parser
from jaxslide.core.quantization import SCHEMES
from tests.support.checks import python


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
    assert jaxslide.Chat.__module__ in imported and not imported & {"transformers", "torch"}


def test_an_unknown_flag_is_two_lines(cli):
    assert cli("generate", "--top-q=1", status=2).err.count("\n") == 2


def test_the_flags_of_finetune_have_the_defaults_of_the_function():
    flags = vars(build_parser().parse_args(["finetune", "--data=data", "--out=out"]))
    parameters = inspect.signature(jaxslide.finetune).parameters
    shared = flags.keys() & parameters.keys() - {"model", "tokenizer", "data", "out", "steps"}
    assert {"lora_rank", "batch_size"} <= shared
    assert {name: flags[name] for name in shared} == {
        name: parameters[name].default for name in shared
    }


def test_the_flags_offer_every_quantization_scheme(cli):
    assert f"--quantize {{{','.join(SCHEMES)},auto}}" in cli("generate", "--help").out


@pytest.mark.long
def test_a_corrupt_compilation_cache_is_repaired_without_a_word(folder, tmp_path):
    def generate():
        variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
        flags = ["Hi", f"--model={folder}", "--max-new-tokens=2"]
        return python("-m", "jaxslide", "generate", *flags, env=variables, input="")

    first = generate()
    entries = list(tmp_path.glob("*-cache"))
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:20])
    second = generate()
    assert second.stdout == first.stdout and "cache entry" not in second.stderr
    assert entries and all(entry.stat().st_size > 20 for entry in entries)


def test_a_damaged_program_is_removed_from_the_cache_when_jax_warns_of_it():
    def compile_afresh():
        def to_be_damaged():
            return 1

        jax.jit(to_be_damaged)()

    compile_afresh()
    entries = list(Path(jax.config.jax_compilation_cache_dir).glob("jit_to_be_damaged-*-cache"))
    for entry in entries:
        entry.write_bytes(b"half")
    with pytest.warns(UserWarning) as warned:
        compile_afresh()
    assert repair(str(warned[0].message)) and not repair("Something else")
    assert entries and not any(entry.exists() for entry in entries)


def test_a_warning_is_one_line(cli, folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text('{"suppress_tokens": [5]}')
    said = cli("generate", "Hi", model=tmp_path).err
    assert said.startswith(f"jaxslide: {tmp_path} has generation") and "warn(" not in said


def test_hosts_are_detected_or_given(cli, monkeypatch):
    calls = []
    monkeypatch.setattr("jax.distributed.initialize", lambda *given, **_: calls.append(given))
    cli("generate", "Hi", "--hosts=auto")
    cli("generate", "Hi", "--hosts=127.0.0.1:8476,1,0")
    assert calls == [(), ("127.0.0.1:8476", 1, 0)]
    for wrong in ("4", "127.0.0.1:8476,2,2", "127.0.0.1,2,0"):
        assert "such as" in cli("generate", "Hi", f"--hosts={wrong}", status=2).err
