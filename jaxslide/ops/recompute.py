"""Recomputing a layer in the backward pass, so that only its inputs are kept.

`jax.checkpoint` saves no memory on a CPU, whose compiler recomputes every layer before it needs
the first. `jax.custom_vjp` lets us order that, but it rules out forward mode. So a layer's tangents
come from a linear primitive: applied, it is the layer's JVP, and transposed, it is our pull-back.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

from jaxslide.ops.backend import per_platform

Block = Callable[..., Any]
"""A function `block(x, weights, *rest) -> (x, ...)` whose results are all floats."""
Linear = Callable[[Sequence[Array], Sequence[Array]], list[Array]]
"""A function of a block's inputs and of some tangents or cotangents, in which it is linear."""


def recomputed(block: Block) -> Block:
    """`jax.checkpoint` for a block, which saves memory on every back end."""

    def run(*inputs: Any) -> Any:
        # A custom rule sees only its arguments, and a hook may close over what is being trained.
        closed, closed_over = jax.closure_convert(block, *inputs)
        return _with_rule(closed)(*inputs, *closed_over)

    return run


def _with_rule(block: Block) -> Block:
    wrapped = jax.custom_jvp(block)
    wrapped.defjvp(partial(_with_tangents, block), symbolic_zeros=True)
    return wrapped


def _with_tangents(block: Block, inputs: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
    outputs = _with_rule(block)(*inputs)  # as one call, so that JAX leaves its loops as they are
    input_leaves, input_tree = jax.tree.flatten(inputs)
    output_leaves, output_tree = jax.tree.flatten(outputs)
    every = enumerate(jax.tree.leaves(tangents))
    moving = {index: each for index, each in every if not isinstance(each, SymbolicZero)}
    indices = list(moving)

    def forward(leaves: Sequence[Array], tangents: Sequence[Array]) -> list[Array]:
        def of_moving(*values: Array) -> list[Array]:
            changed = dict(enumerate(leaves)) | dict(zip(indices, values, strict=True))
            return jax.tree.leaves(block(*jax.tree.unflatten(input_tree, changed.values())))

        return jax.jvp(of_moving, [leaves[index] for index in indices], list(tangents))[1]

    def backward(leaves: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
        every = _pull_back(
            block,
            jax.tree.unflatten(input_tree, leaves),
            jax.tree.unflatten(output_tree, cotangents),
        )
        gradients = jax.tree.leaves(every)
        return [gradients[index] for index in indices]

    results = _bind(input_leaves, list(moving.values()), forward, backward, output_leaves)
    return outputs, jax.tree.unflatten(output_tree, results)


def _pull_back(block: Block, inputs: tuple, cotangents: tuple) -> tuple:
    """Each form keeps the compiler from reusing the forward pass, or from starting early."""
    x, weights, *rest = inputs

    @jax.jit  # traced once for all the forms
    def gradients(x: Array, weights: PyTree) -> tuple:
        return jax.vjp(block, x, weights, *rest)[1](cotangents)

    def behind_a_barrier() -> tuple:
        # The weights too, or their widened copies from the forward pass would be kept.
        late_x, late_weights, _ = lax.optimization_barrier((x, weights, cotangents[0]))
        return gradients(late_x, late_weights)

    def on_cpu() -> tuple:
        # Its compiler drops barriers before it schedules.
        return gradients(jnp.where(jnp.isnan(cotangents[0]), cotangents[0], x), weights)

    def on_gpu() -> tuple:
        # Outside a branch, the buffers of every layer's loops are made at once, by one kernel.
        zeros = partial(jax.tree.map, zero_from_primal, inputs)
        return lax.cond(lax.optimization_barrier(True), partial(gradients, x, weights), zeros)

    return per_platform(cpu=on_cpu, gpu=on_gpu, default=behind_a_barrier)


def _bind(
    inputs: Sequence[Array],
    tangents: Sequence[Array],
    forward: Linear,
    backward: Linear,
    like: Sequence[Any],
) -> list[Array]:
    """`forward(inputs, tangents)`, whose results are `like` these, transposed by `backward`."""
    types = tuple(map(jax.typeof, like))
    rules = {"forward": forward, "backward": backward, "count": len(inputs), "types": types}
    return _tangents.bind(*inputs, *tangents, **rules)


def _apply(*operands: Array, forward: Linear, count: int, **_: Any) -> list[Array]:
    return forward(operands[:count], operands[count:])


def _transpose(cotangents: list, *operands: Any, backward: Linear, count: int, **_: Any) -> list:
    gradients = backward(operands[:count], list(map(ad.instantiate_zeros, cotangents)))
    return [None] * count + gradients


def _differentiate(operands: Sequence[Array], tangents: Sequence[Any], **rules: Any) -> tuple:
    return jax.jvp(
        partial(_apply, **rules), list(operands), list(map(ad.instantiate_zeros, tangents))
    )


def _batch(
    operands: Sequence[Array],
    axes: Sequence[int | None],
    forward: Linear,
    backward: Linear,
    count: int,
    types: Sequence[Any],
) -> tuple[list[Array], list[int]]:
    pairs = list(zip(operands, axes, strict=True))
    size = next(each.shape[axis] for each, axis in pairs if axis is not None)
    tangents = [batching.bdim_at_front(each, axis, size) for each, axis in pairs[count:]]
    inputs = list(operands[:count])

    def mapped(function: Linear) -> Linear:
        vectorized = jax.vmap(function, (list(axes[:count]), 0))
        return lambda inputs, tangents: vectorized(list(inputs), tangents)

    like = jax.eval_shape(mapped(forward), inputs, tangents)
    results = _bind(inputs, tangents, mapped(forward), mapped(backward), like)
    return results, [0] * len(results)


_tangents = Primitive("jaxslide_layer_tangents")
_tangents.multiple_results = True
_tangents.def_impl(_apply)
_tangents.def_abstract_eval(lambda *operands, types, **_: types)
mlir.register_lowering(_tangents, mlir.lower_fun(_apply))
ad.primitive_jvps[_tangents] = _differentiate
ad.primitive_transposes[_tangents] = _transpose
batching.primitive_batchers[_tangents] = _batch
