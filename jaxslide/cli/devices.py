"""The chips that `plan` knows, with their makers' figures."""

from typing import NamedTuple


class Device(NamedTuple):
    gigabytes: float
    gigabytes_per_second: float
    dtype: str = "bfloat16"


DEVICES = {
    "v4": Device(32, 1200),
    "v5e": Device(16, 819),
    "v5p": Device(95, 2765),
    "v6e": Device(32, 1638),
    "t4": Device(16, 320, "float32"),
    "l4": Device(24, 300),
    "a100": Device(40, 1555),
    "h100": Device(80, 3350),
}
