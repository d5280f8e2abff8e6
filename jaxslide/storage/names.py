"""The names under which the leaves of a pytree are stored.

They come from paths, so renaming a field of a stored type breaks what users have saved.
"""

import re
from typing import Any

import jax
from flax.traverse_util import unflatten_dict
from jaxtyping import PyTree


def tensor_name(path: tuple[Any, ...]) -> str:
    """The checkpoint's name for a leaf of a parameter tree."""
    dotted = jax.tree_util.keystr(path, simple=True, separator=".")
    return re.sub(r"\blayers_(\d+)", r"layers.\1", dotted)


def named_leaves(tree: PyTree) -> dict[str, Any]:
    return {tensor_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def as_tree(named: dict[str, Any]) -> PyTree:
    """The inverse of `named_leaves`."""
    flat = {re.sub(r"\blayers\.(\d+)", r"layers_\1", name): leaf for name, leaf in named.items()}
    return unflatten_dict(flat, sep=".")
