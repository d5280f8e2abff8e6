"""`jax.export` of functions that take and return jaxslide's pytrees."""

import subprocess
import sys

import jax
import jax.export
import numpy as np
import pytest

import jaxslide
from jaxslide import Sampler, generate
from tests.support.checks import rows, same_tree
from tests.support.tiny import ids

ELSEWHERE = """
import sys
from pathlib import Path

import jax.export
import jaxslide

stored = bytearray(Path(sys.argv[1]).read_bytes())
try:
    jax.export.deserialize(stored)
except ValueError as error:
    print(error)
from jaxslide import Gemma

model = jaxslide.load(sys.argv[2], dtype="float32")
reply, cache = jax.export.deserialize(stored), model.init_cache(1, 64)
for turn in range(2):
    out = reply.call(model, cache, jax.numpy.array([[5, 6, 7]]), jaxslide.Sampler(top_p=0.9), turn)
    cache = out.cache
    print(out.tokens.tolist())
"""


def round_trip(function, *arguments):
    return jax.export.deserialize(jax.export.export(jax.jit(function))(*arguments).serialize())


def reply(model, cache, tokens, sampler, seed):
    options = {"max_new_tokens": 20, "stop_tokens": ()}
    return generate(model, tokens, cache=cache, sampler=sampler, key=seed, **options)


@pytest.mark.long
def test_generation_runs_in_another_process_and_past_the_window(model, folder, tmp_path):
    tokens = np.array([[5, 6, 7]], np.int32)
    exported = jax.export.export(jax.jit(reply))(
        model, model.init_cache(1, 64), tokens, Sampler(top_p=0.5), 0
    )
    (tmp_path / "reply").write_bytes(exported.serialize())
    command = [sys.executable, "-c", ELSEWHERE, tmp_path / "reply", folder]
    error, *turns = subprocess.check_output(command, text=True).splitlines()

    first = reply(model, model.init_cache(1, 64), tokens, Sampler(top_p=0.9), 0)
    second = reply(model, first.cache, tokens, Sampler(top_p=0.9), 1)
    assert turns == [str(rows(first)), str(rows(second))]
    assert "from jaxslide import Gemma" in error


def test_every_pytree_keeps_its_static_fields(seeing):
    sampler = Sampler(top_k=5, temperature=np.float32(0.7), logit_bias={3: -np.inf})
    model = seeing.model.replace(sampler=sampler).with_lora(2, alpha=3)
    tokens, cache = np.array([ids(4)], np.int32), model.init_cache(1, 16, quantize="int8")
    trees = [
        jaxslide.ModelDraft(model, 3, min_confidence=np.float32(0.5), cache=cache),
        jaxslide.LookupDraft(2, min_match=1),
        jaxslide.Batch(tokens, tokens > 5),
        jaxslide.score(model, tokens, tokens, details=True),
    ]
    same_tree(round_trip(lambda trees: trees, trees).call(trees), trees)


def test_a_mesh_is_found_again_or_named(folder, monkeypatch):
    mesh = jax.make_mesh((1, 2), ("data", "model"), devices=jax.devices()[1::-1])
    cache = jaxslide.load(folder, mesh=mesh).init_cache(1, 16)
    exported = round_trip(lambda cache: cache, cache)
    assert exported.in_tree == jax.tree.structure(((cache,), {}))

    monkeypatch.setattr(jax, "devices", lambda only=jax.devices()[:1]: only)  # noqa: B008
    with pytest.raises(ValueError, match=r"mesh of the devices \[\[1, 0\]\].*Export it again"):
        jax.export.deserialize(exported.serialize())


def test_a_newer_format_is_refused(monkeypatch):
    monkeypatch.setattr("jaxslide._export.VERSION", 3)
    stored = jax.export.export(jax.jit(lambda sampler: sampler))(Sampler()).serialize()
    monkeypatch.undo()
    with pytest.raises(ValueError, match="Upgrade jaxslide"):
        jax.export.deserialize(stored)
