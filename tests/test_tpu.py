"""The real programs through the real TPU compiler, which needs `jax[tpu]` and no TPU.

`pytest tests/test_tpu.py -m "" -n0 -s` also compiles the slow sizes, and prints the figures.
"""

import dataclasses
import importlib.util
import math
import time

import jax
import jax.numpy as jnp
import pytest

import jaxslide
from jaxslide.core.config import SIZES, VisionConfig
from jaxslide.model.footprint import footprint
from jaxslide.model.vision.encoder import abstract_vision
from jaxslide.ops import backend
from tests.support.programs import CHUNK, Program, Target, cache_of, memory, results_of, tpu

needs_libtpu = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs jax[tpu]")
slow = pytest.mark.slow
V5E_BYTES = 16e9
_TYPES = {"bfloat16": "bf16", "int8": "s8"}


def two_layers(size):
    """Full width, with one local and one global layer."""
    return dataclasses.replace(SIZES[size], layer_types=SIZES[size].layer_types[4:6])


@pytest.fixture
def compile_(request):
    def compile_(program):
        start = time.perf_counter()
        compiled = program.lower().compile()
        m = compiled.memory_analysis()
        print(
            f"\n{request.node.name}: {memory(compiled) / 1e9:.2f} GB, of which temporaries "
            f"{m.temp_size_in_bytes / 1e9:.3f}, code {m.generated_code_size_in_bytes / 1e9:.3f}; "
            f"compiled in {time.perf_counter() - start:.0f} s"
        )
        assert memory(compiled) < V5E_BYTES
        return compiled

    return compile_


def shard_shapes(target, tree):
    leaves = jax.tree.leaves(target.placed(tree))
    return [leaf.update(shape=leaf.sharding.shard_shape(leaf.shape)) for leaf in leaves]


def check_in_place(compiled, target, weights, cache, program="decode"):
    """The cache is aliased, neither it nor a weight is copied or gathered, and no sort is large.

    Prefill may copy a local ring, which is about as large as the chunk that overwrites it.
    """
    buffers = shard_shapes(target, cache)
    total = sum(leaf.size * leaf.dtype.itemsize for leaf in buffers)
    assert compiled.memory_analysis().alias_size_in_bytes >= total

    def outline(array):  # the same in any layout
        return sorted(size for size in array.shape if size > 1)

    exempt = CHUNK + 8 if program == "prefill" else 0
    large = [leaf for leaf in buffers if leaf.ndim == 4 and leaf.shape[2] > exempt]
    large += [leaf for leaf in shard_shapes(target, weights) if leaf.ndim == 2]
    stored = [(_TYPES[leaf.dtype.name], outline(leaf)) for leaf in large]
    for each in results_of(compiled, "copy|transpose"):
        assert each.on_chip or (each.dtype, outline(each)) not in stored
    smallest = min(leaf.size for leaf in jax.tree.leaves(weights) if leaf.ndim == 2)
    for each in results_of(compiled, "all-gather|all-gather-start|all-to-all"):
        is_activation = each.dtype in ("f32", "s32") and math.prod(each.shape) < smallest
        assert is_activation, each
    assert all(math.prod(each.shape) < 2**16 for each in results_of(compiled, "sort"))


@needs_libtpu
@pytest.mark.parametrize(
    ("program", "size", "quantize", "mesh", "rows", "context"),
    [
        ("decode", "4b", None, (1, 1), 1, 131072),
        pytest.param("prefill", "4b", None, (1, 1), 1, 131072, marks=slow),
        pytest.param("decode", "12b", "int8", (1, 1), 1, 32768, marks=slow),
        pytest.param("prefill", "12b", "int8", (1, 1), 1, 32768, marks=slow),
        pytest.param("decode", "27b", None, (1, 8), 4, 131072, marks=slow),
        pytest.param("prefill", "27b", None, (1, 8), 4, 131072, marks=slow),
    ],
    ids=str,
)
def test_generation_fits_as_plan_says(compile_, program, size, quantize, mesh, rows, context):
    target = tpu(shape=mesh)
    model = target.model(SIZES[size], quantize)
    cache = cache_of(model, rows, context)
    compiled = compile_(getattr(target, program)(model, cache))
    check_in_place(compiled, target, model, cache, program)
    planned = footprint(model.replace(mesh=None), rows, context, mesh)
    arguments = compiled.memory_analysis().argument_size_in_bytes
    print(f"Arguments {arguments / 1e9:.3f} GB; {planned}")
    # Prefill makes no logits, so it is not given the last layer's MLP.
    assert planned.weights + planned.cache == pytest.approx(arguments, rel=0.03)
    assert memory(compiled) <= sum(planned) < V5E_BYTES


@needs_libtpu
@pytest.mark.parametrize(
    ("program", "mesh", "rows"),
    [("prefill", (2, 4), 4), ("decode", (2, 4), 4), ("decode", (1, 1), 1)],
    ids=str,
)
def test_int8_weights_and_cache(compile_, program, mesh, rows):
    target = tpu(shape=mesh)
    model = target.model(two_layers("27b"), "int8")
    cache = cache_of(model, rows, 131072, "int8")
    compiled = compile_(getattr(target, program)(model, cache))
    check_in_place(compiled, target, model, cache, program)


@needs_libtpu
@pytest.mark.parametrize("config", [two_layers, pytest.param(SIZES.get, marks=slow)])
def test_4b_with_a_1b_draft(compile_, config):
    target = tpu()
    model, draft = target.model(config("4b")), jaxslide.ModelDraft(target.model(config("1b")))
    cache = cache_of(model, 1, 32768)
    compiled = compile_(target.decode(model, cache, draft))
    check_in_place(compiled, target, model, (cache, cache_of(draft.model, 1, 32768)))


@needs_libtpu
@pytest.mark.parametrize(
    ("config", "attention"),
    [
        (two_layers, "splash"),
        pytest.param(two_layers, "portable", marks=slow),
        pytest.param(SIZES.get, "portable", marks=slow),
    ],
)
def test_lora_on_4b_at_4096_tokens(compile_, config, attention):
    target = tpu()
    compiled = compile_(target.train(target.model(config("4b"), attention=attention), 1, 4096))
    assert ("splash" in compiled.as_text()) == (attention == "splash")


@needs_libtpu
@pytest.mark.parametrize(("topology", "mesh"), [("v5e:2x4", (2, 4)), ("v6e:2x2", (1, 1))], ids=str)
def test_splash_in_prefill(compile_, topology, mesh):
    target = tpu(topology, mesh)
    model = target.model(two_layers("4b"), attention="splash")
    compiled = compile_(target.prefill(model, cache_of(model, mesh[0], 32768)))
    assert "tpu_custom_call" in compiled.as_text()


@needs_libtpu
@slow
def test_4b_with_an_image(compile_):
    target, vision = tpu(), abstract_vision(VisionConfig(), 2560, jnp.dtype("bfloat16"))
    model = target.model(SIZES["4b"], vision=vision)
    compiled = compile_(target.prefill_with_image(model, cache_of(model, 1, 32768)))
    all_scores = 16 * 4096 * 4096 * 4
    assert compiled.memory_analysis().temp_size_in_bytes < all_scores


@pytest.mark.parametrize(("quantize", "mesh"), [(None, (1, 1)), ("int8", (2, 4))], ids=str)
def test_every_program_lowers_for_cuda_without_a_cpu_trick(quantize, mesh):
    target = Target(jax.devices(), mesh)
    tower = VisionConfig(num_hidden_layers=1)
    vision = abstract_vision(tower, 2560, jnp.dtype("bfloat16"))
    model = target.model(two_layers("4b"), quantize, vision=vision)
    cache, small = cache_of(model, 1, 32768, quantize), target.model(two_layers("1b"))
    for program in (
        target.prefill(model, cache),
        target.prefill_with_image(model, cache),
        target.decode(model, cache),
        target.decode(model, cache, jaxslide.LookupDraft()),
        target.decode(model, cache, jaxslide.ModelDraft(small)),
        target.train(model, 2, 4096),
    ):
        text = program.export("cuda").mlir_module()
        assert "stablehlo.dot_general" in text and "cpu.py" not in text and "xi16>" not in text


@pytest.mark.parametrize("mesh", [(1, 1), (2, 4)], ids=str)
def test_cudnn_lowers_for_cuda(mesh, monkeypatch):
    """JAX checks the shapes against cuDNN's limits; only its look at the device is replaced."""
    library = "jax._src.cudnn.fused_attention_stablehlo"
    monkeypatch.setattr(f"{library}.check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(f"{library}.check_compute_capability", lambda wanted: True)
    monkeypatch.setattr(backend, "cudnn_head_limit", lambda: 256)
    target = Target(jax.devices(), mesh)
    model = target.model(two_layers("4b"), attention="cudnn")
    cache = cache_of(model, 2, 32768)

    def mean_logit(model, cache):
        return model(jnp.ones((2, 129), int), cache)[0].mean()

    gradient = Program(jax.jit(jax.grad(mean_logit)), target.placed((model, cache)), {})
    for program in (target.prefill(model, cache), target.train(model, 2, 4096), gradient):
        assert "cudnn$fmha" in program.lower("cuda").as_text()
