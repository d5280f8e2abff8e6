"""Checking that a checkpoint has exactly the tensors that its config calls for."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxslide.checkpoints.checkpoint import FLOATS, Checkpoint
from jaxslide.core.config import Config
from jaxslide.core.errors import CheckpointError
from jaxslide.core.quantization import SCHEMES, quantization_of, scale_name
from jaxslide.core.roles import roles_of
from jaxslide.model.weights import abstract_params
from jaxslide.storage.tensors import Tensor, Tensors, blocks
from jaxslide.storage.trees import named_leaves


def expected_tensors(config: Config) -> dict[str, Any]:
    """The name, shape and dtype of each tensor of a model in floats."""
    return named_leaves(abstract_params(config, jnp.dtype("float32")))


def validated(checkpoint: Checkpoint, where: str) -> Checkpoint:
    """The checkpoint, once it has exactly the tensors that its config calls for."""
    expected = expected_tensors(checkpoint.config)
    # A model may mix floats, int8 and int4, so each matrix is judged by itself.
    for name, role in roles_of(expected).items():
        if role.narrowest is None or not {name, scale_name(name)} <= checkpoint.tensors.keys():
            continue
        if quantize := quantization_of([checkpoint.tensors[name]]):
            shape, scale_shape = SCHEMES[quantize].shapes(expected[name].shape)
            expected[name] = jax.ShapeDtypeStruct(shape, SCHEMES[quantize].dtype)
            expected[scale_name(name)] = jax.ShapeDtypeStruct(scale_shape, jnp.float32)
    tensors = checked_tensors(checkpoint.tensors, expected, where)
    return dataclasses.replace(checkpoint, tensors=tensors)


def checked_tensors(tensors: Tensors, expected: Mapping[str, Any], where: str) -> Tensors:
    """Compare names, shapes and dtypes now; values are checked as they are read."""
    for name, tensor in tensors.items():
        is_expected_int = name in expected and expected[name].dtype == tensor.dtype
        if not is_expected_int and tensor.dtype.name not in FLOATS:
            raise CheckpointError(
                f"{where} is already quantized: {name} is {tensor.dtype}. "
                "Use the unquantized checkpoint."
            )
    if missing := sorted(expected.keys() - tensors.keys()):
        raise CheckpointError(
            f"{where} is missing {listed(missing)}. Fetch it again, or check its config."
        )
    if unexpected := sorted(tensors.keys() - expected.keys()):
        raise CheckpointError(
            f"{where} has unexpected {listed(unexpected)}, which Gemma 3 with its config would "
            "not use. Use an unmodified, unquantized checkpoint, or check its config."
        )
    for name, tensor in tensors.items():
        if tensor.shape != expected[name].shape:
            raise CheckpointError(
                f"{where}: {name} has shape {list(tensor.shape)}, and the config calls for "
                f"{list(expected[name].shape)}. Check that the config belongs to these weights."
            )
    return {name: _finite(tensor, f"{where}: {name}") for name, tensor in tensors.items()}


def listed(names: list[str]) -> str:
    if len(names) == 1:
        return f"tensor {names[0]}"
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"tensors {', '.join(names[:3])}{more}"


def _finite(tensor: Tensor, label: str) -> Tensor:
    if tensor.has_checksum:  # it was checked when it was saved
        return tensor

    def check(array: Any, is_finite: Callable[[Any], Any]) -> Any:
        if array.dtype.name in FLOATS and not is_finite(array):
            raise CheckpointError(
                f"{label} holds NaN or infinity. Fetch it again, or go back to an earlier "
                "checkpoint of the run that diverged."
            )
        return array

    if tensor.as_int4:
        integers, scales = tensor.as_int4
        tensor = tensor._replace(as_int4=(integers, _finite(scales, label)))
    return tensor.then(
        partial(check, is_finite=_is_finite_on_host), partial(check, is_finite=_is_finite_on_mesh)
    )


def _is_finite_on_host(array: np.ndarray) -> bool:
    # Without its sign, a non-finite float has greater bits than every finite one. Comparing
    # integers is many times faster than NumPy's bfloat16 arithmetic.
    unsigned = np.dtype(f"u{array.itemsize}")
    infinity = np.array(np.inf, array.dtype).view(unsigned)
    magnitude = np.iinfo(unsigned).max >> 1
    return all((block & magnitude).max() < infinity for block in blocks(array.view(unsigned)))


@jax.jit
def _is_finite_on_mesh(array: Array) -> Bool[Array, ""]:
    return jnp.isfinite(array).all()
