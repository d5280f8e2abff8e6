"""The file that says what a folder holds, and in which version of its format."""

import hashlib
import json
from typing import Any

from jaxslide.core.errors import CheckpointError
from jaxslide.storage.folders import finish_writing
from jaxslide.storage.paths import StoredPath, read_json, write_json

MANIFEST = "jaxslide.json"


def write_manifest(folder: StoredPath, kind: str, version: int, details: dict[str, Any]) -> None:
    # Through JSON and back, so that the checksum sorts the keys as a reader will: as strings.
    manifest = json.loads(json.dumps({"format": kind, "version": version, **details}))
    write_json(folder / MANIFEST, manifest | {"sha256": _digest(manifest)})


def read_manifest(folder: StoredPath, kind: str, newest_version: int) -> dict[str, Any]:
    """The manifest of `folder`. Raises unless that holds a `kind` that this release can open."""
    finish_writing(folder)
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
    digest = manifest.pop("sha256", None)
    if version > 1 and digest != _digest(manifest):
        raise CheckpointError(
            f"{folder / MANIFEST} is damaged or was edited: it does not match its checksum. "
            "Copy it again."
        )
    return manifest


def holds(folder: StoredPath, kind: str) -> bool:
    """Whether jaxslide stored something of this kind in `folder`."""
    finish_writing(folder)
    try:
        return read_json(folder / MANIFEST).get("format") == kind
    except CheckpointError:
        return False


def _digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
