"""`Identity`: what a stored result was made from, so that nothing else continues it.

Saved caches, runs, batch files and adapters all keep one. Data is known by its contents, and never
by its path. Code is known by its behaviour: by numbers that it gives, which survive an upgrade of
JAX as its text would not.
"""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

Identity = dict[str, Any]
"""Named parts. Each is a JSON value, a `digest`, or a `behaviour`."""


def digest(contents: bytes | str) -> str:
    data = contents if isinstance(contents, bytes) else contents.encode(errors="surrogatepass")
    return hashlib.sha256(data).hexdigest()


def behaviour(values: Sequence[float], tolerances: Sequence[float]) -> dict[str, list[float]]:
    """A part made of numbers, which another device or compiler may round a little differently."""
    return {"values": list(values), "tolerances": list(tolerances)}


def as_stored(identity: Identity) -> Identity:
    """`identity` as it comes back from JSON: with lists for tuples, and no numbers of NumPy's."""
    return json.loads(json.dumps(identity, default=lambda number: number.item()))


def first_difference(saved: Identity, ours: Identity) -> str | None:
    """The name of the first part that differs, or None.

    A part that only one side has is skipped, since an earlier release recorded fewer.
    """
    for name in ours:
        if name in saved:
            pair = as_stored({"saved": saved[name], "ours": ours[name]})
            if not _agree(pair["saved"], pair["ours"]):
                return name
    return None


def _agree(saved: Any, ours: Any) -> bool:
    if not (_is_behaviour(saved) and _is_behaviour(ours)):
        return saved == ours
    if len(saved["values"]) != len(ours["values"]):
        return False
    is_close = np.isclose(
        saved["values"], ours["values"], rtol=0, atol=ours["tolerances"], equal_nan=True
    )
    return bool(is_close.all())


def _is_behaviour(part: Any) -> bool:
    return isinstance(part, dict) and "tolerances" in part
