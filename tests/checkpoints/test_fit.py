"""`load` on devices whose memory is made up, with the shapes of the published models."""

import jax
import jax.numpy as jnp
import pytest

import jaxslide
from jaxslide.checkpoints.checkpoint import Checkpoint
from jaxslide.cli.main import main
from jaxslide.core.config import SIZES
from jaxslide.model.weights import abstract_params
from jaxslide.ops import backend
from jaxslide.storage.tensors import Tensor
from jaxslide.storage.trees import named_leaves
from tests.support.checks import same_tree

T4 = backend.Memory("gpu", "Tesla T4", 11_870_000_000, 11_870_000_000)
L4 = backend.Memory("gpu", "NVIDIA L4", 17_800_000_000, 17_800_000_000)
V5E = backend.Memory("tpu", "TPU v5 lite", 16_900_000_000, 16_900_000_000)


class ReadingBeganError(Exception):
    pass


@pytest.fixture
def load(monkeypatch):
    def read():
        raise ReadingBeganError

    def load(size, memory, count=1, **options):
        shapes = named_leaves(abstract_params(SIZES[size], jnp.dtype("bfloat16")))
        tensors = {name: Tensor(leaf.shape, leaf.dtype, read) for name, leaf in shapes.items()}
        checkpoint = Checkpoint(SIZES[size], (), jaxslide.Sampler(), tensors, print)
        native = jnp.dtype("float32" if "T4" in memory.kind else "bfloat16")
        monkeypatch.setattr(
            "jaxslide.checkpoints.load.open_checkpoint", lambda *arguments: checkpoint
        )
        monkeypatch.setattr(backend, "device_memory", lambda mesh: memory)
        monkeypatch.setattr(backend, "default_dtype", lambda: native)
        monkeypatch.setattr(jax, "device_count", lambda: count)
        jaxslide.load("demo", **options)

    return load


@pytest.mark.parametrize(
    ("size", "memory", "options", "advice"),
    [
        ("4b", T4, {}, r'15.5 GB in float32 .* Tesla T4 has 11.9 GB .*quantize="int8".* 3.9 GB'),
        ("12b", T4, {}, r"\(--quantize int4\), which takes 7.1 GB"),
        ("12b", T4._replace(free=7 * 10**9), {}, 'MEM_FRACTION=0.95 .* room for quantize="int4"'),
        ("27b", T4, {"quantize": "int8"}, "Use a smaller model"),
        ("4b", L4._replace(free=10**10), {"dtype": "float32"}, 'hold 7.8 GB.* dtype="bfloat16"'),
        ("27b", V5E, {"count": 8}, r"with mesh=jax.make_mesh\(\(1, 8\).* 6.8 GB"),
        ("27b", V5E, {"count": 2}, r"\(--quantize int8 --mesh 1,2\), which takes 13.5 GB"),
    ],
)
def test_weights_that_cannot_fit_are_refused_unread(load, size, memory, options, advice):
    with pytest.raises(jaxslide.CheckpointError, match=advice):
        load(size, memory, **options)


def test_the_advice_is_accepted(load):
    with pytest.raises(ReadingBeganError):
        load("4b", T4, quantize="int8")
    with pytest.raises(ReadingBeganError):
        load("27b", V5E, count=8, mesh=jax.make_mesh((1, 8), ("data", "model")))


def test_the_command_line_gives_one_message(monkeypatch, capsys):
    monkeypatch.setattr(backend, "device_memory", lambda mesh: T4._replace(limit=10**6, free=10**6))
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    assert main(["generate", "Hello"]) == 1
    assert "(--quantize int8)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("size", "memory", "options", "said"),
    [
        ("1b", T4, {}, "in float32 with quantize=None, which leaves 7.9 GB of the Tesla T4's 11.9"),
        ("4b", T4, {}, "in float32 with quantize='int8'"),
        ("12b", T4, {}, "in float32 with quantize='int4'"),
        ("4b", V5E, {}, "in bfloat16 with quantize=None"),
        ("4b", L4, {"dtype": "float32"}, "in float32 with quantize='int8'"),  # 2.3 GB is too little
        ("4b", V5E._replace(free=10**10), {}, "quantize='int8'"),
        ("12b", T4._replace(free=8 * 10**9), {}, "quantize='int4', which leaves 0.9 GB"),
        ("27b", V5E, {"mesh": (1, 8)}, "quantize=None"),
    ],
)
def test_auto_leaves_a_quarter_of_the_device_free(load, capsys, size, memory, options, said):
    if "mesh" in options:
        options = {"mesh": jax.make_mesh(options["mesh"], ("data", "model"))}
    with pytest.raises(ReadingBeganError):
        load(size, memory, quantize="auto", **options)
    assert said in capsys.readouterr().err


def test_auto_refuses_what_fits_in_no_precision(load, capsys):
    with pytest.raises(jaxslide.CheckpointError, match="in int4 .* Use a smaller model"):
        load("27b", T4, quantize="auto")
    assert not capsys.readouterr().err


def test_auto_loads_what_it_says(folder, model, monkeypatch, capsys):
    same_tree(jaxslide.load(folder, quantize="auto"), model)
    assert "quantize=None, since the device reports no limit" in capsys.readouterr().err
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(model))
    monkeypatch.setattr(backend, "device_memory", lambda mesh: T4._replace(limit=size, free=size))
    same_tree(jaxslide.load(folder, quantize="auto"), jaxslide.load(folder, quantize="int8"))
