import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxslide
from jaxslide.checkpoints.fingerprints import fingerprint
from jaxslide.cli.main import main
from tests.support import tiny
from tests.support.checks import close, lowered_loop, rows, same_tree

ROUNDING = 2e-3  # a CPU rounds the rows of a product to 16 bits


@pytest.fixture(scope="module")
def spec():
    return tiny.Spec.create(intermediate_size=128)


@pytest.fixture(scope="module")
def folder(spec, tmp_path_factory):
    path = spec.write(tmp_path_factory.mktemp("floats"))
    tiny.tokenizer().save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def small(folder):
    return jaxslide.load(folder, dtype="float32", quantize="int4")


@pytest.fixture(scope="module")
def rounded(spec, small):
    return tiny.Spec(spec.config, spec.weights | tiny.matrices(small))


def dtypes(model):
    return {leaf.dtype.name for leaf in jax.tree.leaves(model)}


def test_it_generates_as_the_reference_does_with_the_same_values(spec, small, rounded):
    for name, weight in tiny.matrices(small).items():
        error = np.linalg.norm(weight - spec.weights[name]) / np.linalg.norm(weight)
        assert error < 0.01 if "embed" in name else 0.06 < error < 0.09
    ids = tiny.ids(21)
    out = jaxslide.generate(small, [ids], max_new_tokens=20, stop_tokens=())
    assert small.quantize == "int4" and rows(out) == [rounded.greedy(ids, 20)]
    close(out.logprobs[0], rounded.logprobs(ids, rows(out)[0]), atol=ROUNDING)


def test_a_matrix_that_has_no_whole_groups_is_int8(tmp_path):
    folder = tiny.Spec.create(intermediate_size=48).write(tmp_path)
    mlp = jaxslide.load(folder, quantize="int4").params["layers_0"]["mlp"]
    assert [mlp[f"{n}_proj"]["weight"].dtype for n in ("up", "down")] == [jnp.int4, jnp.int8]


def test_quantized_and_astype_give_what_load_gives(folder, small):
    model = jaxslide.load(folder, dtype="float32")
    same_tree(model.quantized("int4"), small)
    same_tree(small.quantized("int4"), small)
    same_tree(model.quantized("int8"), jaxslide.load(folder, dtype="float32", quantize="int8"))
    same_tree(model.astype("bfloat16"), jaxslide.load(folder, dtype="bfloat16"))
    narrow = small.with_lora(2).astype("bfloat16")
    assert dtypes(narrow.adapter) == {"float32"}
    same_tree(narrow.params, jaxslide.load(folder, dtype="bfloat16", quantize="int4").params)
    close(narrow([[2, 5, 9]])[0], small([[2, 5, 9]])[0], atol=0.2)
    with pytest.raises(ValueError, match="overflow float16"):
        model.astype("float16")
    with pytest.raises(ValueError, match="'int8', 'int4'"):
        model.quantized("q4")


def test_saved_and_restored_as_int4(small, rounded, folder, tmp_path, capsys):
    jaxslide.save(small, tmp_path / "saved")
    assert main(["convert", str(folder), str(tmp_path / "cli"), "--quantize=int4", "--verify"]) == 0
    for name in ("saved", "cli"):
        restored = jaxslide.load(tmp_path / name, dtype="float32")
        same_tree(restored, small)
    assert fingerprint(restored) == fingerprint(small) != fingerprint(small.quantized("int8"))
    for wider in (jaxslide.load(tmp_path / "saved", quantize="int8"), small.quantized("int8")):
        assert wider.quantize == "int8"
        for name, weight in tiny.matrices(wider).items():
            close(weight, rounded.weights[name], atol=abs(weight).max() / 250)
    jaxslide.save(small, tmp_path / "hf", format="hf")
    same_tree(
        jaxslide.load(tmp_path / "hf").params, jaxslide.load(rounded.write(tmp_path / "r")).params
    )
    capsys.readouterr()
    assert main(["plan", "--model", str(tmp_path / "saved"), "--context=8", "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)["weights"]
    leaves = jax.tree.leaves(small.astype("bfloat16"))
    assert planned == sum(leaf.nbytes / (2 if leaf.ndim == 3 else 1) for leaf in leaves)


def test_it_takes_half_a_byte_on_disk_and_in_decoding(tmp_path):
    spec = tiny.Spec.create(layer_types=[tiny.LOCAL], hidden_size=256, intermediate_size=4096)
    model, count = jaxslide.load(spec.write(tmp_path / "hf"), quantize="int4"), 3 * 256 * 4096
    jaxslide.save(model, tmp_path / "saved")
    files = [path for path in (tmp_path / "saved").rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 0.65 * count
    analysis = lowered_loop(model, [[2]]).compile().memory_analysis()
    assert analysis.argument_size_in_bytes + analysis.temp_size_in_bytes < 0.7 * count


@pytest.mark.long
def test_it_drafts_for_its_original(folder, spec):
    model, ids = jaxslide.load(folder, dtype="float32"), tiny.ids(11)
    draft = jaxslide.ModelDraft(model.quantized("int4"), 3)
    out = jaxslide.generate(model, [ids], max_new_tokens=24, stop_tokens=(), draft=draft)
    assert rows(out) == [spec.greedy(ids, 24)] and out.accepted.sum() > 4


@pytest.mark.long
def test_lora_trains_on_it_and_merges(small, rounded, tmp_path):
    batch = jaxslide.Batch(np.array([tiny.ids(20)]), np.ones((1, 20), bool))
    floats = jaxslide.load(rounded.write(tmp_path), dtype="float32")
    ours, theirs = (
        jaxslide.train_step(jaxslide.TrainState.create(m.with_lora(2), optax.sgd(0.1)), batch)[0]
        for m in (small, floats)
    )
    jax.tree.map(close, ours.weights, theirs.weights)
    expected = theirs.model(batch.tokens)[0][0]
    assert abs(expected - rounded.logits(tiny.ids(20))).max() > 0.01
    close(ours.model.merged()(batch.tokens)[0][0], expected, atol=ROUNDING)


@pytest.mark.long
def test_on_a_mesh_each_device_has_its_part(folder, small, rounded):
    mesh = jax.sharding.Mesh([jax.devices()[:2]], ("data", "model"))
    spread = jaxslide.load(folder, dtype="float32", quantize="int4", mesh=mesh)
    later = jaxslide.load(folder, dtype="float32", mesh=mesh).quantized("int4")
    for model in (spread, later):
        same_tree(model.params, small.params)
        mlp = model.params["layers_0"]["mlp"]
        assert jax.tree.map(lambda a: a.sharding.shard_shape(a.shape), mlp) == {
            "gate_proj": {"weight": (1, 32, 64), "scale": (1, 64)},
            "up_proj": {"weight": (1, 32, 64), "scale": (1, 64)},
            "down_proj": {"weight": (2, 32, 32), "scale": (2, 32)},
        }
    ids = tiny.ids(11)
    out = jaxslide.generate(spread, [ids], max_new_tokens=12, stop_tokens=())
    assert rows(out) == [rounded.greedy(ids, 12)]
    assert "@jaxslide_" not in lowered_loop(spread, [[2]]).as_text()
