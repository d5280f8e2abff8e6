"""Single files, as people save them."""

import json
import os
from pathlib import Path
from typing import Any

from jaxslide.core.errors import CheckpointError

PathLike = str | os.PathLike[str]
_MAX_JSON_BYTES = 64 << 20


def expand_path(path: PathLike) -> Path:
    """`path` with a leading `~` replaced by the home folder."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise CheckpointError(
            f"{path} begins with the home folder of a user who does not exist. For your own, "
            "write ~/ with the slash."
        ) from None


def full_path(path: PathLike) -> Path:
    # Before Python 3.13, `Path.resolve` raises RuntimeError at a loop of links.
    return Path(os.path.realpath(expand_path(path)))


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise CheckpointError(f"{path} is over the limit of 64 MiB for a JSON file.")
        check_not_lfs_pointer(path)
        value = json.loads(path.read_bytes())  # from bytes, json detects a BOM and UTF-16
    except (OSError, json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise CheckpointError(f"Cannot read {path}: {error}. Repair or fetch it again.") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object. Repair or fetch it again.")
    return value


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def check_not_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise CheckpointError(
                f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` there."
            )
