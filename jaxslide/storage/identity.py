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
    """Numbers that another device or compiler may round differently."""
    return {"values": list(values), "tolerances": list(tolerances)}


def as_stored(identity: Identity) -> Identity:
    """With lists for tuples, and Python's numbers for NumPy's."""
    return json.loads(json.dumps(identity, default=lambda number: number.item()))


def first_difference(saved: Identity, ours: Identity) -> str | None:
    """The name of a part that differs. One that a side lacks, as an earlier release may, cannot."""
    shared = [name for name in ours if name in saved]
    saved, ours = (as_stored({name: side[name] for name in shared}) for side in (saved, ours))
    return next((name for name in shared if not _agree(saved[name], ours[name])), None)


def _agree(saved: Any, ours: Any) -> bool:
    if not all(isinstance(part, dict) and "tolerances" in part for part in (saved, ours)):
        return saved == ours
    return len(saved["values"]) == len(ours["values"]) and bool(
        np.isclose(saved["values"], ours["values"], 0, ours["tolerances"], equal_nan=True).all()
    )
