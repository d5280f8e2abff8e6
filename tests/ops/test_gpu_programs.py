"""The real programs through XLA's real GPU compiler, which needs a `cuda` extra and no GPU.

With `-m "" -n0 -s`, pytest also compiles the slow sizes, and prints the figures.
"""

import jax
import pytest

from jaxslide.bench.footprint import footprint
from jaxslide.core.config import SIZES
from jaxslide.core.machines import DEVICES
from jaxslide.engine.slots import fill_slot
from tests.support import gpus
from tests.support.gpus import default_dtype
from tests.support.hlo import Module
from tests.support.programs import (
    Target,
    cache_of,
    check_slot_programs,
    decoding_case,
    is_pairwise,
    memory,
    three_layers,
    two_layers,
)

pytestmark = [pytest.mark.long, gpus.needs_compiler]
slow = pytest.mark.slow
GRID = [  # card, size (the 27B's heads are 128 wide, the 4B's 256), rows, weights, cache, draft
    ("t4", "4b", 1, "int8", None, "model"),
    ("t4", "27b", 4, None, "int8", "lookup"),
    ("t4", "27b", 32, None, None, None),
    ("l4", "4b", 1, None, None, "lookup"),
    ("l4", "4b", 4, "int8", None, None),
    ("l4", "27b", 32, None, "int8", "model"),
    ("a100", "4b", 1, "int8", "int8", None),
    ("a100", "4b", 4, None, None, "model"),
    ("a100", "27b", 32, "int8", "int8", "lookup"),
    ("h100", "27b", 1, None, "int8", "model"),
    ("h100", "27b", 4, "int8", "int8", None),
    ("h100", "4b", 32, "int8", None, "lookup"),
]


def test_the_grid_is_pairwise():
    assert is_pairwise(GRID, gpus.CARDS)


@pytest.mark.colab
@pytest.mark.filterwarnings("ignore:Error writing persistent compilation cache")
@pytest.mark.parametrize(("card", "quantize"), [("t4", "int8"), ("t4", "int4"), ("l4", "int8")])
def test_colabs_cards_decode_with_no_room_for_a_copy(card, quantize):
    """Without a card, Colab's compiler shows a program's memory, and not its text."""
    target = Target(gpus.devices(card))
    model = target.model(two_layers("4b"), quantize, default_dtype(card))
    cache = cache_of(model, 1, 32_768)
    compiled = target.decode(model, cache).lower().compile(gpus.NO_AUTOTUNING)
    analysis, config = compiled.memory_analysis(), model.config
    assert analysis.alias_size_in_bytes >= cache.nbytes
    smaller = min(config.hidden_size * config.intermediate_size, cache.layers[1].keys.size)
    assert 0 < analysis.temp_size_in_bytes < smaller * model.dtype.itemsize


def test_a_copy_of_the_cache_is_found():
    """The control for the tests below: without a donation, filling a slot has to make one."""
    target = Target(gpus.devices("t4"))
    model = target.model(two_layers("4b"), dtype="float32")
    cache = cache_of(model, 2, 4096)
    program = target.fill_slot(model, cache)._replace(function=jax.jit(fill_slot.__wrapped__))
    assert Module(program.lower().compile().as_text()).copies(target.shards(cache, rank=4))


@pytest.mark.parametrize("case", GRID, ids=str)
def test_decoding_copies_nothing_and_has_no_open_loop(case):
    card, _, rows, quantize, _, draft = case
    target = Target(gpus.devices(card))
    program, models, caches = decoding_case(target, *case[1:], default_dtype(card))
    compiled = program.lower().compile()
    module, analysis = Module(compiled.as_text()), compiled.memory_analysis()
    assert len(module.open_loops()) == (draft == "model")  # the draft's burst
    assert analysis.alias_size_in_bytes >= sum(cache.nbytes for cache in caches)

    copies = module.copies(target.shards(caches, rank=4))
    if card == "t4" and draft:
        # To verify guesses, XLA copies a span of up to half the L2 cache, and reads it there.
        item_bytes = {"s8": 1, "f32": 4}
        copies = [made for _, made in copies if made.size * item_bytes[made.dtype] > 2**21]
    assert not copies

    weights = target.shards(models, rank=2)
    copies = module.copies(weights)
    if card == "t4" and quantize and rows * (5 if draft else 1) > 8:
        # cuBLAS is worth widening for, as long as only one matrix is wide at a time.
        assert all("convert" in module.kinds_in(each) for each, _ in copies)
        assert analysis.temp_size_in_bytes < 1.1 * 4 * max(weight.size for weight in weights)
    else:
        assert not copies


@pytest.mark.parametrize(
    ("card", "rows", "context"),
    [
        ("h100", 1, 131_072),
        pytest.param("h100", 1, 4096, marks=slow),
        pytest.param("h100", 32, 4096, marks=slow),
        pytest.param("a100", 4, 131_072, marks=slow),
        pytest.param("l4", 1, 131_072, marks=slow),
        pytest.param("t4", 1, 4096, marks=slow),
        pytest.param("t4", 1, 131_072, marks=slow),
    ],
)
def test_a_step_of_the_4b_is_few_kernels_at_any_length(card, rows, context):
    target = Target(gpus.devices(card))
    model = target.model(SIZES["4b"], "int8" if card == "t4" else None, default_dtype(card))
    cache = cache_of(model, rows, context)
    compiled = target.decode(model, cache).lower().compile()
    module = Module(compiled.as_text())
    print(f"\n{card}, {rows} x {context}: {module.launches()} kernels in a step")
    assert module.launches() <= 1100 and not module.open_loops()
    assert not module.copies([*target.shards(model, rank=2), *target.shards(cache, rank=4)])


@pytest.mark.parametrize(
    ("card", "rows"),
    [
        ("t4", 1),
        ("h100", 3),
        *(pytest.param(card, rows, marks=slow) for card in gpus.CARDS for rows in (2, 8, 32)),
    ],
)
def test_decoding_widens_no_int4_matrix(card, rows):
    target = Target(gpus.devices(card))
    model = target.model(two_layers("12b"), "int4", default_dtype(card))
    module = Module(target.decode(model, cache_of(model, rows, 512)).lower().compile().as_text())
    weights = target.shards(model, rank=3)
    assert len(list(module.reading(weights))) >= 2 * 3 and not module.copies(weights)


@pytest.mark.parametrize(
    ("program", "config"),
    [
        ("prefill", two_layers),
        pytest.param("prefill", SIZES.get, marks=slow),
        pytest.param("decode", SIZES.get, marks=slow),
    ],
)
def test_the_12b_in_int4_fits_a_t4(program, config):
    target = Target(gpus.devices("t4"))
    model = target.model(config("12b"), "int4", "float32")
    compiled = getattr(target, program)(model, cache_of(model, 1, 8192)).lower().compile()
    planned = footprint(model, 1, 8192, (1, 1), on_gpu=True)
    print(f"\n{program}: {memory(compiled) / 1e9:.2f} GB; {planned}")
    assert memory(compiled) <= sum(planned) < 0.75 * DEVICES["t4"].gigabytes * 1e9
    made = Module(compiled.as_text()).results("fusion", "copy", "transpose")
    assert not [each for each in made if each.dtype == "s4"]


@pytest.mark.parametrize("card", ["h100", pytest.param("t4", marks=slow)])
def test_prefill_waits_once_more_for_each_doubling_of_the_context(card):
    target = Target(gpus.devices(card))
    model = target.model(three_layers("4b"), dtype=default_dtype(card))

    def waits(context):
        """At most one for each branch. A loop of fixed length has none."""
        program = target.prefill(model, cache_of(model, 1, context))
        module = Module(program.lower().compile().as_text())
        assert not module.open_loops()
        return module.total(lambda each: each.kind == "conditional")

    short, middle, long = map(waits, (8192, 32_768, 131_072))
    print(f"\n{card}: {short}, {middle} and {long} waits in a chunk for each global layer")
    assert 0 < long - middle <= middle - short


@pytest.mark.parametrize(("card", "quantize"), [("t4", "int8"), ("h100", None)], ids=str)
def test_the_engines_programs_copy_no_more_than_a_row(card, quantize):
    target = Target(gpus.devices(card))
    model = target.model(two_layers("4b"), quantize, default_dtype(card))
    cache = cache_of(model, 8, 4096, quantize)
    check_slot_programs(target, model, cache)
    controls = {"top_logprobs": 1} if quantize else {}
    module = Module(target.decode_in_slots(model, cache, **controls).lower().compile().as_text())
    assert not module.open_loops() and not module.copies(target.shards(cache, rank=4))
