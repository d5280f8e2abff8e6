"""Gemma 4's real programs, compiled for GPUs and lowered for a TPU, under Gemma 3's rules.

With `-m "" -n0 -s`, pytest also compiles the slow cases, and prints the figures.
"""

import itertools

import jax
import pytest

import jaxslide
from jaxslide import Config
from jaxslide.bench.footprint import abstract_state, footprint, training_footprint
from jaxslide.core.config import GLOBAL, LOCAL, shares_keys
from jaxslide.core.machines import DEVICES
from tests.support import gpus
from tests.support.hlo import Module
from tests.support.programs import Target, cache_of, has_cpu_trick, memory

pytestmark = [
    pytest.mark.long,
    pytest.mark.filterwarnings("ignore:Error writing persistent compilation cache"),
]
SIZES = ["e2b", "e4b", "gemma-4-12b", "31b"]
PRECISIONS = [None, "int8", "int4"]
EVERY_TIME = [  # card, size, weights, rows, cache, draft
    ("t4", "e2b", "int8", 1, None, None),
    ("t4", "gemma-4-12b", "int4", 1, None, None),
    ("h100", "e4b", "int4", 1, None, None),
    ("h100", "31b", "int8", 1, None, None),
    ("a100", "gemma-4-12b", None, 32, "int8", "lookup"),
]
OTHERS = [
    *(
        (*case, 1, None, None)
        for case in itertools.product(["t4", "h100"], SIZES, PRECISIONS)
        if (*case, 1, None, None) not in EVERY_TIME
    ),
    ("t4", "e2b", None, 4, "int8", None),
    ("l4", "e2b", "int4", 4, None, "lookup"),
    ("a100", "e4b", "int8", 32, None, None),
    ("h100", "e4b", None, 3, "int8", "lookup"),
]


def shallow(size):
    """Full width, with one layer of each kind that the size has."""
    config = Config.preset(size)
    sharing = (LOCAL, GLOBAL) if shares_keys(config) else ()
    return config.replace(layer_types=(LOCAL, GLOBAL, *sharing), num_kv_shared_layers=len(sharing))


@gpus.needs_compiler
@pytest.mark.parametrize(
    "case", [*EVERY_TIME, *(pytest.param(case, marks=pytest.mark.slow) for case in OTHERS)], ids=str
)
def test_decoding_copies_nothing_and_has_no_open_loop(case):
    card, size, quantize, rows, quantize_cache, draft = case
    target = Target(gpus.devices(card))
    model = target.model(shallow(size), quantize, gpus.default_dtype(card))
    cache = cache_of(model, rows, 4096 if rows > 4 else 32_768, quantize_cache)
    compiled = target.decode(model, cache, draft and jaxslide.LookupDraft()).lower().compile()
    module = Module(compiled.as_text())
    assert not module.open_loops()
    assert compiled.memory_analysis().alias_size_in_bytes >= cache.nbytes
    copies = module.copies(target.shards(cache, rank=4))
    if card == "t4":
        # For eight queries to a KV head, as for Gemma 3's guesses, XLA copies a span of up to half
        # the L2 cache, and reads it there.
        item_bytes = {"s8": 1, "f32": 4}
        copies = [made for _, made in copies if made.size * item_bytes[made.dtype] > 2**21]
    assert not copies
    weights = [*target.shards(model, rank=2), *target.shards(model, rank=3)]
    assert not module.copies(weights)


@gpus.needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize("name", ["prefill", "decode"])
@pytest.mark.parametrize(
    ("card", "size", "quantize"),
    [("t4", "e2b", "int8"), ("t4", "gemma-4-12b", "int4"), ("h100", "31b", "int8")],
)
def test_generating_at_32k_fits_and_plan_agrees(card, size, quantize, name):
    target = Target(gpus.devices(card))
    model = target.model(Config.preset(size), quantize, gpus.default_dtype(card))
    program = getattr(target, name)(model, cache_of(model, 1, 32_768))
    compiled = program.lower().compile(gpus.NO_AUTOTUNING)
    # The weights that prefill does not use are on the device too.
    unused = program.argument_bytes() - compiled.memory_analysis().argument_size_in_bytes
    needed = memory(compiled) + unused
    planned = sum(footprint(model, 1, 32_768, (1, 1), on_gpu=True))
    print(f"\n{needed / 1e9:.2f} GB compiled, and {planned / 1e9:.2f} GB planned")
    assert needed <= planned < 0.75 * DEVICES[card].gigabytes * 1e9
    assert name == "decode" or needed > 0.85 * planned  # a plan is for the larger of the two


@gpus.needs_compiler
@pytest.mark.slow
def test_lora_on_e2b_fits_a_t4_and_plan_agrees():
    target = Target(gpus.devices("t4"))
    model = target.model(Config.preset("e2b"), "int8", "float32")
    needed = memory(target.train(model, 1, 2048).lower().compile(gpus.NO_AUTOTUNING))
    planned = sum(training_footprint(abstract_state(model, 8), 1, 2048, 1, (1, 1)))
    print(f"\n{needed / 1e9:.2f} GB compiled, and {planned / 1e9:.2f} GB planned")
    assert planned == pytest.approx(needed, rel=0.15)
    assert max(planned, needed) < 0.75 * DEVICES["t4"].gigabytes * 1e9


@pytest.mark.parametrize("quantize", PRECISIONS)
@pytest.mark.parametrize(("size", "mesh"), list(zip(SIZES, [(1, 1), (2, 4)] * 2, strict=True)))
def test_every_program_lowers_for_a_tpu(size, mesh, quantize):
    target = Target(jax.devices(), mesh)
    model = target.model(shallow(size), quantize)
    cache = cache_of(model, 2, 32_768)
    programs = [target.prefill(model, cache), target.decode(model, cache)]
    for program in (*programs, target.train(model, 2, 2048)):
        text = program.lower("tpu").as_text(debug_info=True)
        assert "stablehlo.dot_general" in text and not has_cpu_trick(text)
        assert "callback" not in text


@pytest.mark.parametrize("size", ["e2b", "31b"])
def test_the_pallas_kernels_lower_for_heads_of_two_widths(size):
    target = Target(jax.devices())
    ragged, splash = (target.model(shallow(size), attention=name) for name in ("ragged", "splash"))
    cache = cache_of(ragged, 2, 32_768)
    for program in (target.decode(ragged, cache), target.train(splash, 2, 4096)):
        assert "tpu_custom_call" in program.lower("tpu").as_text()


@pytest.mark.parametrize("mesh", [(1, 1), (1, 4)], ids=str)
@pytest.mark.parametrize(("dtype", "quantize"), [("bfloat16", None), ("float32", "int8")])
@pytest.mark.parametrize("name", ["prefill", "decode", "train"])
def test_a_cpu_never_copies_or_gathers_the_per_layer_table(name, dtype, quantize, mesh):
    target = Target(jax.devices(), mesh)
    # With a wide table and a narrow model, no other array is nearly as large.
    config = shallow("e2b").replace(hidden_size=64, intermediate_size=64, vocab_size=65_536)
    model = target.model(config, quantize, dtype)
    shapes = (1, 64) if name == "train" else (cache_of(model, 1, 512),)
    program = getattr(target, name)(model, *shapes)
    if name == "prefill":
        program = program._replace(settings={"chunk": 64})
    compiled = program.lower().compile()
    table = target.placed(model).params["embed_tokens_per_layer"]["weight"]
    rows, columns = table.sharding.shard_shape(table.shape)
    assert rows == 65_536 // mesh[1]
    made = Module(compiled.as_text()).results("fusion", "copy", "convert", "all-gather")
    assert not [
        each for each in made if each.shape[-1:] == (columns,) and each.size > 256 * columns
    ]
