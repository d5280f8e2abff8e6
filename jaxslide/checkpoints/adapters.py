"""LoRA weights in a checkpoint: attaching them, and merging them as they are read."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxslide.checkpoints.checkpoint import (
    EMBEDDING,
    FLOATS,
    HEAD,
    VISION,
    Checkpoint,
    StoredAdapter,
    TrainedRows,
    checked_tensors,
    validated,
    validated_tower,
)
from jaxslide.checkpoints.precision import expanded
from jaxslide.core.config import Config
from jaxslide.core.errors import CheckpointError
from jaxslide.core.quantization import matrix_shape, scale_name
from jaxslide.model.lora import merge, projections
from jaxslide.model.weights import abstract_params
from jaxslide.storage.checksums import checksum
from jaxslide.storage.identity import Identity, first_difference
from jaxslide.storage.tensors import Tensor, Tensors, same_bits
from jaxslide.storage.trees import tensor_name


def adaptable(config: Config) -> dict[str, tuple[int, int]]:
    """The name and shape of each module that LoRA can adapt."""
    shapes = projections(abstract_params(config, jnp.dtype("float32")))
    return {tensor_name(path): shape for path, shape in shapes.items()}


def with_adapter(checkpoint: Checkpoint, adapter: StoredAdapter, where: str) -> Checkpoint:
    """The checkpoint with `adapter`, once each of its modules has an A and a B that fit."""
    if checkpoint.adapter:
        raise CheckpointError(f"The model has an adapter already, so it cannot take {where} too.")
    own = {name: each for name, each in adapter.tensors.items() if not name.startswith(VISION)}
    expected = {}
    for module, (outputs, inputs) in adaptable(checkpoint.config).items():
        rank = _rank(adapter.tensors, module)
        if rank is not None:
            expected[f"{module}.lora_A"] = jax.ShapeDtypeStruct((rank, inputs), jnp.float32)
            expected[f"{module}.lora_B"] = jax.ShapeDtypeStruct((outputs, rank), jnp.float32)
    if not expected:
        raise CheckpointError(f"{where} adapts no part of the text decoder. Leave it out.")
    tensors = checked_tensors(own, expected, where)
    if checkpoint.vision:
        tensors = adapter.tensors | tensors
    return dataclasses.replace(checkpoint, adapter=adapter._replace(tensors=tensors))


def with_tower_merged(checkpoint: Checkpoint) -> Checkpoint:
    """With the tower's share of the adapter in its weights, since a loaded tower has no LoRA."""
    adapter, vision = checkpoint.adapter, checkpoint.vision
    if adapter is None or vision is None:
        return checkpoint
    factors = {name: each for name, each in adapter.tensors.items() if name.startswith(VISION)}
    if not factors:
        return checkpoint
    rest = {name: each for name, each in adapter.tensors.items() if name not in factors}
    return dataclasses.replace(
        checkpoint,
        adapter=adapter._replace(tensors=rest),
        vision=vision._replace(tensors=merged(vision.tensors, factors, adapter.alpha)),
        source_settings=checkpoint.source_settings.with_origin(tower_is_changed=True),
    )


def _rank(factors: Tensors, module: str) -> int | None:
    """The rank that either of a module's factors has, or None if it has neither."""
    if a := factors.get(f"{module}.lora_A"):
        return a.shape[0]
    if b := factors.get(f"{module}.lora_B"):
        return b.shape[-1]
    return None


def merged(weights: Tensors, factors: Tensors, alpha: float) -> Tensors:
    """`weights` with LoRA's `factors` added in as they are read."""

    def read(weight: Tensor, a: Tensor, b: Tensor) -> np.ndarray:
        scaled_b = b.read().astype(np.float32) * np.float32(alpha / a.shape[0])
        return np.asarray(merge(weight.read(), a.read(), scaled_b))

    tensors = dict(weights)
    for module in {name.rpartition(".")[0] for name in factors}:
        weight = weights.get(f"{module}.weight")
        a, b = factors.get(f"{module}.lora_A"), factors.get(f"{module}.lora_B")
        if weight is None or a is None or b is None or not _shapes_agree(weight, a, b):
            raise CheckpointError(f"The adapter's {module} does not fit the model. Check its base.")
        tensors[f"{module}.weight"] = Tensor(*weight[:2], partial(read, weight, a, b))
    return tensors


def _shapes_agree(weight: Tensor, a: Tensor, b: Tensor) -> bool:
    """Whether `b @ a` exists and has the weight's shape."""
    return a.shape[:1] == b.shape[1:] and weight.shape == (b.shape[0], *a.shape[1:])


def replaced_weights(checkpoint: Checkpoint) -> Tensors:
    """Those that belong to the checkpoint's adapter, in floats. A tied head is the embedding."""
    floats = expanded(checkpoint).tensors
    names = checkpoint.adapter.replaced if checkpoint.adapter else ()
    return {name: floats.get(name) or floats[EMBEDDING] for name in names}


def with_replacements(
    checkpoint: Checkpoint, weights: Tensors, rows: dict[str, TrainedRows], where: str
) -> tuple[Checkpoint, tuple[str, ...]]:
    """The checkpoint as PEFT would change it, and the names of the decoder's changed weights."""
    new = {name: each for name, each in weights.items() if not name.startswith(VISION)}
    if (vision := checkpoint.vision) and len(new) < len(weights):
        tower = vision.tensors | {name: weights[name] for name in weights if name not in new}
        vision = validated_tower(vision.config, checkpoint.config.hidden_size, tower, where)
        settings = checkpoint.source_settings.with_origin(tower_is_changed=True)
        checkpoint = dataclasses.replace(checkpoint, vision=vision, source_settings=settings)
    if not new and not rows:
        return checkpoint, ()

    is_tied, base = checkpoint.config.tie_word_embeddings, expanded(checkpoint).tensors
    base.setdefault(HEAD, base[EMBEDDING])
    if is_tied and EMBEDDING in rows:  # PEFT gives a tied head the embedding's trained rows
        rows = {HEAD: rows[EMBEDDING]} | rows
    for name, trained in rows.items():
        new[name] = _with_rows(new.get(name) or base.get(name), trained, f"{where}: {name}")
    names = tuple(sorted(new))

    # Replacing one of a tied pair leaves the other as it was.
    if is_tied and new.keys() & {EMBEDDING, HEAD}:
        new[HEAD] = new.get(HEAD, base[HEAD])
        is_tied = same_bits(new.get(EMBEDDING, base[EMBEDDING]), new[HEAD])
        if is_tied:
            del new[HEAD]
    stale_scales = set(map(scale_name, new))
    tensors = {n: each for n, each in checkpoint.tensors.items() if n not in stale_scales} | new
    config = dataclasses.replace(
        checkpoint.config,
        vocab_size=matrix_shape(tensors[EMBEDDING])[0],
        tie_word_embeddings=is_tied,
    )
    changed = dataclasses.replace(checkpoint, config=config, tensors=tensors)
    return validated(changed, f"The model with {where}"), names


def _with_rows(weight: Tensor | None, trained: TrainedRows, label: str) -> Tensor:
    """Rows past the end of `weight` make it longer, if they leave no gap."""
    if weight is None or weight.shape[1:] != trained.values.shape[1:]:
        raise CheckpointError(f"{label} does not fit the model. Check the adapter's base.")
    count = weight.shape[0] + len({index for index in trained.indices if index >= weight.shape[0]})
    if max(trained.indices, default=0) >= count:
        raise CheckpointError(
            f"{label} was resized, and not all of its new rows were saved. Save the adapter again "
            "with save_embedding_layers=True."
        )
    shape = (count, *weight.shape[1:])
    dtype = weight.dtype if weight.dtype == trained.values.dtype else np.dtype(np.float32)
    return Tensor(shape, dtype, partial(_read_with_rows, weight, trained, shape, dtype))


def _read_with_rows(
    weight: Tensor, trained: TrainedRows, shape: tuple[int, ...], dtype: np.dtype
) -> np.ndarray:
    array = np.empty(shape, dtype)
    array[: weight.shape[0]] = weight.read()
    array[trained.indices] = trained.values.read()
    return array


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
