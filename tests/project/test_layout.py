"""The rules of docs/development.md about what may go where."""

import ast
import re
from pathlib import Path

import jax.numpy as jnp
import pytest

import jaxslide
from jaxslide.core import ring

ROOT = Path(jaxslide.__file__).parent
SOURCES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in ROOT.glob("*/**/*.py")
}
ORDER = [
    "core",
    "ops",
    "model",
    "decoding",
    "storage",
    "checkpoints",
    "text",
    "engine",
    "training",
    "bench",
    "server",
    "cli",
]


def nodes(file, kind):
    return [node for node in ast.walk(ast.parse(SOURCES[file])) if isinstance(node, kind)]


def imported(file):
    """The full name of everything that a file imports from the package."""
    names = [alias.name for node in nodes(file, ast.Import) for alias in node.names]
    for node in nodes(file, ast.ImportFrom):
        assert node.level == 0, f"{file} has a relative import"
        names += [f"{node.module}.{alias.name}" for alias in node.names]
    return [name for name in names if name.startswith("jaxslide") and "__version__" not in name]


def files_matching(pattern):
    return {file for file, text in SOURCES.items() if re.search(pattern, text)}


def test_every_folder_has_its_place_in_the_order_and_its_tests():
    assert {file.split("/")[0] for file in SOURCES} == set(ORDER)
    for folder in ORDER:
        assert list((Path(__file__).parents[1] / folder).glob("test_*.py")), folder


def test_a_folder_imports_only_those_before_it():
    for file in SOURCES:
        allowed = ORDER[: ORDER.index(file.split("/")[0]) + 1]
        for name in imported(file):
            assert name.partition(".")[2].partition(".")[0] in allowed, f"{file} imports {name}"


def test_no_file_uses_a_private_name_of_another():
    for file in SOURCES:
        assert not [name for name in imported(file) if "._" in name], file
        for node in nodes(file, ast.Attribute):
            is_private = re.fullmatch(r"_[a-z]\w*", node.attr)
            if is_private and node.attr not in ("_replace", "_asdict", "_fields"):
                assert re.search(rf"(self\.|def ){node.attr}\b", SOURCES[file]), (file, node.attr)


def test_only_the_cache_writes_its_tokens_and_validity():
    def replaces_them(call):
        is_replace = isinstance(call.func, ast.Attribute) and call.func.attr == "replace"
        return is_replace and {"tokens", "valid"} & {keyword.arg for keyword in call.keywords}

    writers = {file for file in SOURCES if any(map(replaces_them, nodes(file, ast.Call)))}
    assert writers == {"model/cache.py"}
    assert files_matching(r"(?<!class )\bKVCache\(") == {"model/cache.py"}


def test_only_the_checks_ask_whether_a_value_is_traced():
    assert files_matching(r"Tracer|is_traced|jnp if") == {"core/checks.py"}


def test_only_a_layers_config_is_asked_for_its_sizes():
    sizes = (
        r"(?<!self\.)\bconfig\.(head_dim|num_attention_heads|num_key_value_heads|intermediate_size)"
    )
    translators = {file for file in SOURCES if file.startswith("checkpoints/formats/")}
    assert files_matching(sizes) - translators == {"core/config.py"}


def test_only_the_chat_format_spells_a_marker():
    assert files_matching(r'"<(bos|eos|escape|(start|end)_\w+|image_soft_token)>"') <= {
        "core/chat_format.py",
        "text/grammar.py",  # in a comment
    }


@pytest.mark.parametrize("option", ["top_p", "min_p", "repetition_penalty", "presence_penalty"])
def test_a_sampler_option_is_declared_applied_and_given_a_flag(option):
    assert files_matching(rf"\b{option}\b") == {"model/sampler.py", "ops/sampling.py"}
    assert files_matching(f"--{option.replace('_', '-')}") == {"cli/parser.py"}


def test_a_decoding_option_is_in_four_files_besides_its_flag():
    assert files_matching(r"\bmin_new_tokens\b") == {
        "decoding/settings.py",
        "decoding/generate.py",
        "engine/json_options.py",
        "engine/request.py",
    }
    assert files_matching("--min-new-tokens") == {"cli/parser.py"}


def test_the_page_on_a_requests_path_goes_down_the_folders():
    page = (Path(__file__).parents[2] / "docs/concepts/request.md").read_text(encoding="utf-8")
    steps = re.findall(r"^\d+\. \*\*.*?`(\w+)/\w+\.py`", page, re.MULTILINE | re.DOTALL)
    places = [ORDER.index(folder) for folder in steps]
    assert places == sorted(places, reverse=True) and (steps[0], steps[-1]) == ("server", "ops")
    assert set(re.findall(r"`(\w+/\w+\.py)`", page)) <= SOURCES.keys()


def test_shapes_are_checked_while_the_tests_run():
    buffer = jnp.zeros((2, 8), jnp.int32)
    assert ring.read(buffer, jnp.zeros(2, jnp.int32), 3).shape == (2, 3)
    with pytest.raises(TypeError, match="starts"):
        ring.read(buffer, jnp.zeros(1, jnp.int32), 3)  # which would broadcast without a word
