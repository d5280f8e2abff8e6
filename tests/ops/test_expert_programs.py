"""The 26B-A4B's real programs: what they read, multiply and hold.

With `-m "" -n0 -s`, pytest also compiles the slow cases, and prints the figures.
"""

import math

import jax
import jax.numpy as jnp
import pytest

from jaxslide import Config
from jaxslide.bench.footprint import footprint, weights_read
from jaxslide.core.config import GLOBAL, LOCAL, layer_configs
from jaxslide.core.machines import DEVICES
from jaxslide.model.layers import Experts
from jaxslide.ops import backend, cpu_kernel
from tests.support import gpus
from tests.support.checks import long
from tests.support.compilations import traced_apart
from tests.support.hlo import Module
from tests.support.programs import Target, cache_of, has_cpu_trick, memory

pytestmark = pytest.mark.filterwarnings("ignore:Error .* persistent compilation cache")
FULL = Config.preset("26b")
SHALLOW = FULL.replace(layer_types=(LOCAL, GLOBAL))
MATRIX = 2816 * 704  # an expert has three times so many values
slow = pytest.mark.slow


def mix(model, tokens):
    """One layer's experts as a function, with its arguments for so many tokens."""
    module = Experts(layer_configs(FULL)[0], model.dtype, model.mesh)
    x = jax.ShapeDtypeStruct((1, tokens, FULL.hidden_size), jnp.float32)
    chosen = [jax.ShapeDtypeStruct((1, tokens, 8), dtype) for dtype in (jnp.int32, jnp.float32)]
    params = {"layers_0": {"experts": model.params["layers_0"]["experts"]}}

    def apply(params, x, experts, shares):
        return module.apply({"params": params["layers_0"]["experts"]}, x, experts, shares)

    return apply, params, x, *chosen


def multiplications(jaxpr):
    """Those of all matrix products, through the dearest branches and every trip of each loop."""
    total = 0
    for equation in jaxpr.eqns:
        assert equation.primitive.name != "while"
        if equation.primitive.name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            inner = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
            total += equation.outvars[0].aval.size * inner
        inside = map(multiplications, jax.extend.core.jaxprs_in_params(equation.params))
        total += max(inside, default=0) * equation.params.get("length", 1)
    return total


@pytest.mark.parametrize(
    ("forms", "tokens"),  # in one call, and in the chunks of each platform's prefill
    [("gpu", 2048), long("gpu", 1024), long("tpu", 1024), long("cpu", 2048), long("cpu", 256)],
)
def test_prefill_multiplies_less_than_twice_the_ideal_whatever_is_chosen(forms, tokens):
    apply, *arguments = mix(Target(jax.devices()).model(SHALLOW, "int4"), tokens)
    with backend.forced_forms(forms), cpu_kernel.enabled("0"):
        ratio = multiplications(jax.make_jaxpr(apply)(*arguments).jaxpr) / (tokens * 8 * 3 * MATRIX)
    print(f"\n{ratio:.3f} times the ideal")
    assert 1 <= ratio < 2


def stacks(target, model, part="weight"):
    """One device's share of a layer's two stacks, or of their scales."""
    modules = target.placed(model).params["layers_0"]["experts"].values()
    arrays = [module[part] for module in modules if part in module]
    return [each.update(shape=each.sharding.shard_shape(each.shape)) for each in arrays]


def made_from(module, arrays):
    """The results of each kernel that reads one of the `arrays`."""
    return [result for kernel, _ in module.reading(arrays) for result in kernel.results]


@pytest.mark.long
@pytest.mark.parametrize("kernel", ["1", "0"], ids=["kernel", "xla"])
@pytest.mark.parametrize(
    ("dtype", "quantize"),
    [("float32", None), ("bfloat16", None), ("float32", "int8"), ("float32", "int4")],
)
def test_a_cpu_decodes_with_one_expert_at_a_time(dtype, quantize, kernel):
    target = Target(jax.devices())
    model = target.model(FULL.replace(layer_types=(GLOBAL,), vocab_size=256), quantize, dtype)
    with cpu_kernel.enabled(kernel):
        compiled = target.decode(model, cache_of(model, 1, 512)).lower().compile()
    made = made_from(Module(compiled.as_text()), stacks(target, model))
    has_kernel = kernel == "1" and cpu_kernel.compiler()
    assert max(each.size for each in made) == (8 * 2816 if has_kernel else 2 * MATRIX)


@pytest.mark.long
@pytest.mark.parametrize("name", ["prefill", "decode", "train"])
def test_a_mesh_never_gathers_a_stack(name):
    target = Target(jax.devices(), (2, 4))
    model = target.model(SHALLOW.replace(vocab_size=256), "int4", "float32")
    shapes = (2, 64) if name == "train" else (cache_of(model, 2, 2048),)
    module = Module(getattr(target, name)(model, *shapes).lower().compile().as_text())
    own = stacks(target, model)
    assert {len(each) for each in own} == {32}
    assert max(each.size for each in made_from(module, own)) == 2 * MATRIX


@gpus.needs_compiler
@pytest.mark.long
@pytest.mark.parametrize(
    ("card", "quantize", "rows"),
    [
        ("l4", "int4", 1),
        pytest.param("h100", None, 1, marks=slow),
        pytest.param("a100", "int8", 64, marks=slow),
        pytest.param("t4", "int4", 4, marks=slow),
    ],
)
def test_a_gpu_decodes_with_the_chosen_experts_where_they_lie(card, quantize, rows):
    target = Target(gpus.devices(card))
    model = target.model(SHALLOW, quantize, gpus.default_dtype(card))
    compiled = target.decode(model, cache_of(model, rows, 4096)).lower().compile(gpus.NO_AUTOTUNING)
    module = Module(compiled.as_text())
    assert not module.open_loops()
    kernels = [kernel for kernel, _ in module.reading(stacks(target, model))]
    assert len(kernels) == 4
    for kernel in kernels:
        assert {"gather", "reduce"} <= module.kinds_in(kernel)
    if rows > 1:
        return
    # Beside the active weights, only the chosen experts' scales are written and read again.
    gathered = made_from(module, stacks(target, model, "scale"))
    in_a_layer = sum(each.size for each in gathered if each.dtype == "f16") // 2
    extra = 2 * in_a_layer * jnp.float16.dtype.itemsize
    at_full_depth = target.model(FULL, quantize, gpus.default_dtype(card))
    ratio = 1 + extra * FULL.num_hidden_layers / weights_read(at_full_depth, 1)
    print(f"\n{ratio:.3f} times the active weights")
    assert ratio < 1.3


@gpus.needs_compiler
@pytest.mark.long
@pytest.mark.parametrize("quantize", ["int4", pytest.param(None, marks=slow)])
def test_a_gpu_never_widens_a_stack_or_waits_for_the_host_forwards_or_backwards(quantize):
    target = Target(gpus.devices("l4"))
    model = target.model(SHALLOW, quantize)
    apply, *arguments = mix(model, backend.ACCELERATOR_CHUNK)

    def both_passes(params, x, experts, shares):
        y, pull_back = jax.vjp(lambda x: apply(params, x, experts, shares), x)
        return pull_back(y)

    compiled = target.call(both_passes, *arguments).lower().compile(gpus.NO_AUTOTUNING)
    module = Module(compiled.as_text())
    control = [
        each for each, _ in module.walk(module.entry) if each.kind in ("while", "conditional")
    ]
    assert [(each.kind, module.trip_count(each)) for each in control] == [("while", 254)] * 4
    assert max(each.size for each in made_from(module, stacks(target, model))) <= 2 * MATRIX


@gpus.needs_compiler
@slow
@pytest.mark.parametrize("program", ["prefill", "decode"])
def test_in_int4_at_32k_it_fits_an_l4_and_plan_agrees(program):
    target = Target(gpus.devices("l4"))
    model = target.model(FULL, "int4")
    program = getattr(target, program)(model, cache_of(model, 1, 32_768))
    compiled = program.lower().compile(gpus.NO_AUTOTUNING)
    # The weights that prefill does not use are on the device too.
    unused = program.argument_bytes() - compiled.memory_analysis().argument_size_in_bytes
    needed = memory(compiled) + unused
    planned = sum(footprint(model, 1, 32_768, (1, 1), on_gpu=True))
    print(f"\n{needed / 1e9:.2f} GB compiled, and {planned / 1e9:.2f} GB planned")
    assert 0.85 * planned < needed <= planned < 0.75 * DEVICES["l4"].gigabytes * 1e9


@pytest.mark.long
@pytest.mark.parametrize(("quantize", "mesh"), [(None, (2, 4)), ("int8", (1, 4)), ("int4", (1, 1))])
def test_every_program_lowers_for_a_tpu(quantize, mesh):
    target = Target(jax.devices(), mesh)
    model = target.model(SHALLOW, quantize)
    cache = cache_of(model, 2, 32_768)
    programs = [target.prefill(model, cache), target.decode(model, cache)]
    for program in (*programs, target.train(model, 2, 2048)):
        with traced_apart(__name__):  # a shared trace names the file that first needed it
            text = program.lower("tpu").as_text(debug_info=True)
        assert "stablehlo.dot_general" in text and not has_cpu_trick(text)
        assert "callback" not in text
