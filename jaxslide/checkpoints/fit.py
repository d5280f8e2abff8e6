"""Whether a device holds the weights, and in which precision, before any is read."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh

from jaxslide.checkpoints.checkpoint import Checkpoint
from jaxslide.checkpoints.quantization import in_precision
from jaxslide.core.errors import DoesNotFitError
from jaxslide.core.machines import HIGHEST_FRACTION, gpu_memory_fraction, how_to_raise_fraction
from jaxslide.core.quantization import SCHEMES
from jaxslide.core.sharding import DATA, MODEL, bytes_per_device
from jaxslide.core.terminal import notice
from jaxslide.ops import backend
from jaxslide.storage.hosts import Hosts

_SHARE_TO_LEAVE = 0.25
_ROOM_TO_RUN = 1.1  # advice is no use if the weights leave nothing for a cache


def choose_quantize(
    checkpoint: Checkpoint, dtype: jnp.dtype, mesh: Mesh | None, name: str
) -> str | None:
    """What `quantize="auto"` stands for: the most exact choice that leaves room to work in."""
    memory = backend.device_memory(mesh)
    if memory is None:
        notice(f"Loading {name} with quantize=None, since the device reports no limit of memory.")
        return None
    # Hosts that chose differently would run different programs.
    hosts = Hosts(jax.process_count() if mesh is not None and mesh.is_multi_process else 1)
    free = min(hosts.on_each(lambda: memory.free))
    for quantize in (None, *SCHEMES):  # if none leaves enough, the narrowest may still fit
        left = free - _size(checkpoint, dtype, quantize, _layout(mesh))
        if left >= _SHARE_TO_LEAVE * memory.limit:
            break
    if left >= 0:
        notice(
            f"Loading {name} in {dtype} with {quantize=}, which leaves {left / 1e9:.1f} GB of the "
            f"{memory.kind}'s {memory.limit / 1e9:.1f} GB."
        )
    return quantize


def check_fit(
    checkpoint: Checkpoint, dtype: jnp.dtype, quantize: str | None, mesh: Mesh | None, name: str
) -> None:
    """Raise if the weights exceed the free memory of an accelerator, and say what would fit."""
    memory = backend.device_memory(mesh)
    if memory is None:
        return
    size = partial(_size, checkpoint, layout=_layout(mesh))
    needed = size(dtype, quantize)
    if needed <= memory.free:
        return

    # The ways out, from the one that changes the results least.
    native, count = backend.default_dtype(), jax.device_count()
    spread = AbstractMesh((1, count), (DATA, MODEL))
    on_all = f'mesh=jax.make_mesh((1, {count}), ("data", "model"))'
    options = {
        "these weights": needed,
        f'dtype="{native}" (--dtype {native})': size(native, quantize),
        f"{on_all} (--mesh 1,{count})": size(dtype, quantize, layout=spread),
    }
    for scheme in SCHEMES:
        keyword, flag = f'quantize="{scheme}"', f"--quantize {scheme}"
        options[f"{keyword} ({flag})"] = size(dtype, scheme)
        both = f"{keyword} and {on_all} ({flag} --mesh 1,{count})"
        options[both] = size(dtype, scheme, layout=spread)

    message = (
        f"{name} does not fit: its weights take {needed / 1e9:.1f} GB in {quantize or dtype} on "
        f"each device, and the {memory.kind} has {memory.free / 1e9:.1f} GB free. "
    )
    held = memory.limit - memory.free
    if held > 1e8:
        message += f"Other arrays hold {held / 1e9:.1f} GB; delete any that you can. "
    raise DoesNotFitError(message + _advice(options, memory))


def _layout(mesh: Mesh | None) -> AbstractMesh:
    return AbstractMesh((1, 1), (DATA, MODEL)) if mesh is None else mesh.abstract_mesh


def _size(
    checkpoint: Checkpoint, dtype: jnp.dtype, quantize: str | None, layout: AbstractMesh
) -> int:
    tensors = in_precision(checkpoint, dtype, quantize).all_tensors
    shapes = {name: jax.ShapeDtypeStruct(t.shape, t.dtype) for name, t in tensors.items()}
    return bytes_per_device(shapes, layout)


def _advice(options: dict[str, int], memory: backend.Memory) -> str:
    for option, size in options.items():
        if size * _ROOM_TO_RUN <= memory.free:
            return f"Load it with {option}, which takes {size / 1e9:.1f} GB."
    if memory.platform == "gpu":
        fraction = gpu_memory_fraction()
        raised = memory.free + memory.limit * (HIGHEST_FRACTION / fraction - 1)
        for option, size in options.items():
            if size * _ROOM_TO_RUN <= raised:
                return (
                    f"JAX takes {fraction:.0%} of the card: {how_to_raise_fraction()}. "
                    f"Then there is room for {option}."
                )
    return "No option leaves room to run it here. Use a smaller model, or more or larger devices."
