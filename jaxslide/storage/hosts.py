"""Arrays between host memory and a mesh, which may span several hosts."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from jaxslide.core.errors import CheckpointError
from jaxslide.core.sharding import shardings
from jaxslide.storage.tensors import Tensors

Fetch = Callable[[Array], np.ndarray]
_DONE, _FAILED = -1, -2


def on_devices(tensors: Tensors, mesh: Mesh | None) -> dict[str, Array]:
    """Read one tensor at a time, and give each device only its own part."""

    def place(name: str, array: np.ndarray) -> Array:
        if mesh is None:
            return jax.device_put(array)
        sharding = shardings({name: array}, mesh)[name]
        # Copies, since a CPU device would keep the whole tensor alive through a view of it.
        return jax.make_array_from_callback(array.shape, sharding, lambda at: np.array(array[at]))

    return {name: place(name, tensor.read()) for name, tensor in tensors.items()}


def write_once(tree: PyTree, write: Callable[[Fetch], object]) -> None:
    """Run `write` on the first host, which fetches the leaves of `tree` as it needs them.

    The other hosts hand over their shards on request, and end, or fail, when it does.
    """
    leaves = jax.tree.leaves(tree)
    if all(getattr(leaf, "is_fully_addressable", True) for leaf in leaves):
        write(np.asarray)
        return

    def announce(request: int) -> int:
        # A gather, since `broadcast_one_to_all` hung here with JAX 0.12 on CPUs.
        return int(multihost_utils.process_allgather(np.int32(request))[0])

    def gather(index: int) -> Any:
        return multihost_utils.process_allgather(leaves[index], tiled=True)

    if jax.process_index() > 0:
        while (request := announce(0)) >= 0:
            gather(request)
        if request == _FAILED:
            raise CheckpointError("Saving failed on the first host. Its error says why.")
        return
    places, outcome = {id(leaf): index for index, leaf in enumerate(leaves)}, _FAILED

    def fetch(leaf: Array) -> np.ndarray:
        is_local = getattr(leaf, "is_fully_addressable", True)
        return np.asarray(leaf) if is_local else gather(announce(places[id(leaf)]))

    try:
        write(fetch)
        outcome = _DONE
    finally:
        announce(outcome)
