import jaxslide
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


def test_the_flags_offer_every_quantization_scheme(cli):
    assert f"--quantize {{{','.join(SCHEMES)}}}" in cli("generate", "--help").out
