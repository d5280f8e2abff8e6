"""The real programs through the real TPU compiler, which needs `jax[tpu]` and no TPU.

With `-m "" -n0 -s`, pytest also compiles the slow sizes, and prints the figures.
"""

import importlib.util
import math
import time

import jax
import jax.numpy as jnp
import pytest

import jaxslide
from jaxslide.bench.footprint import footprint
from jaxslide.core.config import SIZES, VisionConfig
from jaxslide.core.machines import DEVICES
from jaxslide.model.vision import abstract_vision
from tests.support.hlo import Module
from tests.support.programs import (
    CHUNK,
    cache_of,
    check_slot_programs,
    decoding_case,
    is_pairwise,
    memory,
    three_layers,
    tpu,
    two_layers,
)

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs jax[tpu]"),
]
slow = pytest.mark.slow
V5E_BYTES = 16e9
V5E_FLOPS_PER_CYCLE = 197e12 / 1.5e9
TOPOLOGIES = {"v5e": "v5e:2x4", "v6e": "v6e:2x2"}
GRID = [  # chip, size (the 27B's heads are 128 wide, the 4B's 256), rows, weights, cache, draft
    ("v5e", "4b", 1, "int8", None, "model"),
    ("v5e", "27b", 1, None, None, "lookup"),
    ("v5e", "27b", 4, None, None, "model"),
    ("v5e", "27b", 4, "int8", "int8", None),
    ("v5e", "27b", 32, "int8", None, "lookup"),
    ("v6e", "4b", 1, None, "int8", None),
    ("v6e", "4b", 4, None, "int8", "lookup"),
    ("v6e", "27b", 32, None, None, None),
    ("v6e", "4b", 32, "int8", "int8", "model"),
]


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


def check_in_place(compiled, target, models, caches, program="decode", written_back=0):
    """The cache is aliased, neither it nor a weight is copied or gathered, and no sort is long.

    Prefill may copy a local ring, which is about as large as the chunk that overwrites it. And the
    compiler may update a buffer in on-chip memory and write it back: in prefill any that fits, and
    in decoding one of up to `written_back` elements.
    """
    module = Module(compiled.as_text())
    weights, buffers = target.shards(models, rank=2), target.shards(caches, rank=4)
    total = sum(leaf.size * leaf.dtype.itemsize for leaf in buffers)
    assert compiled.memory_analysis().alias_size_in_bytes >= total
    smallest = min(leaf.size for leaf in jax.tree.leaves(models) if leaf.ndim == 2)
    slots, longest_sort = 128, 2**13
    if program == "prefill":
        buffers = [leaf for leaf in buffers if leaf.shape[2] > CHUNK + 8]
        weights = [leaf for leaf in weights if CHUNK not in leaf.shape]  # or activations match it
        slots, written_back, longest_sort = CHUNK + 1, math.inf, 2**15  # a scatter sorts its places
    for each, copy in module.copies([*weights, *buffers], slots):
        assert module.is_write_back(each) and copy.size <= written_back, each
    for each in module.results("all-gather", "all-gather-start", "all-to-all"):
        is_activation = each.dtype in ("f32", "s32") and each.size < smallest
        assert is_activation, each
    assert all(max(each.shape) <= longest_sort for each in module.results("sort"))


def test_the_grid_is_pairwise():
    assert is_pairwise(GRID, TOPOLOGIES)


@pytest.mark.parametrize("case", GRID, ids=str)
def test_decoding_copies_nothing(compile_, case):
    target = tpu(TOPOLOGIES[case[0]])
    program, models, caches = decoding_case(target, *case[1:])
    check_in_place(compile_(program), target, models, caches)


@pytest.mark.parametrize("config", [two_layers, pytest.param(SIZES.get, marks=slow)])
def test_32_rows_take_hardly_more_operations_than_4(compile_, config):
    target = tpu()
    model = target.model(config("4b"))
    programs = (target.decode(model, cache_of(model, rows, 2048)) for rows in (4, 32))
    few, many = (Module(compile_(program).as_text()).launches() for program in programs)
    print(f"Operations in a step: {few} for 4 rows, {many} for 32")
    assert many <= 1.5 * few


@pytest.mark.parametrize(("chip", "quantize"), [("v5e", None), ("v6e", "int8")], ids=str)
def test_one_row_uses_the_matrix_unit(compile_, chip, quantize):
    target = tpu(TOPOLOGIES[chip])
    model = target.model(two_layers("4b"), quantize)
    module = Module(compile_(target.decode(model, cache_of(model, 1, 4096))).as_text())
    readers = module.reading(target.shards(model, rank=2))
    assert sum("convolution" in module.kinds_in(each) for each, _ in readers) == 2 * 7 + 1


@pytest.mark.parametrize(
    ("size", "rows", "quantize", "context"),
    [
        ("4b", 1, "int8", 131_072),
        pytest.param("4b", 4, None, 100_001, marks=slow),
        ("27b", 1, None, 131_072),
    ],
    ids=str,
)
def test_prefill_keeps_the_matrix_unit_busy(compile_, size, rows, quantize, context):
    target = tpu()
    model = target.model(three_layers(size))
    cache = cache_of(model, rows, context, quantize)
    compiled = compile_(target.prefill(model, cache))
    check_in_place(compiled, target, model, cache, "prefill")

    module = Module(compiled.as_text())
    (loop,) = module.open_loops()  # over the global layer's blocks
    block = loop.detail(r"body=%([\w.-]+)")
    launched = (each for each, _ in module.walk(block) if each.is_launched)
    scores = max(result.size for each in launched for result in each.results)
    ideal = 4 * scores * model.config.head_dim / V5E_FLOPS_PER_CYCLE
    share = ideal / module.total(lambda each: each.cycles, block)
    print(f"Global attention is modelled at {share:.0%} of the peak")
    assert 0.4 <= share < 1


@pytest.mark.parametrize(
    ("chip", "mesh", "size", "rows", "quantize", "program"),
    [
        pytest.param("v5e", (1, 1), "4b", 32, None, "decode", marks=slow),
        ("v5e", (2, 4), "4b", 2, "int8", "verify"),
        ("v5e", (1, 1), "27b", 1, "int8", "prefill"),
        ("v6e", (1, 1), "27b", 1, "int8", "decode"),
        pytest.param("v6e", (1, 1), "1b", 4, None, "verify", marks=slow),
        ("v6e", (1, 4), "4b", 1, None, "prefill"),
    ],
    ids=str,
)
def test_the_ragged_kernel(compile_, chip, mesh, size, rows, quantize, program):
    target = tpu(TOPOLOGIES[chip], mesh)
    model = target.model(three_layers(size), attention="ragged")
    cache = cache_of(model, rows, 20_001, quantize)
    draft = jaxslide.LookupDraft() if program == "verify" else None
    compiled = compile_(
        target.prefill(model, cache) if program == "prefill" else target.decode(model, cache, draft)
    )
    assert "tpu_custom_call" in compiled.as_text()
    assert not Module(compiled.as_text()).open_loops()
    check_in_place(compiled, target, model, cache, program, written_back=2**20)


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
    a_local_ring = min(leaf.size for leaf in target.shards(cache, rank=4))
    check_in_place(compiled, target, model, cache, program, a_local_ring if target.mesh else 0)
    planned = footprint(model.replace(mesh=None), rows, context, mesh)
    arguments = compiled.memory_analysis().argument_size_in_bytes
    print(f"Arguments {arguments / 1e9:.3f} GB; {planned}")
    # Prefill makes no logits, so it is not given the last layer's MLP.
    assert planned.weights + planned.cache == pytest.approx(arguments, rel=0.03)
    assert memory(compiled) <= sum(planned) < V5E_BYTES


@slow
@pytest.mark.parametrize("program", ["prefill", "decode"])
@pytest.mark.parametrize(("chip", "size"), [("v5e", "12b"), ("v6e", "27b")])
def test_int4_with_32k_tokens_fits_one_chip(chip, size, program):
    target = tpu(TOPOLOGIES[chip])
    model = target.model(SIZES[size], "int4")
    compiled = getattr(target, program)(model, cache_of(model, 1, 32768)).lower().compile()
    planned = footprint(model, 1, 32768, (1, 1))
    print(f"\n{program}: {memory(compiled) / 1e9:.2f} GB; {planned}")
    assert memory(compiled) <= sum(planned) < DEVICES[chip].gigabytes * 1e9
    if program == "decode":
        assert not Module(compiled.as_text()).copies(target.shards(model, rank=3))


@pytest.mark.parametrize("program", ["prefill", "decode"])
def test_int8_weights_and_cache_on_a_mesh(compile_, program):
    target = tpu(shape=(2, 4))
    model = target.model(two_layers("27b"), "int8")
    cache = cache_of(model, 4, 131072, "int8")
    compiled = compile_(getattr(target, program)(model, cache))
    check_in_place(compiled, target, model, cache, program)


@slow
def test_4b_with_a_1b_draft(compile_):
    target = tpu()
    model, draft = target.model(SIZES["4b"]), jaxslide.ModelDraft(target.model(SIZES["1b"]))
    cache = cache_of(model, 1, 32768)
    compiled = compile_(target.decode(model, cache, draft))
    check_in_place(compiled, target, (model, draft.model), (cache, cache_of(draft.model, 1, 32768)))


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


@pytest.mark.parametrize(("topology", "mesh"), [("v5e:2x4", (2, 4)), ("v6e:2x2", (1, 1))], ids=str)
def test_splash_in_prefill(compile_, topology, mesh):
    target = tpu(topology, mesh)
    model = target.model(two_layers("4b"), attention="splash")
    compiled = compile_(target.prefill(model, cache_of(model, mesh[0], 32768)))
    assert "tpu_custom_call" in compiled.as_text()


@slow
def test_4b_with_an_image(compile_):
    target, vision = tpu(), abstract_vision(VisionConfig(), 2560, jnp.dtype("bfloat16"))
    model = target.model(SIZES["4b"], vision=vision)
    compiled = compile_(target.prefill_with_image(model, cache_of(model, 1, 32768)))
    all_scores = 16 * 4096 * 4096 * 4
    assert compiled.memory_analysis().temp_size_in_bytes < all_scores


@pytest.mark.parametrize(("mesh", "quantize"), [((1, 1), "int8"), ((2, 4), None)], ids=str)
def test_the_engines_programs_copy_no_more_than_a_row(compile_, mesh, quantize):
    target = tpu(shape=mesh)
    model = target.model(two_layers("4b"), quantize)
    cache = cache_of(model, 8, 4096, quantize)
    check_slot_programs(target, model, cache)
    controls = {"top_logprobs": 1} if quantize else {}
    module = Module(compile_(target.decode_in_slots(model, cache, **controls)).as_text())
    assert not module.copies(target.shards(cache, rank=4))
