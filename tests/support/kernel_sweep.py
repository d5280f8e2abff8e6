"""Compares the CPU kernel with XLA's forms at odd shapes. As a script, it does so for any build."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxslide.ops import cpu_kernel
from jaxslide.ops.products import project

# Rows, outputs and inputs, for tiles of most heights, several blocks, and tails.
DENSE = [
    (1, 1, 1),
    (2, 37, 100),
    (3, 130, 33),
    (5, 7, 47),
    (7, 1001, 1100),
    (12, 19, 65),
    (62, 50, 9),
]
SHAPES = {
    "bfloat16": DENSE,
    "int8": [*DENSE, (4, 32, 64), (8, 96, 192), (17, 1056, 1088), (125, 64, 128)],  # for AMX
    "int4": [(1, 32, 32), (2, 416, 96), (11, 1568, 64), (12, 96, 160), (23, 32, 32), (70, 288, 96)],
}


def operands(kind, rows, outputs, inputs):
    rng = np.random.default_rng(rows)
    x = (rng.normal(size=(rows, inputs)) * np.logspace(-6, 6, rows)[:, None]).astype(np.float32)
    x[1:2] = 0
    if kind != "int4":
        return x, rng.integers(-128, 128, (outputs, inputs)).astype(jnp.dtype(kind)), None
    sizes = 10.0 ** rng.integers(-6, 3, outputs)  # the smallest are subnormal in float16
    scale = (rng.normal(size=(inputs // 32, outputs)) * sizes).astype(np.float16)
    return x, rng.integers(-8, 8, (inputs // 32, 32, outputs)).astype(jnp.int4), scale


def product(x, weight, scale):
    return project(x, weight, jnp.dtype("float32"), scale)


def sweep(kind):
    cases = [operands(kind, *shape) for shape in SHAPES[kind]]
    results = {}
    for switch in "01":
        with cpu_kernel.enabled(switch):
            lowered = jax.jit(lambda cases: [product(*each) for each in cases]).lower(cases)
            assert lowered.as_text().count("@jaxslide_") == len(cases) * int(switch)
            results[switch] = lowered.compile()(cases)
    for (x, _, scale), theirs, ours in zip(cases, results["0"], results["1"], strict=True):
        per_output = 128 if scale is None else 8 * abs(scale.astype(float)).max(axis=0)
        typical = np.linalg.norm(x, axis=1, keepdims=True) * per_output
        assert (abs(np.array(ours) - theirs) <= 1e-4 * typical).all(), (kind, ours.shape)


if __name__ == "__main__":
    for kind in SHAPES:
        sweep(kind)
