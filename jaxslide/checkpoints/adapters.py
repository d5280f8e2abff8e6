"""An adapter in a checkpoint: attaching it, merging it, and checking that it is on its base.

Besides LoRA's factors, an adapter may bring the rows of new tokens, and weights that were trained
whole, which replace those of the base model.

On another base than its own, an adapter gives plausible but wrong text. So it knows its base by a
checksum of each tensor of floats, taken in bfloat16 so that the dtype plays no part. Quantized
matrices count by their scales, since integers may round either way.
"""

import dataclasses
from collections.abc import Iterable
from functools import partial
from itertools import starmap
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxslide.checkpoints.checkpoint import (
    EMBEDDING,
    FLOATS,
    HEAD,
    Checkpoint,
    StoredAdapter,
    TrainedRows,
    checked_tensors,
    split_off_tower,
    validated,
    validated_tower,
)
from jaxslide.checkpoints.new_tokens import rows_in, with_last_rows, with_room
from jaxslide.checkpoints.precision import expanded
from jaxslide.core.config import Config
from jaxslide.core.errors import CheckpointError
from jaxslide.core.quantization import Shape, matrix_shape, scale_name
from jaxslide.model.lora import ROWS, merge, projections
from jaxslide.model.new_tokens import TABLES
from jaxslide.model.weights import abstract_params
from jaxslide.storage import checksums
from jaxslide.storage.identity import Identity, first_difference
from jaxslide.storage.tensors import Blocks, Tensor, Tensors, blocks_of, same_bits
from jaxslide.storage.trees import tensor_name

# The first two follow from an adapter's own weights, and the last changes no result.
_FREE_SETTINGS = ("vocab_size", "tie_word_embeddings", "max_position_embeddings")
_TO_FORCE = "To apply it all the same, pass force_adapter=True (--force-adapter)."


def adaptable_modules(config: Config) -> dict[str, Shape]:
    """The outputs and inputs of each module that LoRA can adapt, by its name."""
    shapes = projections(abstract_params(config, jnp.dtype("float32")))
    return {tensor_name(path): shape for path, shape in shapes.items()}


def with_adapter(checkpoint: Checkpoint, adapter: StoredAdapter, where: str) -> Checkpoint:
    """Attach `adapter`, after checking that each of its modules has an A and a B that fit."""
    if checkpoint.adapter:
        raise CheckpointError(f"The model has an adapter already, so it cannot take {where} too.")
    own, _ = split_off_tower(adapter.tensors)
    expected = {}
    for module, (outputs, inputs) in adaptable_modules(checkpoint.config).items():
        rank = _rank(adapter.tensors, module)
        if rank is not None:
            expected[f"{module}.lora_A"] = jax.ShapeDtypeStruct((rank, inputs), jnp.float32)
            expected[f"{module}.lora_B"] = jax.ShapeDtypeStruct((outputs, rank), jnp.float32)
    if not expected:
        raise CheckpointError(f"{where} adapts no part of the text decoder. Leave it out.")
    rows = rows_in(own)
    tensors = checked_tensors(own, expected | _expected_rows(checkpoint, rows), where)
    if rows:
        size = adapter.vocab_size or checkpoint.config.vocab_size
        checkpoint = with_room(checkpoint, rows_in(tensors), size, where)
        adapter = adapter._replace(vocab_size=size)
    if checkpoint.vision:
        tensors = adapter.tensors | tensors
    return dataclasses.replace(checkpoint, adapter=adapter._replace(tensors=tensors))


def _expected_rows(checkpoint: Checkpoint, rows: Tensors) -> dict[str, jax.ShapeDtypeStruct]:
    """If any table has `rows` for new tokens, each one needs as many."""
    count = max((each.shape[0] for each in rows.values()), default=0)
    return {
        f"{table}.{ROWS}": jax.ShapeDtypeStruct((count, matrix_shape(weight)[1]), jnp.float32)
        for table in TABLES
        if count and (weight := checkpoint.tensors.get(f"{table}.weight"))
    }


def _rank(factors: Tensors, module: str) -> int | None:
    """The rank that either of a module's factors has, or None if it has neither."""
    if a := factors.get(f"{module}.lora_A"):
        return a.shape[0]
    if b := factors.get(f"{module}.lora_B"):
        return b.shape[-1]
    return None


def with_tower_merged(checkpoint: Checkpoint) -> Checkpoint:
    """Merge the tower's share of the adapter into its weights, since a loaded tower has no LoRA."""
    adapter, vision = checkpoint.adapter, checkpoint.vision
    if adapter is None or vision is None:
        return checkpoint
    rest, factors = split_off_tower(adapter.tensors)
    if not factors:
        return checkpoint
    return dataclasses.replace(
        checkpoint,
        adapter=adapter._replace(tensors=rest),
        vision=vision._replace(tensors=merged(vision.tensors, factors, adapter.alpha)),
        source_settings=checkpoint.source_settings.with_origin(tower_is_changed=True),
    )


def merged(weights: Tensors, factors: Tensors, alpha: float) -> Tensors:
    """Add LoRA's `factors` into `weights`, as each is read. New tokens' rows go in too."""

    def read(weight: Tensor, a: Tensor, b: Tensor) -> np.ndarray:
        scaled_b = b.read().astype(np.float32) * np.float32(alpha / a.shape[0])
        return np.asarray(merge(weight.read(), a.read(), scaled_b))

    tensors = dict(weights)
    rows = rows_in(factors)
    for table, values in rows.items():
        tensors[f"{table}.weight"] = with_last_rows(weights[f"{table}.weight"], values)
    for module in {name.rpartition(".")[0] for name in factors} - rows.keys():
        weight = weights.get(f"{module}.weight")
        a = factors.get(f"{module}.lora_A")
        b = factors.get(f"{module}.lora_B")
        if weight is None or a is None or b is None or not _shapes_agree(weight, a, b):
            raise CheckpointError(f"The adapter's {module} does not fit the model. Check its base.")
        tensors[f"{module}.weight"] = Tensor(
            weight.shape, weight.dtype, partial(read, weight, a, b)
        )
    return tensors


def _shapes_agree(weight: Tensor, a: Tensor, b: Tensor) -> bool:
    """Whether `b @ a` exists and has the weight's shape."""
    return a.shape[:1] == b.shape[1:] and weight.shape == (b.shape[0], *a.shape[1:])


def with_whole_tables(checkpoint: Checkpoint) -> Checkpoint:
    """If the adapter replaces a table and also has new tokens, make it replace each table whole.

    PEFT takes a table's rows or all of it, and not both.
    """
    adapter = checkpoint.adapter
    if adapter is None or not {EMBEDDING, HEAD} & set(adapter.replaced):
        return checkpoint
    rows = {name: each for name, each in adapter.tensors.items() if name.endswith(ROWS)}
    tables = {f"{table}.weight" for table in rows_in(rows)}
    floats = merged(expanded(checkpoint).tensors, rows, adapter.alpha)
    tensors = checkpoint.tensors | {name: floats[name] for name in tables}
    for name in tables:
        tensors.pop(scale_name(name), None)
    factors = {name: each for name, each in adapter.tensors.items() if name not in rows}
    adapter = adapter._replace(
        tensors=factors, replaced=tuple(sorted({*adapter.replaced, *tables}))
    )
    return dataclasses.replace(checkpoint, tensors=tensors, adapter=adapter)


def replaced_weights(checkpoint: Checkpoint) -> Tensors:
    """The weights that belong to the checkpoint's adapter, in floats."""
    floats = expanded(checkpoint).tensors
    names = checkpoint.adapter.replaced if checkpoint.adapter else ()
    return {name: floats.get(name) or floats[EMBEDDING] for name in names}  # a head may be tied


def with_replacements(
    checkpoint: Checkpoint, weights: Tensors, rows: dict[str, TrainedRows], where: str
) -> tuple[Checkpoint, tuple[str, ...]]:
    """Put an adapter's whole `weights` and single `rows` into the checkpoint, as PEFT would.

    The second result names the decoder's weights that have changed.
    """
    new, new_in_tower = split_off_tower(weights)
    checkpoint = _with_tower_weights(checkpoint, new_in_tower, where)
    if not new and not rows:
        return checkpoint, ()

    is_tied = checkpoint.config.tie_word_embeddings
    base = expanded(checkpoint).tensors
    base.setdefault(HEAD, base[EMBEDDING])
    if is_tied and EMBEDDING in rows:  # PEFT gives a tied head the embedding's trained rows
        rows = {HEAD: rows[EMBEDDING]} | rows
    for name, trained in rows.items():
        new[name] = _with_rows(new.get(name) or base.get(name), trained, f"{where}: {name}")
    names = tuple(sorted(new))

    # Replacing one of a tied pair leaves the other as it was.
    if is_tied and (EMBEDDING in new or HEAD in new):
        new.setdefault(HEAD, base[HEAD])
        is_tied = same_bits(new.get(EMBEDDING, base[EMBEDDING]), new[HEAD])
        if is_tied:
            del new[HEAD]

    tensors = checkpoint.tensors | new
    for name in new:  # a replacement is in floats
        tensors.pop(scale_name(name), None)
    vocab_size, _ = matrix_shape(tensors[EMBEDDING])
    config = checkpoint.config.replace(vocab_size=vocab_size, tie_word_embeddings=is_tied)
    changed = dataclasses.replace(checkpoint, config=config, tensors=tensors)
    return validated(changed, f"The model with {where}"), names


def _with_tower_weights(checkpoint: Checkpoint, weights: Tensors, where: str) -> Checkpoint:
    if checkpoint.vision is None or not weights:
        return checkpoint
    tensors = checkpoint.vision.tensors | weights
    hidden_size = checkpoint.config.hidden_size
    return dataclasses.replace(
        checkpoint,
        vision=validated_tower(checkpoint.vision.config, hidden_size, tensors, where),
        source_settings=checkpoint.source_settings.with_origin(tower_is_changed=True),
    )


def _with_rows(weight: Tensor | None, trained: TrainedRows, label: str) -> Tensor:
    """Put trained rows into `weight`. Rows past its end make it longer, if they leave no gap."""
    if weight is None or weight.shape[1:] != trained.values.shape[1:]:
        raise CheckpointError(f"{label} does not fit the model. Check the adapter's base.")
    old_count = weight.shape[0]
    count = old_count + len({index for index in trained.indices if index >= old_count})
    if max(trained.indices, default=0) >= count:
        raise CheckpointError(
            f"{label} was resized, and not all of its new rows were saved. Save the adapter again "
            "with save_embedding_layers=True."
        )
    shape = (count, *weight.shape[1:])
    dtype = weight.dtype if weight.dtype == trained.values.dtype else np.dtype(np.float32)

    def read() -> np.ndarray:
        array = np.empty(shape, dtype)
        array[:old_count] = weight.read()
        array[trained.indices] = trained.values.read()
        return array

    return Tensor(shape, dtype, read)


def identity_of_base(checkpoint: Checkpoint) -> Identity:
    """What an adapter records of its base. This reads all of the decoder's weights."""
    widened = rows_in(checkpoint.adapter.tensors) if checkpoint.adapter else {}
    sums = {
        _identity_key(name, tensor): _total(starmap(_checksum, tensor.blocks()))
        for name, tensor in checkpoint.tensors.items()
        if tensor.dtype.name in FLOATS and name.partition(".")[0] not in widened
    }
    return {"gguf": checkpoint.source_settings.origin.get("gguf")} | sums


def checking_base(checkpoint: Checkpoint, where: str) -> Checkpoint:
    """Make each weight raise when it is read, unless the adapter was trained on that weight."""
    base = checkpoint.adapter.base_identity if checkpoint.adapter else None
    # A GGUF file is read as floats, but its values are rounded in a precision of its own.
    if not base or base.get("gguf") != checkpoint.source_settings.origin.get("gguf"):
        return checkpoint

    def check(name: str, tensor: Tensor, shares: Iterable[int]) -> None:
        if first_difference(base, {_identity_key(name, tensor): _total(shares)}):
            raise CheckpointError(
                f"The adapter was trained on other weights than those of {where}: {name} differs. "
                f"Load it on its own base. {_TO_FORCE}"
            )

    def read(name: str, tensor: Tensor) -> np.ndarray:
        array = tensor.read()
        check(name, tensor, starmap(_checksum, blocks_of(array)))
        return array

    def read_blocks(name: str, tensor: Tensor) -> Blocks:
        shares = []
        for rows, block in tensor.blocks():
            shares.append(_checksum(rows, block))
            yield rows, block
        check(name, tensor, shares)

    checking = {
        name: tensor._replace(
            read=partial(read, name, tensor),
            read_blocks=partial(read_blocks, name, tensor),
            read_shards=None,
        )
        for name, tensor in checkpoint.tensors.items()
        if tensor.dtype.name in FLOATS and _identity_key(name, tensor) in base
    }
    return dataclasses.replace(checkpoint, tensors=checkpoint.tensors | checking)


def check_is_all_in_adapter(whole: Checkpoint, base: Checkpoint, where: str) -> None:
    """Raise if taking the adapter out of a `whole` model, to put it on `base`, loses a change."""
    if change := _change_to_base(
        whole, dataclasses.asdict(base.config), with_tower=bool(base.vision)
    ):
        raise CheckpointError(
            f"{where} differs from this base in more than its adapter: {change}. Load it by "
            f"itself. {_TO_FORCE}"
        )


def check_peft_keeps_all(checkpoint: Checkpoint, base: Config | None) -> None:
    """Raise if the checkpoint differs from its base in a way that PEFT's format cannot hold.

    `base` is the config of the model that the adapter is to name, if that is within reach.
    """
    origin = checkpoint.source_settings.origin
    settings = dataclasses.asdict(base) if base else origin.get("config", {})
    if change := _change_to_base(checkpoint, settings, with_tower=bool(checkpoint.vision)):
        raise CheckpointError(
            f"The peft format holds only the adapter, and would lose a change to its base: "
            f"{change}. Use the orbax or the hf format, which keep it."
        )


def _change_to_base(
    checkpoint: Checkpoint, base_config: dict[str, Any], with_tower: bool
) -> str | None:
    """How the checkpoint differs from its base outside its adapter, in words, if it does."""
    ours = dataclasses.asdict(checkpoint.config)
    theirs = {name: value for name, value in base_config.items() if name not in _FREE_SETTINGS}
    if name := first_difference(theirs, ours):
        return f"{name} is {ours[name]}, and the base has {theirs[name]}"
    if with_tower and checkpoint.source_settings.origin.get("tower_is_changed"):
        return "trained weights have been put into the vision tower"
    return None


def _identity_key(name: str, tensor: Tensor) -> str:
    return f"{name}{list(tensor.shape)}"  # the shape tells int8's scales from int4's


def _checksum(rows: slice, block: np.ndarray) -> int:
    """A block's share of its tensor's checksum."""
    corner = [rows.start] + [0] * (block.ndim - 1)
    return checksums.checksum(block.astype(jnp.bfloat16, copy=False), corner)


def _total(shares: Iterable[int]) -> str:
    return f"{checksums.add(shares):016x}"
