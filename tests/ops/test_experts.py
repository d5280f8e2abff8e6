"""The product with a stack of experts, in each back end's form, against one pair at a time."""

import contextlib

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxslide.ops import backend, cpu_kernel
from jaxslide.ops.experts import Stack, project_by_expert, tile_shape
from tests.support.checks import close, long
from tests.support.kernel_sweep import EXPERT_SHAPES, by_hand, stack_of, sweep_experts

COUNT = 6
FLOAT32 = jnp.dtype("float32")
each_form = pytest.mark.parametrize("form", ["kernel", "cpu", "gpu", long("tpu")])


@contextlib.contextmanager
def in_form(form):
    switch, platform = ("1", "cpu") if form == "kernel" else ("0", form)
    with cpu_kernel.enabled(switch), backend.forced_forms(platform):
        yield


def product(x, experts, stack):
    return project_by_expert(x, experts, stack, FLOAT32)


def rows_of(tokens):
    return np.random.default_rng(0).normal(size=(tokens, 1, 64)).astype(np.float32)


def choices(tokens):
    """Random ones, with experts that the stack lacks; the same for all; and the most tiles."""
    random = np.random.default_rng(0).integers(-1, COUNT + 1, (tokens, 2), np.int32)
    same = np.tile(np.int32([COUNT - 1, 2]), (tokens, 1))
    _, rows = tile_shape(2 * tokens, COUNT)
    counts = [1] * (COUNT - 1) + [2 * tokens]  # all but the last begin a tile for one pair
    wasteful = np.repeat(np.arange(COUNT, dtype=np.int32), counts)[: 2 * tokens].reshape(-1, 2)
    return [random, same, wasteful] if rows > 1 else [random, same]


@pytest.mark.colab
@pytest.mark.skipif(not cpu_kernel.compiler(), reason="needs a C++ compiler")
@pytest.mark.parametrize("kind", EXPERT_SHAPES)
def test_the_kernel_at_odd_shapes(kind):
    sweep_experts(kind)


@each_form
@pytest.mark.parametrize("tokens", [1, long(13), 51])  # in tiles of 1, 4 and 16 rows
@pytest.mark.parametrize("kind", [long("float32"), long("bfloat16"), long("int8"), "int4"])
def test_no_pair_is_dropped_whichever_experts_are_chosen(kind, tokens, form):
    stack, values = stack_of(kind, COUNT, 32, 64)
    x = rows_of(tokens).astype(jnp.bfloat16).astype(np.float32)
    with in_form(form):
        for experts in choices(tokens):
            close(product(x, experts, stack), by_hand(x, experts, values), atol=2e-3)


@each_form
def test_a_row_is_the_same_bit_for_bit_beside_any_neighbours(form):
    stack, _ = stack_of("int4", COUNT, 32, 64)
    x = rows_of(51)
    results = []
    with in_form(form):
        for experts, neighbours in zip(choices(51), [1, np.nan, np.inf], strict=True):
            experts[20] = 2, 5
            others = np.where(np.arange(51)[:, None, None] == 20, x, x * np.float32(neighbours))
            results.append(np.array(product(others, experts, stack))[20])
    assert np.isfinite(results).all() and (results == results[0]).all()


@given(st.integers(1, 10**6), st.integers(1, 300))
def test_tiles_hold_the_worst_case_in_less_than_twice_the_rows(pairs, count):
    tiles, rows = tile_shape(pairs, count)
    begun = min(pairs, count)  # by one pair each, after which any further tile takes `rows` more
    assert begun + (pairs - begun) // rows <= tiles and tiles * rows < 2 * pairs


@pytest.mark.parametrize("form", ["kernel", long("gpu")])
@pytest.mark.parametrize("tokens", [long(1), 51])
@pytest.mark.parametrize("kind", ["float32", long("int8"), "int4"])
def test_gradients_are_those_of_a_plain_product(kind, tokens, form):
    stack, _ = stack_of(kind, COUNT, 32, 64)
    experts = choices(tokens)[0]
    is_there = ((experts >= 0) & (experts < COUNT))[..., None]
    cotangent = np.random.default_rng(1).normal(size=(tokens, 2, 32)).astype(np.float32)

    def with_floats(floats):
        return Stack(floats) if stack.scale is None else Stack(stack.weight, floats)

    def plainly(x, experts, stack):
        weight = stack.weight.astype(np.float32)
        if kind == "int4":
            weight = (weight * stack.scale[:, :, None]).reshape(COUNT, 64, 32).mT
        if kind == "int8":
            weight *= stack.scale[..., None]
        return jnp.einsum("ti,tkoi->tko", x[:, 0], weight[experts]) * is_there

    def gradients(function):
        def total(x, floats):
            return (function(x, experts, with_floats(floats)) * cotangent).sum()

        floats = stack.weight if stack.scale is None else stack.scale
        return jax.jit(jax.grad(total, (0, 1)))(rows_of(tokens), floats)

    with in_form(form):
        found = gradients(product)
    for ours, expected in zip(found, gradients(plainly), strict=True):
        precision = 1e-2 if ours.dtype == np.float16 else 1e-4
        close(ours, expected, atol=precision * abs(expected).max())


@pytest.mark.long
@pytest.mark.parametrize("kind", ["float32", "int4"])
def test_vmap_export_and_forward_mode(kind):
    stack, values = stack_of(kind, COUNT, 32, 64)
    x, several = rows_of(13), np.stack(choices(13))
    expected = [by_hand(x, experts, values) for experts in several]
    close(jax.vmap(product, (None, 0, None))(x, several, stack), expected)

    exported = jax.export.export(jax.jit(lambda x: product(x, several[0], stack)))(x)
    assert "@jaxslide_" not in exported.mlir_module()
    close(exported.call(x), expected[0])
    close(jax.jvp(lambda x: product(x, several[0], stack), (2 * x,), (x,))[1], expected[0])
