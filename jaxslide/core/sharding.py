"""Where each array lies on a mesh. One table serves weights, adapters, optimizer state and cache.

A mesh of None means one device. Nothing is placed inside a caller's `shard_map`, on Manual axes.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, PyTree

from jaxslide.core.quantization import device_bytes

DATA, MODEL = "data", "model"

# A name in an array's path: the mesh axes that split its leading dimensions. The rest is copied to
# every device. Projections are split by outputs and then by inputs, so a pair needs one all-reduce.
_TABLE: dict[str, tuple[str | None, ...]] = {
    **dict.fromkeys(["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "fc1"], (MODEL, None)),
    **dict.fromkeys(["o_proj", "down_proj", "out_proj", "fc2"], (None, MODEL)),
    **dict.fromkeys(["embed_tokens", "lm_head"], (MODEL, None)),
    **dict.fromkeys(["keys", "values", "key_scales", "value_scales"], (DATA, MODEL)),
    "residual": (DATA,),
}
_RANK_DIMENSION = {"lora_A": 0, "lora_B": 1}
_INT4_PARTS = (("weight", 3), ("scale", 2))  # by their names and numbers of dimensions


def check_mesh(mesh: Mesh | None) -> Mesh | None:
    """The mesh with Auto axes, whichever kind it came with. `axes` converts to a caller's."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh) or set(mesh.axis_names) != {DATA, MODEL}:
        raise ValueError(
            f"mesh must have the axes {DATA!r} and {MODEL!r}, as from "
            f"jax.make_mesh((1, jax.device_count()), {(DATA, MODEL)}), not {mesh!r}."
        )
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * 2)


def with_contexts_types(mesh: Any) -> Mesh:
    """With the types that its axes have under `jax.set_mesh`, or else Auto ones."""
    context, names = jax.sharding.get_abstract_mesh(), mesh.axis_names
    types = context.axis_types if context.axis_names == names else (AxisType.Auto,) * len(names)
    return Mesh(mesh.devices, names, axis_types=types)


def _in_program(mesh: Mesh) -> Mesh | AbstractMesh:
    """The context's mesh if there is one: a program with a callback may name no other."""
    context = jax.sharding.get_abstract_mesh()
    return context if context.axis_names == mesh.axis_names else mesh


def suggested_shape(num_devices: int, kv_heads: int, rows: int) -> tuple[int, int]:
    """Split the KV heads first, then the rows. Devices that are left over share the weights."""
    data = math.gcd(rows, num_devices // math.gcd(num_devices, kv_heads))
    return data, num_devices // data


def _names_of(path: tuple) -> list[str]:
    return jax.tree_util.keystr(path, simple=True, separator=".").split(".")


def is_in_table(path: tuple) -> bool:
    return any(name in _TABLE for name in _names_of(path))


def partition(names: list[str], shape: tuple[int, ...], sizes: Mapping[str, int]) -> PartitionSpec:
    """The table's entry for a path. A dimension that its axis does not divide stays whole."""
    axes = next((_TABLE[name] for name in reversed(names) if name in _TABLE), ())
    if axes and (names[-1], len(shape)) in _INT4_PARTS:  # groups of inputs first, outputs last
        axes = (axes[1], *[None] * (len(shape) - 2), axes[0])
    rank = _RANK_DIMENSION.get(names[-1]) if names else None
    split = [
        axis if axis and i != rank and sizes.get(axis, 1) > 1 and size % sizes[axis] == 0 else None
        for i, (axis, size) in enumerate(zip(axes, shape, strict=False))
    ]
    while split and split[-1] is None:  # one spelling, or equal shardings would compile twice
        split.pop()
    return PartitionSpec(*split)


def shardings(
    tree: PyTree, mesh: Mesh | AbstractMesh, axes: Sequence[str] = (DATA, MODEL), at: tuple = ()
) -> PyTree:
    """The place of each leaf of `tree`, which lies `at` a path, if only these `axes` split it."""
    sizes = {axis: mesh.shape[axis] for axis in axes}

    def of_leaf(path: tuple, leaf: Any) -> NamedSharding:
        return NamedSharding(mesh, partition(_names_of(at + path), leaf.shape, sizes))

    return jax.tree.map_with_path(of_leaf, tree)


def bytes_per_device(tree: PyTree, mesh: AbstractMesh) -> int:
    pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(shardings(tree, mesh)), strict=True)
    return sum(device_bytes(at.shard_shape(leaf.shape), leaf.dtype) for leaf, at in pairs)


def constrain(tree: PyTree, mesh: Mesh | None) -> Any:
    """`tree`, placed by the table. Pinning a program's results lets the next call reuse it."""
    if mesh is None or (here := _in_program(mesh)).manual_axes:
        return tree
    return jax.lax.with_sharding_constraint(tree, shardings(tree, here))


def place(tree: PyTree, mesh: Mesh | None) -> Any:
    """`constrain`, for arrays that exist already."""
    if mesh is None or _in_program(mesh).manual_axes:
        return tree
    return jax.device_put(tree, shardings(tree, with_contexts_types(mesh)))


def place_like(tree: PyTree, like: PyTree) -> Any:
    """`tree`, with each leaf where that of `like` is, so that `like`'s programs take it."""

    def placed(leaf: Any, old: Any) -> Any:
        if not isinstance(old, jax.Array):
            return leaf
        if old.committed:
            return jax.device_put(leaf, old.sharding)
        # A program is compiled anew for an array that is bound to its device.
        return jax.device_put(np.asarray(leaf) if getattr(leaf, "committed", False) else leaf)

    return jax.tree.map(placed, tree, like)


def by_rows(x: Float[Array, "batch ..."], mesh: Mesh | None) -> Float[Array, "batch ..."]:
    return constrain({"residual": x}, mesh)["residual"]


def on_each_shard(function: Callable[..., Any], mesh: Mesh | None, *arguments: PyTree) -> Any:
    """Apply `function` to each device's own rows and KV heads, so that no cache can be gathered.

    The first argument and the result are [batch, kv_heads, ...]. So is every other array with more
    than two dimensions, and the rest are [batch, ...].
    """
    if mesh is None or (here := _in_program(mesh)).manual_axes:
        return function(*arguments)
    by_head = partition(["keys"], arguments[0].shape, mesh.shape)
    by_row = PartitionSpec(*by_head[:1])
    specs = jax.tree.map(lambda leaf: by_head if leaf.ndim > 2 else by_row, arguments)
    mapped = jax.shard_map(function, mesh=here, in_specs=specs, out_specs=by_head, check_vma=False)
    return mapped(*arguments)
