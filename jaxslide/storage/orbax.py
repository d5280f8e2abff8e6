"""jaxslide's own storage: a versioned manifest beside arrays in Orbax checkpoints.

The arrays are split into parts, so that reading and writing hold one part in memory at a time.
"""

from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from jaxslide.core.errors import CheckpointError
from jaxslide.storage.files import PathLike, write_json
from jaxslide.storage.folders import atomic_folder, check_destination
from jaxslide.storage.hosts import Fetch, on_devices, write_once
from jaxslide.storage.manifest import MANIFEST, holds
from jaxslide.storage.names import named_leaves
from jaxslide.storage.tensors import Tensor, Tensors, split_by_size, tensors_of

ARRAYS = "arrays"
PART_BYTES = 256 << 20


def write(folder: Path, kind: str, version: int, tensors: Tensors, **details: Any) -> None:
    """Store `tensors`, then the manifest that makes the folder a saved `kind`."""
    parts = split_by_size(tensors, PART_BYTES)
    for number, part in enumerate(parts):
        _write_part(folder / ARRAYS / f"{number:05}", part)
    listing = [
        {name: f"{tensor.dtype.name}{list(tensor.shape)}" for name, tensor in part.items()}
        for part in parts
    ]
    write_json(folder / MANIFEST, {"format": kind, "version": version, **details, "parts": listing})


def read(arrays: Path, manifest: dict[str, Any]) -> Tensors:
    """The tensors that a manifest lists. Reading them in this order reads each part once."""
    waiting: dict[str, np.ndarray] = {}

    def read_tensor(part: Path, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if name not in waiting:
            waiting.clear()
            waiting.update(_read_part(part))
        array = waiting.pop(name, None)
        if array is None or (array.shape, array.dtype) != (shape, dtype):
            raise CheckpointError(f"{part} does not hold {name} as {MANIFEST} describes it.")
        return array

    tensors = {}
    try:
        for number, listing in enumerate(manifest["parts"]):
            for name, description in listing.items():
                kind, _, sizes = description.rstrip("]").partition("[")
                layout = tuple(int(size) for size in sizes.split(",") if size), jnp.dtype(kind)
                read = partial(read_tensor, arrays / f"{number:05}", name, *layout)
                tensors[name] = Tensor(*layout, read)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(f"{arrays.parent / MANIFEST} is damaged: {error!r}.") from None
    return tensors


def save_tree(
    tree: PyTree, path: PathLike, kind: str, version: int, overwrite: bool, **details: Any
) -> None:
    """Store any pytree of arrays as a folder of its own, whole or not at all."""

    def write_folder(fetch: Fetch) -> None:
        folder = check_destination(path, kind, overwrite, partial(holds, kind=kind))
        with atomic_folder(folder, (MANIFEST, ARRAYS)) as staged:
            write(staged, kind, version, tensors_of(tree, fetch), **details)

    write_once(tree, write_folder)


def load_tree(like: PyTree, folder: Path, manifest: dict[str, Any], mesh: Mesh | None) -> PyTree:
    """Read what `save_tree` wrote, into the structure of `like`."""
    tensors, leaves = read(folder / ARRAYS, manifest), named_leaves(like)
    for name in sorted(tensors.keys() | leaves.keys()):
        stored = tensors[name][:2] if name in tensors else None
        wanted = (leaves[name].shape, leaves[name].dtype) if name in leaves else None
        if stored != wanted:
            raise CheckpointError(
                f"{folder} has {stored or 'nothing'} for {name}, where {wanted or 'nothing'} is "
                "needed. Set everything up as it was when this was saved."
            )
    arrays = on_devices(tensors, mesh)
    return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in leaves])


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # slow to import, and Hugging Face folders do without it

    # Parts are whole NumPy arrays, so a host reads or writes them without waiting for the others.
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handler = ocp.PyTreeCheckpointHandler(
        use_zarr3=True, use_compression=False, multiprocessing_options=alone
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _write_part(path: Path, tensors: Tensors) -> None:
    import orbax.checkpoint as ocp

    arrays = {name: tensor.read() for name, tensor in tensors.items()}
    chunked = dict.fromkeys(arrays, ocp.SaveArgs(chunk_byte_size=32 << 20))
    args = ocp.args.PyTreeSave(arrays, save_args=chunked, ocdbt_target_data_file_size=128 << 20)
    path.parent.mkdir(exist_ok=True)
    try:
        _checkpointer().save(path, args=args)
    except ValueError as error:  # how TensorStore reports a full disk
        raise OSError(str(error).partition(" [")[0]) from error
    for marker in path.glob("commit_success.txt"):
        marker.write_text("")  # Orbax writes the local path there, which is nobody else's business


def _read_part(path: Path) -> dict[str, np.ndarray]:
    try:
        return _checkpointer().restore(path)
    except MemoryError:
        raise
    except Exception as error:  # Orbax wraps what goes wrong in a plain Exception
        raise CheckpointError(
            f"{path} is missing, truncated or damaged. Copy or convert it again."
        ) from error
