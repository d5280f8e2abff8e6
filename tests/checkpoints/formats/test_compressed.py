"""Google's w4a16 files, packed here one integer at a time."""

import copy
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxslide
from jaxslide import CheckpointError
from jaxslide.checkpoints.convert import convert
from jaxslide.checkpoints.reading import describe, float_modules
from jaxslide.checkpoints.sources import locate
from jaxslide.ops import backend
from tests.support import gemma4, tiny
from tests.support.checks import close, same_tree

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
SETTINGS = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": WEIGHTS}},
    "kv_cache_scheme": None,
    "sparsity_config": {},
    "transform_config": {},
}
ROUNDING = 5e-3  # a CPU rounds the rows of a product to 16 bits
UP = "model.layers.0.mlp.up_proj.weight"


def pack(integers):
    words = [
        sum((int(value) + 8) << 4 * place for place, value in enumerate(eight))
        for eight in integers.reshape(-1, 8)
    ]
    return np.array(words, np.uint32).view(np.int32).reshape(len(integers), -1)


def packed(spec, change_scales=lambda scales: scales):
    """`spec` with random integers and scales in its projections, and the floats that they mean."""
    rng = np.random.default_rng(0)
    stored, meant = copy.deepcopy(spec), copy.deepcopy(spec)
    stored.config = spec.config | {"quantization_config": SETTINGS}
    for name, weight in spec.weights.items():
        if weight.ndim == 2 and "embed" not in name and weight.shape[1] % 32 == 0:
            integers = rng.integers(-8, 8, weight.shape)
            scales = rng.uniform(0.02, 0.06, (len(weight), weight.shape[1] // 32))
            scales = (change_scales(scales) if name == UP else scales).astype(jnp.bfloat16)
            del stored.weights[name]
            stored.weights[f"{name}_packed"] = pack(integers)
            stored.weights[f"{name}_scale"] = scales
            stored.weights[f"{name}_shape"] = np.array(weight.shape)
            meant.weights[name] = np.float32(integers * np.repeat(np.float32(scales), 32, axis=1))
    return stored, meant


def test_the_packing_is_that_of_compressed_tensors():
    """Version 0.21's `pack_to_int32` gave these words."""
    integers = np.array([[-8, -7, -6, -5, 0, 1, 6, 7, 3, -1, 2, -2, 5, -4, 4, -3]])
    assert pack(integers).tolist() == [[-23580144, 1548577403]]


@pytest.mark.parametrize("create", [gemma4.Spec.create, tiny.Spec.create], ids=["4", "3"])
def test_integers_and_scales_are_kept_and_embeddings_stay_floats(create, tmp_path):
    stored, meant = packed(create())
    folder = stored.write(tmp_path / "in")
    model = jaxslide.load(folder, dtype="float32")
    assert model.quantize == describe(locate(folder)).quantize == "int4"
    kept = tiny.matrices(model)
    assert {f"{name}_packed" for name in kept} == {n for n in stored.weights if "_packed" in n}
    same_tree(kept, {name: meant.weights[name] for name in kept})
    assert model.params["layers_0"]["mlp"]["up_proj"]["scale"].dtype == np.float16
    tables = [name for name in model.params if "embed" in name]
    assert set(tables) <= set(float_modules(locate(folder)))
    assert all(model.params[name]["weight"].dtype == np.float32 for name in tables)
    close(model([tiny.ids(20)])[0][0], meant.logits(tiny.ids(20)), atol=ROUNDING)

    narrower = jaxslide.load(folder, dtype="float32", quantize="int4")
    assert all(narrower.params[name]["weight"].dtype == np.int8 for name in tables)
    same_tree({name: tiny.matrices(narrower)[name] for name in kept}, kept)

    convert(folder, tmp_path / "orbax", verify=True)
    same_tree(jaxslide.load(tmp_path / "orbax", dtype="float32"), model)
    convert(folder, tmp_path / "hf", format="hf", verify=True)
    same_tree(load_file(tmp_path / "hf/model.safetensors"), meant.weights)
    assert "quantization_config" not in json.loads((tmp_path / "hf/config.json").read_text())


def test_auto_never_rounds_them_again(tmp_path, monkeypatch, capsys):
    stored, _ = packed(gemma4.Spec.create())
    folder = stored.write(tmp_path)
    as_stored, in_int8 = (
        sum(leaf.nbytes for leaf in jax.tree.leaves(jaxslide.load(folder, quantize=each).params))
        for each in (None, "int8")
    )
    assert in_int8 < 0.75 * as_stored  # so that int8 would be taken
    memory = backend.Memory("gpu", "card", as_stored, as_stored)
    monkeypatch.setattr(backend, "device_memory", lambda mesh: memory)
    assert jaxslide.load(folder, quantize="auto").quantize == "int4"
    assert "quantize='int4'" in capsys.readouterr().err


def test_a_scale_that_float16_cannot_hold_is_reported(tmp_path):
    def one_tiny(scales):
        scales[0, 0] = 1.01 * 2**-20
        return scales

    stored, meant = packed(gemma4.Spec.create(), one_tiny)
    with pytest.warns(UserWarning, match="float16 does not hold exactly"):
        model = jaxslide.load(stored.write(tmp_path))
    close(tiny.matrices(model)[UP], meant.weights[UP], atol=8 * 2**-25)
    for factor, cause in [(1e-5, "cannot hold"), (1e7, "cannot hold"), (np.nan, "NaN")]:
        stored, _ = packed(gemma4.Spec.create(), lambda scales, factor=factor: scales * factor)
        with pytest.raises(CheckpointError, match=f"layers.0.mlp.up_proj.*{cause}"):
            jaxslide.load(stored.write(tmp_path))


def with_weights(**changes):
    return {"config_groups": {"group_0": {"weights": WEIGHTS | changes}}}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (with_weights(symmetric=False), "symmetric=False"),
        (with_weights(group_size=128), "group_size=128"),
        (with_weights(num_bits=8), "num_bits=8"),
        (with_weights(type="float"), "type='float'"),
        (with_weights(strategy="channel"), "strategy='channel'"),
        (with_weights(actorder="group"), "actorder='group'"),
        ({"format": "float-quantized"}, "format='float-quantized'"),
        ({"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        ({"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (
            {"config_groups": {"a": {"weights": WEIGHTS, "input_activations": {"num_bits": 8}}}},
            "input_activations",
        ),
    ],
)
def test_other_kinds_are_refused_with_only_the_config(changes, cause, tmp_path):
    config = {"model_type": "gemma4", "quantization_config": SETTINGS | changes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    for read in (jaxslide.load, lambda folder: describe(locate(folder))):
        with pytest.raises(CheckpointError, match=cause):
            read(tmp_path)


def test_tensors_that_belie_the_config_are_refused(tmp_path):
    stored, _ = packed(gemma4.Spec.create())
    scales = stored.weights[f"{UP}_scale"]
    for changes, cause in [
        ({f"{UP}_scale": scales[1:]}, "a weight_scale for each 32"),
        ({f"{UP}_zero_point": np.zeros((8, 1), np.int32)}, "weight_zero_point"),
    ]:
        with pytest.raises(CheckpointError, match=cause):
            jaxslide.load(gemma4.Spec(stored.config, stored.weights | changes).write(tmp_path))
    del stored.config["quantization_config"]
    with pytest.raises(CheckpointError, match="already quantized.*weight_packed"):
        jaxslide.load(stored.write(tmp_path))
