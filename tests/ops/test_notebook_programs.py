"""What the notebooks run on the 4B, and `plan --train`, against the compilers' own count of memory.

With `-m "" -n0 -s`, pytest also compiles the slow sizes, and prints the figures.
"""

import importlib.util

import jax
import pytest

from jaxslide import Config
from jaxslide.bench.footprint import abstract_state, training_footprint
from jaxslide.core.config import interleave
from jaxslide.core.machines import DEVICES
from tests.support import gpus, notebook_programs
from tests.support.notebook_programs import PROGRAMS
from tests.support.programs import Target, cache_of, memory, tpu

pytestmark = [
    pytest.mark.long,
    pytest.mark.filterwarnings("ignore:Error writing persistent compilation cache"),
]
FULL = Config.preset("4b")
each_program = pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)


def shallow(depth, config=FULL):
    """Local and global layers in turn. The published models have fewer of the larger kind."""
    return config.replace(layer_types=interleave(depth, 2))


def on_card(card, program, config, quantize):
    target = Target(gpus.devices(card))
    model = target.model(config, quantize, gpus.default_dtype(card))
    return program(target, model).lower().compile(gpus.NO_AUTOTUNING), model


def temporaries(compiled):
    return compiled.memory_analysis().temp_size_in_bytes


def beside(program, model):
    """The arrays that are held while a program runs, and are not among its own."""
    row = cache_of(model, 1, 4096).nbytes
    held = {
        "engine": 6 * row,  # four snapshots, an empty row and a prefill's
        "rollouts": 2 * row,  # notebook 4's earlier cells: a cache, and attention's maps
        "lora": cache_of(model, 20, 192).nbytes,  # that of the engine which evaluates
        "grpo": cache_of(model, 16, 512).nbytes,  # that of the rollouts
    }
    return held.get(program.__name__, 0)


def check_fit(device, program, quantize, needed):
    share = 0.75 if DEVICES[device].platform == "gpu" else 1
    print(f"\n{device}, {quantize}, {program.__name__}: {needed / 1e9:.2f} GB")
    assert needed <= 0.9 * share * DEVICES[device].gigabytes * 1e9


@gpus.needs_compiler
@pytest.mark.colab
def test_a_layer_adds_only_its_input_to_trainings_temporaries():
    """With rows so long that attention is a loop, and a head too small to hide the layers."""

    def train(target, model):
        return target.train(model, 2, 1024)

    narrow_head = FULL.replace(vocab_size=1024)
    two, six = (on_card("t4", train, shallow(depth, narrow_head), "int8") for depth in (2, 6))
    one_input = 2 * 1024 * FULL.hidden_size * 4
    assert (temporaries(six[0]) - temporaries(two[0])) / 4 < 1.25 * one_input
    for compiled, model in (two, six):
        planned = training_footprint(abstract_state(model, 8), 2, 1024, 1, (1, 1))
        assert sum(planned) == pytest.approx(memory(compiled), rel=0.15)


@gpus.needs_compiler
@pytest.mark.slow
@each_program
def test_the_4b_fits_a_t4(program):
    compiled, model = on_card("t4", program, FULL, "int8")
    check_fit("t4", program, "int8", memory(compiled) + beside(program, model))
    # The head may be widened, for 2.7 GB, and beside it at most two layers.
    assert temporaries(compiled) < 4 * FULL.vocab_size * FULL.hidden_size + 1e9


@gpus.needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize(("card", "quantize"), [("l4", None), ("l4", "int4"), ("t4", "int4")])
@each_program
def test_the_4b_fits_by_two_depths(program, card, quantize):
    """The arguments are those of the full depth, and the temporaries are extrapolated."""
    (two, _), (four, model) = (on_card(card, program, shallow(n), quantize) for n in (2, 4))
    per_layer = max(temporaries(four) - temporaries(two), 0) / 2
    target = Target(jax.devices("cpu"))
    model = target.model(FULL, quantize, model.dtype)
    needed = program(target, model).argument_bytes() + beside(program, model)
    needed += memory(four) - four.memory_analysis().argument_size_in_bytes + 30 * per_layer
    check_fit(card, program, quantize, needed)
    assert per_layer < 2 * FULL.hidden_size * FULL.intermediate_size or not quantize


@gpus.needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "size", "quantize", "rows", "length", "rank", "microbatches"),
    [
        ("t4", "4b", "int8", 8, 64, 8, 1),
        ("t4", "4b", "int8", 4, 1024, 8, 1),
        ("t4", "4b", "int4", 1, 8192, 8, 1),
        ("t4", "1b", None, 4, 1024, 8, 1),
        ("t4", "270m", None, 8, 1024, 0, 4),
        ("l4", "4b", "int8", 4, 1024, 8, 1),
        ("l4", "1b", None, 4, 1024, 0, 1),
    ],
)
def test_plan_agrees_about_training(card, size, quantize, rows, length, rank, microbatches):
    def train(target, model):
        return target.train(model, rows, length, rank, microbatches)

    compiled, model = on_card(card, train, Config.preset(size), quantize)
    planned = training_footprint(abstract_state(model, rank), rows, length, microbatches, (1, 1))
    print(f"\n{memory(compiled) / 1e9:.2f} GB compiled, and {sum(planned) / 1e9:.2f} GB planned")
    assert sum(planned) == pytest.approx(memory(compiled), rel=0.15)


@pytest.mark.colab
@each_program
def test_each_lowers_for_a_tpu(program):
    target = Target(jax.devices("cpu"))
    assert "dot_general" in program(target, target.model(shallow(2))).lower("tpu").as_text()


@pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs the tpu extra")
@pytest.mark.slow
@each_program
def test_the_4b_fits_a_v5e(program):
    """Notebook 2 computes in float32, for which "auto" chooses int8."""
    target, is_float32 = tpu(), program is notebook_programs.draft
    model = target.model(FULL, "int8", "float32") if is_float32 else target.model(FULL)
    needed = memory(program(target, model).lower().compile()) + beside(program, model)
    check_fit("v5e", program, model.quantize, needed)
