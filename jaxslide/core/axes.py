"""Running inside a caller's mesh, whichever types its axes have.

jaxslide's programs leave the layout of intermediate values to the compiler, which takes Auto axes.
A caller's may be Explicit, where an array's type says how it is split, or Manual, in `shard_map`.
JAX mixes no two types, so the functions here convert at the border. What jaxslide makes has the
types of the mesh that `jax.set_mesh` has set, and Auto ones if there is none.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import jax
from jax.sharding import (
    AbstractMesh,
    AxisType,
    NamedSharding,
    PartitionSpec,
    get_abstract_mesh,
    reshard,
    use_abstract_mesh,
)
from jaxtyping import Array, PyTree

from jaxslide.core.checks import if_traced
from jaxslide.core.sharding import is_placed_by_path, shardings, with_contexts_types

Function = TypeVar("Function", bound=Callable[..., Any])


class _Caller(NamedTuple):
    """A mesh with Explicit axes, and those of them that the caller split a batch's rows over."""

    mesh: AbstractMesh
    rows: str | tuple[str, ...] | None


# Within a program: the caller, if it has set such a mesh.
_caller = jax.make_user_context(None)


def jit(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit` for a program whose arrays may be on a mesh."""
    return jax.jit(_in_auto_axes(function, _typed_by_path), **options)


def on_any_mesh(function: Function) -> Function:
    """Decorate a public function of arrays. Under a trace, results are split as the batch is."""

    @functools.wraps(function)
    def eagerly(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = retyped((args, kwargs))
        return function(*args, **kwargs)

    return cast(Function, if_traced(_in_auto_axes(function, _typed_by_rows), eagerly))


def call_back(function: Callable[..., Any], *arguments: PyTree, has_rows: bool = True) -> Any:
    """Call the caller's own function in the caller's types, as it may close over their arrays."""
    caller = _caller.value
    if caller is None:
        return function(*arguments)
    ours = get_abstract_mesh()
    with use_abstract_mesh(caller.mesh), _caller(None):
        typed = _typed_by_rows if has_rows else _typed_by_path
        arguments = typed(arguments, caller)
        result = _typed_by_path(function, caller)(*arguments)
    return _in_auto_types(ours, result)


def _in_auto_axes(function: Callable[..., Any], typed: Callable[..., Any]) -> Callable[..., Any]:
    """Make `function` run in Auto axes. `typed` gives its result the caller's types again."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        context = get_abstract_mesh()
        meshes = [context, *(jax.typeof(each).sharding.mesh for each in _arrays((args, kwargs)))]
        if not any(each.explicit_axes or each.manual_axes for each in meshes):
            return function(*args, **kwargs)

        mesh = next(each for each in meshes if each.explicit_axes) if context.empty else context
        auto = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
        caller = _Caller(mesh, _row_axes((args, kwargs)))
        with use_abstract_mesh(auto), _caller(caller if context.explicit_axes else _caller.value):
            args, kwargs = _varying_alike(_in_auto_types(auto, (args, kwargs)))
            result = function(*args, **kwargs)
        return typed(result, caller) if mesh.explicit_axes else result

    return run


def _arrays(tree: PyTree) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Array)]


def retyped(tree: PyTree) -> Any:
    """Give untraced arrays the context's types, as they nearly always have. Nothing is copied."""
    meshes = {each.sharding.mesh for each in _arrays(tree) if hasattr(each.sharding, "mesh")}
    if all(with_contexts_types(mesh) == mesh for mesh in meshes):
        return tree

    def moved(leaf: Any) -> Any:
        place = getattr(leaf, "sharding", None)
        if not isinstance(place, NamedSharding):
            return leaf
        return jax.device_put(leaf, place.update(mesh=with_contexts_types(place.mesh)))

    return jax.tree.map(moved, tree)


def _in_auto_types(auto: AbstractMesh, tree: PyTree) -> Any:
    """Give traced arrays Auto types. Nothing moves: there, an empty spec constrains nothing."""

    def moved(leaf: Any) -> Any:
        is_moved = isinstance(leaf, Array) and jax.typeof(leaf).sharding.mesh != auto
        return reshard(leaf, PartitionSpec()) if is_moved else leaf

    return jax.tree.map(moved, tree)


def _row_axes(tree: PyTree) -> str | tuple[str, ...] | None:
    """What splits the first dimension of an array that is neither a weight nor part of a cache."""
    specs = [
        jax.typeof(leaf).sharding.spec
        for path, leaf in jax.tree.leaves_with_path(tree)
        if isinstance(leaf, Array) and leaf.ndim and not is_placed_by_path(path)
    ]
    return next((spec[0] for spec in specs if spec[0]), None)


def _typed_by_path(tree: PyTree, caller: _Caller) -> Any:
    """If the caller's mesh is set, type each array as `sharding` places it by its path."""
    if get_abstract_mesh().empty:
        return tree

    def typed(path: tuple, leaf: Any) -> Any:
        if not isinstance(leaf, Array):
            return leaf
        return reshard(leaf, shardings(leaf, caller.mesh, caller.mesh.explicit_axes, path))

    return jax.tree.map_with_path(typed, tree)


def _typed_by_rows(tree: PyTree, caller: _Caller) -> Any:
    """Split each array as the caller's batch is, and a model or a cache by its paths."""
    axes = [caller.rows] if isinstance(caller.rows, str) else caller.rows or []
    parts = math.prod(caller.mesh.shape[axis] for axis in axes)

    def typed(node: Any) -> Any:
        if not isinstance(node, Array):
            return _typed_by_path(node, caller)
        spec = [caller.rows] if node.ndim and len(node) % parts == 0 else []
        with use_abstract_mesh(caller.mesh):
            return reshard(node, PartitionSpec(*spec))

    return jax.tree.map(typed, tree, is_leaf=lambda node: hasattr(node, "mesh"))


def _varying_alike(tree: PyTree) -> Any:
    """Mark all arrays as varying over the same axes of a `shard_map`.

    A loop's carry has to differ between devices from its first step on.
    """
    axes = frozenset().union(*map(_varying_axes, _arrays(tree)))

    def varying(leaf: Any) -> Any:
        missing = tuple(sorted(axes - _varying_axes(leaf))) if isinstance(leaf, Array) else ()
        return _vary(leaf, missing) if missing else leaf

    return jax.tree.map(varying, tree)


# JAX has renamed both of these since Colab's version.
def _varying_axes(array: Array) -> frozenset[str]:
    aval: Any = jax.typeof(array)
    return aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else aval.vma


def _vary(array: Array, axes: tuple[str, ...]) -> Array:
    if hasattr(jax.lax, "pcast"):
        return jax.lax.pcast(array, axes, to="varying")
    return jax.lax.pvary(array, axes)  # type: ignore[attr-defined]
