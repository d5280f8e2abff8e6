"""A table that is most of a model passes through in blocks, which change nothing."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxslide
from jaxslide import CheckpointError
from jaxslide.checkpoints import fingerprints, precision
from jaxslide.checkpoints.adapters import identity_of_base
from jaxslide.checkpoints.convert import convert
from jaxslide.checkpoints.reading import open_checkpoint
from jaxslide.checkpoints.sources import locate
from jaxslide.storage import orbax, paths, tensors
from jaxslide.storage.trees import save_tree
from tests.support import gemma4
from tests.support.checks import same_tree

TABLE = "model.embed_tokens_per_layer.weight"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return gemma4.Spec.create().write(tmp_path_factory.mktemp("plain"))


def use_blocks_of(values, monkeypatch):
    monkeypatch.setattr(tensors, "BLOCK_VALUES", values)
    monkeypatch.setattr(precision, "_VALUES_AT_ONCE", values // 3)


@pytest.mark.parametrize(
    ("dtype", "quantize"), [("float32", None), ("bfloat16", None), ("float32", "int4")]
)
def test_the_size_of_a_block_changes_no_bit(plain, dtype, quantize, monkeypatch):
    def results():
        held = precision.in_precision(open_checkpoint(locate(plain)), jnp.dtype(dtype), quantize)
        arrays = [
            {name: tensor.read() for name, tensor in checkpoint.tensors.items()}
            for checkpoint in (held, precision.expanded(held))
        ]
        return arrays, identity_of_base(held)

    expected = results()
    use_blocks_of(700, monkeypatch)
    same_tree(results(), expected)


def test_the_last_block_is_checked_too(plain, tmp_path, monkeypatch):
    jaxslide.save(jaxslide.load(plain).with_lora(2), tmp_path / "adapter", format="peft")
    use_blocks_of(700, monkeypatch)
    for options in ({"dtype": "float32"}, {"dtype": "bfloat16"}, {"quantize": "int8"}):
        jaxslide.load(plain, adapter=tmp_path / "adapter", **options)
        for value, cause in [(np.inf, "holds NaN"), (0.5, "differs")]:
            spec = gemma4.Spec.create()
            spec.weights[TABLE][-1, -1] = value
            with pytest.raises(CheckpointError, match=f"embed_tokens_per_layer.weight {cause}"):
                jaxslide.load(spec.write(tmp_path / "a"), adapter=tmp_path / "adapter", **options)


def test_a_conversion_holds_only_the_table_that_it_writes(tmp_path, monkeypatch):
    """tracemalloc sees NumPy's memory, and not that of Orbax's reads."""
    spec = gemma4.Spec.create(vocab_size=8192, hidden_size_per_layer_input=256)
    spec.weights = {name: weight.astype(jnp.bfloat16) for name, weight in spec.weights.items()}
    source, size = spec.write(tmp_path / "source"), spec.weights[TABLE].nbytes
    use_blocks_of(1 << 17, monkeypatch)
    monkeypatch.setattr(precision, "_MAX_THREADS", 2)
    monkeypatch.setattr(paths, "_MAX_JSON_BYTES", 1 << 20)  # which a read sets aside
    convert(source, tmp_path / "warm")  # what is imported now does not count later

    def peak(source, name, **options):
        tracemalloc.start()
        try:
            convert(source, tmp_path / name, verify=True, **options)
            return tracemalloc.get_traced_memory()[1] / size
        finally:
            tracemalloc.stop()

    assert peak(source, "orbax") < 1.5
    assert peak(source, "hf", format="hf") < 1.5
    assert peak(source, "float32", dtype="float32") < 2.6
    assert peak(source, "int8", quantize="int8") < 1
    assert peak(tmp_path / "int8", "expanded", format="hf", dtype="bfloat16") < 1.5


@pytest.mark.parametrize("mesh", [None, (2, 4)])
def test_a_large_array_leaves_its_devices_in_blocks(plain, mesh, monkeypatch):
    model = jaxslide.load(plain, mesh=mesh and jax.make_mesh(mesh, ("data", "model")))
    table = model.params["embed_tokens_per_layer"]["weight"]
    monkeypatch.setattr(tensors, "MAX_COPY_BYTES", 0)
    use_blocks_of(3000, monkeypatch)
    np.testing.assert_array_equal(tensors.on_host(table), gemma4.Spec.create().weights[TABLE])


def test_a_large_table_is_stored_in_chunks_of_whole_rows(tmp_path, monkeypatch):
    """TensorStore writes those from where they lie, and copies any other."""
    import orbax.checkpoint as ocp

    monkeypatch.setattr(orbax, "MAX_COPY_BYTES", 0)
    monkeypatch.setattr(orbax, "_CHUNK_BYTES", 64)
    monkeypatch.setattr(orbax, "_FILE_BYTES", 256)
    save_tree({"table": np.ones((1024, 70), np.float32)}, tmp_path, "cache", 1, overwrite=False)
    listed = ocp.StandardCheckpointer().metadata(tmp_path / "arrays/00000").item_metadata
    assert listed["table"].storage.chunk_shape == (64, 70)


def test_a_fingerprint_is_the_same_in_pieces(plain, monkeypatch):
    params = jaxslide.load(plain, quantize="int4").params
    mesh = jax.make_mesh((2, 4), ("data", "model"))
    weights = [
        params["layers_0"]["mlp"]["up_proj"]["weight"],
        jaxslide.load(plain, mesh=mesh).params["embed_tokens_per_layer"]["weight"],
    ]
    expected = list(map(fingerprints._checksum, weights))
    monkeypatch.setattr(fingerprints, "_MAX_VALUES_AT_ONCE", 0)
    assert list(map(fingerprints._checksum, weights)) == expected
