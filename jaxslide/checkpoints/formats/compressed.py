"""The "pack-quantized" form of compressed-tensors, in which Google publishes its w4a16 models.

In place of its `weight`, a module has a `weight_scale` for each 32 inputs of an output, and a
`weight_packed` with eight integers in each int32. The lowest four bits are the first integer, and
each is stored 8 too high. Those are int4's integers and scales in another layout.
"""

import warnings
from functools import partial

import numpy as np

from jaxslide.checkpoints.formats.hf_config import COMPRESSED, Json, quantization_settings, section
from jaxslide.core.errors import CheckpointError
from jaxslide.core.quantization import GROUP, INT4
from jaxslide.storage.tensors import Tensor, Tensors

PACKED = ".weight_packed"
SHAPE = ".weight_shape"  # says nothing that the config does not
_SCALE = ".weight_scale"
_FORMAT = "pack-quantized"
_PER_INT32 = 8
# name: (compressed-tensors' default, the values that are supported)
_WEIGHT_SETTINGS: dict[str, tuple[object, list]] = {
    "num_bits": (8, [4]),
    "type": ("int", ["int"]),
    "symmetric": (True, [True]),
    "strategy": (None, [None, "group"]),
    "group_size": (None, [GROUP]),
    "dynamic": (False, [False]),
    "actorder": (None, [None, False, "weight", "static"]),  # these leave the inputs in order
}
_MUST_BE_OFF = ("kv_cache_scheme", "transform_config", "input_activations", "output_activations")


def is_packed(top: Json) -> bool:
    """Whether a config.json is that of such a model. Raises for a kind that int4 cannot hold."""
    settings = quantization_settings(top)
    if settings.get("quant_method") != COMPRESSED:
        return False
    _require("format", settings.get("format"), [_FORMAT])
    sparsity = section(settings, "sparsity_config")
    _require("sparsity_config's format", sparsity.get("format"), [None, "dense"])
    groups = section(settings, "config_groups")
    for name in groups:
        group = section(groups, name)
        _require("format", group.get("format"), [None, _FORMAT])
        for key in _MUST_BE_OFF:
            _require(key, group.get(key) or settings.get(key) or None, [None])
        for key, (default, supported) in _WEIGHT_SETTINGS.items():
            _require(key, section(group, "weights").get(key, default), supported)
    return True


def _require(key: str, value: object, supported: list) -> None:
    if value not in supported:
        raise CheckpointError(
            f"It is already quantized by {COMPRESSED}, with {key}={value!r:.60}. Only symmetric "
            f"4-bit weights in groups of {GROUP} are read, as in Google's w4a16 models. Use one of "
            "those, or the unquantized checkpoint."
        )


def unpacked(tensors: Tensors, where: str) -> Tensors:
    """The same tensors, with int4's integers and scales in place of each packed matrix."""
    result = dict(tensors)
    for module in [name.removesuffix(PACKED) for name in tensors if name.endswith(PACKED)]:
        packed = result.pop(module + PACKED)
        scales = result.pop(module + _SCALE, None)
        if scales is None or not _belong_together(packed, scales):
            raise CheckpointError(
                f"{where}: {module}{PACKED} lacks a {_SCALE[1:]} for each {GROUP} of its inputs. "
                "Fetch it again, or check its config."
            )
        outputs, groups = scales.shape
        shape, scale_shape = INT4.shapes((outputs, groups * GROUP))
        read_scales = partial(_read_scales, scales, module, where)
        result[f"{module}.weight"] = Tensor(shape, INT4.dtype, partial(_read_integers, packed))
        result[f"{module}.scale"] = Tensor(scale_shape, np.dtype(np.float16), read_scales)
    return result


def _belong_together(packed: Tensor, scales: Tensor) -> bool:
    if len(scales.shape) != 2:
        return False
    outputs, groups = scales.shape
    return packed.shape == (outputs, groups * GROUP // _PER_INT32)


def _read_integers(packed: Tensor) -> np.ndarray:
    words = np.ascontiguousarray(packed.read().T)
    nibbles = np.empty((len(words), _PER_INT32, words.shape[1]), np.uint8)
    for place in range(_PER_INT32):
        nibbles[:, place] = (words >> 4 * place) & 15
    nibbles ^= 8  # subtracts 8, in two's complement
    return nibbles.reshape(-1, GROUP, words.shape[1]).view(INT4.dtype)


def _read_scales(scales: Tensor, module: str, where: str) -> np.ndarray:
    """The scales in float16, which holds every bfloat16 from 2**-17 to 65,280 exactly."""
    exact = scales.read().T.astype(np.float32, order="C")
    largest = np.abs(exact).max()
    with np.errstate(over="ignore", invalid="ignore"):
        halves = exact.astype(np.float16)
        error = np.abs(halves - exact).max()
    if error > largest * np.finfo(np.float16).eps:
        raise CheckpointError(
            f"{where}: the scales of {module} go up to {largest:.1e}, and int4's float16 scales "
            "cannot hold them. Use the unquantized checkpoint."
        )
    if error > 0:
        warnings.warn(
            f"{where} has scales that float16 does not hold exactly. They are rounded, by less "
            "than a thousandth of the largest scale of their matrix.",
            stacklevel=2,
        )
    return halves
