"""What the readers of training records share."""

from typing import Any, NamedTuple

_TRUTH = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}


class LeftOut(NamedTuple):
    """A record that asks not to be learned. `reason` follows a count of such records."""

    reason: str


def is_true(flag: Any, name: str) -> bool:
    if (truth := _TRUTH.get(str(flag).strip().lower())) is None:
        raise ValueError(f"{name} is {flag!r:.40}. Give 1 to learn, 0 not to, or remove it.")
    return truth


def check_string(value: Any, name: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{name} must be a non-empty string, not {value!r:.40}.")
    return value


def pop_system_prompt(fields: dict[str, Any]) -> str | None:
    for name in ("system", "system_prompt"):
        if str(value := fields.pop(name, "")).strip():
            return check_string(value, name)
    return None
