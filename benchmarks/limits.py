"""The device's limits and the model's shape, for a process that must not hold the device itself."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from engines import VECTOR_INSTRUCTIONS


class Setting:
    def describe(self, source: str) -> dict[str, Any]:
        import jax

        from jaxslide.bench import roofline
        from jaxslide.checkpoints.reading import describe
        from jaxslide.checkpoints.sources import locate

        dtypes = map(jax.numpy.dtype, ("float32", "bfloat16"))
        info = Path("/proc/cpuinfo")
        flags = dict.fromkeys(info.read_text().split() if info.exists() else ())
        return {
            "device": f"{roofline.device_name()}, JAX {jax.__version__}",
            "instructions": [flag for flag in flags if re.match(VECTOR_INSTRUCTIONS, flag)],
            "limits": [max(rates) for rates in zip(*map(roofline.measure, dtypes), strict=True)],
            "config": dataclasses.asdict(describe(locate(source)).config),
        }
