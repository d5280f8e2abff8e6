"""The model that an adapter was trained on, without which it gives plausible but wrong text.

An adapter knows its base by a checksum of each tensor of floats, taken in bfloat16 so that the
dtype plays no part. Quantized matrices count by their scales, since integers may round either way.
"""

import dataclasses
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxslide.checkpoints.checkpoint import FLOATS, Checkpoint
from jaxslide.core.config import Config
from jaxslide.core.errors import CheckpointError
from jaxslide.storage.checksums import checksum
from jaxslide.storage.identity import Identity, first_difference
from jaxslide.storage.tensors import Tensor

# The first two follow from an adapter's own weights, and the last changes no result.
_FREE_SETTINGS = ("vocab_size", "tie_word_embeddings", "max_position_embeddings")
_TO_FORCE = "To apply it all the same, pass force_adapter=True (--force-adapter)."


def identity_of_base(checkpoint: Checkpoint) -> Identity:
    """This reads all of the decoder's weights."""
    tensors = checkpoint.tensors.items()
    sums = {_key(name, t): _checksum(t.read()) for name, t in tensors if t.dtype.name in FLOATS}
    return {"gguf": checkpoint.source_settings.origin.get("gguf")} | sums


def checking_base(checkpoint: Checkpoint, where: str) -> Checkpoint:
    """The checkpoint, with weights that raise when they are read unless they are its adapter's."""
    base = checkpoint.adapter.base_identity if checkpoint.adapter else None
    # A GGUF file is read as floats, but its values are rounded in a precision of its own.
    if not base or base.get("gguf") != checkpoint.source_settings.origin.get("gguf"):
        return checkpoint

    def read(name: str, tensor: Tensor) -> np.ndarray:
        array = tensor.read()
        if first_difference(base, {_key(name, tensor): _checksum(array)}):
            raise CheckpointError(
                f"The adapter was trained on other weights than those of {where}: {name} differs. "
                f"Load it on its own base. {_TO_FORCE}"
            )
        return array

    checking = {
        name: tensor._replace(read=partial(read, name, tensor), read_shards=None)
        for name, tensor in checkpoint.tensors.items()
        if tensor.dtype.name in FLOATS and _key(name, tensor) in base
    }
    return dataclasses.replace(checkpoint, tensors=checkpoint.tensors | checking)


def check_is_all_in_adapter(whole: Checkpoint, base: Checkpoint, where: str) -> None:
    """Before the adapter is taken out of a `whole` model, and put on `base`."""
    if change := _change(whole, dataclasses.asdict(base.config), with_tower=bool(base.vision)):
        raise CheckpointError(
            f"{where} differs from this base in more than its adapter: {change}. Load it by "
            f"itself. {_TO_FORCE}"
        )


def check_peft_keeps_all(checkpoint: Checkpoint, base: Config | None) -> None:
    """`base` is that of the model which the adapter is to name, if that is within reach."""
    origin = checkpoint.source_settings.origin
    settings = dataclasses.asdict(base) if base else origin.get("config", {})
    if change := _change(checkpoint, settings, with_tower=bool(checkpoint.vision)):
        raise CheckpointError(
            f"The peft format holds only the adapter, and would lose a change to its base: "
            f"{change}. Use the orbax or the hf format, which keep it."
        )


def _change(checkpoint: Checkpoint, base_config: dict[str, Any], with_tower: bool) -> str | None:
    ours = dataclasses.asdict(checkpoint.config)
    theirs = {name: value for name, value in base_config.items() if name not in _FREE_SETTINGS}
    if name := first_difference(theirs, ours):
        return f"{name} is {ours[name]}, and the base has {theirs[name]}"
    if with_tower and checkpoint.source_settings.origin.get("tower_is_changed"):
        return "trained weights have been put into the vision tower"
    return None


def _key(name: str, tensor: Tensor) -> str:
    return f"{name}{list(tensor.shape)}"  # the shape tells int8's scales from int4's


def _checksum(array: np.ndarray) -> str:
    return f"{checksum(array.astype(jnp.bfloat16, copy=False)):016x}"
