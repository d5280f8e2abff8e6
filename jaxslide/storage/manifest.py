"""The file that says what a folder holds, and in which version of its format."""

from pathlib import Path
from typing import Any

from jaxslide.core.errors import CheckpointError
from jaxslide.storage.files import read_json

MANIFEST = "jaxslide.json"


def read_manifest(folder: Path, kind: str, newest_version: int) -> dict[str, Any]:
    """The description of something that jaxslide stored, if this release can open it."""
    if not (folder / MANIFEST).is_file():
        raise CheckpointError(f"{folder} is not a saved {kind}: it has no {MANIFEST}.")
    manifest = read_json(folder / MANIFEST)
    if manifest.get("format") != kind:
        raise CheckpointError(f"{folder} holds a saved {manifest.get('format')}, not a {kind}.")
    version = manifest.get("version")
    if not isinstance(version, int) or not 1 <= version <= newest_version:
        raise CheckpointError(
            f"{folder} has format version {version}, and this jaxslide reads up to "
            f"{newest_version}. Upgrade jaxslide to open a newer format."
        )
    return manifest


def holds(folder: Path, kind: str) -> bool:
    """Whether jaxslide stored something of this kind in `folder`."""
    try:
        return read_json(folder / MANIFEST).get("format") == kind
    except CheckpointError:
        return False
