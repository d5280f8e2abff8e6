"""Several hosts that run one program, and succeed or fail together."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from jaxslide.core.errors import CheckpointError

_BLOCK = 4096  # messages are padded to a multiple, since each length compiles a program


@dataclass(frozen=True)
class Hosts:
    """The hosts that take part in a job: all `count` of them, or this one alone.

    Each of them must make the same calls, in the same order.
    """

    count: int = 1

    @classmethod
    def holding(cls, tree: PyTree) -> "Hosts":
        """The hosts that hold `tree`: this one alone if it has every shard, and otherwise all."""
        leaves = jax.tree.leaves(tree)
        is_local = all(getattr(leaf, "is_fully_addressable", True) for leaf in leaves)
        return cls(1 if is_local else jax.process_count())

    @property
    def is_first(self) -> bool:
        return self.count == 1 or jax.process_index() == 0

    def on_each(self, action: Callable[[], Any]) -> list[Any]:
        """Run `action` on every host, and return all results, which must suit JSON.

        If it raises on one host, this raises on all.
        """
        if self.count == 1:
            return [action()]
        try:
            result = action()
        except Exception as error:
            _exchange({"error": str(error)})
            raise
        outcomes = _exchange({"result": result})
        for host, outcome in enumerate(outcomes):
            if "error" in outcome:
                raise CheckpointError(f"Host {host} failed: {outcome['error']}")
        return [outcome["result"] for outcome in outcomes]

    def on_first(self, action: Callable[[], Any]) -> Any:
        """Run `action` on the first host alone, and return its result on all of them."""
        return self.on_each(action if self.is_first else lambda: None)[0]


def _exchange(value: Any) -> list[Any]:
    """Send `value` to every host, and return what each one sent."""
    text = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    length = math.ceil(longest / _BLOCK) * _BLOCK
    padded = np.frombuffer(text.ljust(length), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]
