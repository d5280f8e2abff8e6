"""The chips that `plan` knows, and what the environment says about this machine."""

import os
from pathlib import Path
from typing import NamedTuple

# jaxlib reads either, and refuses both at once.
_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_DEFAULT_FRACTION = 0.75
HIGHEST_FRACTION = 0.95  # the driver and the compiled programs need the rest


class Device(NamedTuple):
    platform: str
    gigabytes: float
    gigabytes_per_second: float
    dtype: str = "bfloat16"


DEVICES = {
    "v4": Device("tpu", 32, 1200),
    "v5e": Device("tpu", 16, 819),
    "v5p": Device("tpu", 95, 2765),
    "v6e": Device("tpu", 32, 1638),
    "t4": Device("gpu", 16, 320, "float32"),
    "l4": Device("gpu", 24, 300),
    "a100": Device("gpu", 40, 1555),
    "h100": Device("gpu", 80, 3350),
}


def gpu_memory_fraction() -> float:
    """The share of a GPU's memory that JAX uses, given this process's environment."""
    name = _fraction_variable()
    text = os.environ.get(name) or _DEFAULT_FRACTION
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{name} must be a number such as 0.9, not {text!r}.") from None


def how_to_raise_fraction() -> str:
    return f"set {_fraction_variable()}={HIGHEST_FRACTION} before JAX starts"


def _fraction_variable() -> str:
    return next(filter(os.environ.get, _FRACTION_VARIABLES), _FRACTION_VARIABLES[0])


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxslide" / name
