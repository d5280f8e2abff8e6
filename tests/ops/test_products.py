from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxslide.ops import backend, cpu, cpu_kernel, products, sampling
from tests.support.checks import close, same_tree


@pytest.fixture(params=["0", "1"], ids=["xla", "kernel"])
def with_and_without_the_kernel(request):
    with cpu_kernel.enabled(request.param):
        yield


@pytest.mark.usefixtures("with_and_without_the_kernel")
@pytest.mark.parametrize("num_rows", [1, 2, 5, 8, 9, 40, 129])
@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
def test_every_form_of_the_product_and_its_gradient(num_rows, dtype):
    rng = np.random.default_rng(num_rows)
    weight = rng.integers(-127, 128, (6, 21504))
    x = rng.normal(size=(num_rows, 21504)).astype(jnp.bfloat16).astype(np.float32)
    weight[0], x[0] = 127, 1  # the largest sum that the 27B's width allows
    y, pull_back = jax.vjp(
        lambda x: products.project(x, weight.astype(jnp.dtype(dtype)), jnp.dtype("float32")), x
    )
    exact = x.astype(np.float64) @ weight.T
    assert (abs(y - exact) < 5e-3 * abs(exact).max(axis=1, keepdims=True)).all()
    close(pull_back(np.ones_like(y))[0][0], weight.sum(axis=0), atol=2)


@pytest.mark.parametrize("is_emulated", [False, True])
def test_large_bfloat16_products_on_both_kinds_of_cpu(is_emulated, monkeypatch):
    monkeypatch.setattr(cpu, "_emulates_bfloat16", lambda: is_emulated)
    x, weight = np.random.default_rng(0).normal(size=(2, 130, 24)).astype(np.float32)
    exact = np.inner(*(each.astype(jnp.bfloat16).astype(float) for each in (x, weight)))
    close(cpu.project(jnp.array(x), jnp.array(weight, jnp.bfloat16)), exact)
    close(products.large_dot(x, weight, jnp.dtype("bfloat16"), axes=(1, 1)), exact)


@pytest.mark.colab
def test_a_native_bfloat16_product_has_every_derivative(monkeypatch):
    monkeypatch.setattr(cpu, "_emulates_bfloat16", lambda: False)
    rng = np.random.default_rng(0)  # small integers are exact in bfloat16, and so are these sums
    x, cotangent = (jnp.array(rng.integers(-1, 2, (3, n)), jnp.float32) for n in (5, 4))
    weight = jnp.array(rng.integers(-1, 2, (4, 5)), jnp.bfloat16)

    def derivatives(product):
        def gradients(x, weight, cotangent):
            return jax.vjp(product, x, weight)[1](cotangent)

        return jax.jit(
            lambda *inputs: (
                jax.jvp(product, inputs[:2], inputs[:2]),
                jax.jvp(gradients, inputs, inputs),
                jax.vmap(gradients, (None, None, 0))(x, weight, jnp.stack([cotangent, -cotangent])),
            )
        )(x, weight, cotangent)

    same_tree(derivatives(cpu.project), derivatives(lambda x, w: x @ w.astype(jnp.float32).T))
    _, pull_back = jax.vjp(lambda x: cpu.project(x, weight), x)
    assert "f32[4,5]" not in str(jax.make_jaxpr(pull_back)(cotangent))


@pytest.mark.parametrize("forms", ["cpu", "gpu", "tpu"])
@pytest.mark.parametrize("num_rows", [1, 3, 33])
def test_every_form_of_the_int4_product_and_its_gradient(forms, num_rows):
    rng = np.random.default_rng(num_rows)
    integers, scale = rng.integers(-8, 8, (3, 32, 64)), rng.normal(size=(3, 64)).astype(np.float16)
    x = rng.normal(size=(num_rows, 96)).astype(np.float32)
    weight = (integers * scale[:, None].astype(np.float64)).reshape(96, 64)

    @jax.jit
    def product_and_gradient(x):
        project = partial(products.project, weight=integers.astype(jnp.int4), scale=scale)
        y, pull_back = jax.vjp(partial(project, dtype=jnp.dtype("float32")), x)
        return y, pull_back(np.ones(y.shape, np.float32))[0]

    with backend.forced_forms(forms):
        y, gradient = product_and_gradient(x)
    close(y, x @ weight, atol=1e-2 if forms == "cpu" else 1e-4)  # rows in 16 bits; sums of about 50
    close(gradient[0], weight.sum(axis=1))


@pytest.mark.parametrize("size", [7, 513, 4096, 4160])
def test_argmax_takes_the_first_of_equals(size):
    scores = np.random.default_rng(size).integers(0, 300, (3, 2, size)).astype(np.float32)
    scores[0, 0], scores[0, 1, -1] = -np.inf, 300
    assert (sampling.argmax(scores) == scores.argmax(axis=-1)).all()


def test_looking_up_in_an_int4_table_makes_no_wide_copy():
    table, scale = jnp.ones((4, 32, 8192), jnp.int4), jnp.ones((4, 8192), jnp.float16)
    compiled = jax.jit(products.look_up).lower(table, scale, jnp.zeros((2, 1), int)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < table.size / 4
