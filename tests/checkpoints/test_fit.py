"""`load` on devices whose memory is made up, with the shapes of the published models."""

import jax
import jax.numpy as jnp
import pytest

import jaxslide
from jaxslide.checkpoints.checkpoint import Checkpoint
from jaxslide.cli.main import main
from jaxslide.core.config import SIZES
from jaxslide.model.params import abstract_params
from jaxslide.ops import backend
from jaxslide.storage.names import named_leaves
from jaxslide.storage.tensors import Tensor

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
