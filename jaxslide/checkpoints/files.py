"""Reading JSON as people save it, and writing folders so that nothing is ever lost."""

import contextlib
import ctypes
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from jaxslide.core.errors import CheckpointError

PathLike = str | os.PathLike[str]
MANIFEST = "jaxslide.json"
_MAX_JSON_BYTES = 64 << 20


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


def check_destination(
    path: PathLike, kind: str, overwrite: bool, is_replaceable: Callable[[Path], bool]
) -> Path:
    """`path` in full, if it is new, or empty, or an earlier `kind` that may be overwritten."""
    folder = Path(path).expanduser().resolve()
    is_empty = folder.is_dir() and all(entry.match(".*.partial") for entry in folder.iterdir())
    if folder.exists() and not is_empty:
        if not (folder.is_dir() and is_replaceable(folder)):
            raise CheckpointError(
                f"{folder} exists and is not a {kind}, so it is never overwritten. "
                "Choose a new folder."
            )
        if not overwrite:
            raise CheckpointError(
                f"{folder} already holds a {kind}. Choose a new folder, or replace it with "
                "overwrite=True (--overwrite)."
            )
    return folder


@contextlib.contextmanager
def atomic_folder(folder: Path, owned: tuple[str, ...]) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `folder`, whole or not at all.

    Of what `folder` holds now, only the entries that match a pattern in `owned` are dropped.
    """
    staging = folder.with_name(f".{folder.name}.partial")
    new, old = staging / "new", staging / "old"
    try:
        staging.mkdir(parents=True, exist_ok=True)
        with FileLock(staging / "lock", timeout=0):
            try:
                if old.exists() and not folder.exists():  # killed between two renames
                    old.rename(folder)
                for leftover in (new, old):
                    shutil.rmtree(leftover, ignore_errors=True)
                new.mkdir()
                yield new
                _flush(new)
                if folder.exists():
                    _keep_other_files(folder, new, owned)
                    _swap(new, folder, spare=old)
                else:
                    new.rename(folder)
            finally:
                if folder.exists() or not old.exists():
                    shutil.rmtree(staging, ignore_errors=True)
    except Timeout:
        raise CheckpointError(f"Another process is writing {folder}. Wait for it.") from None
    except OSError as error:
        raise CheckpointError(f"Cannot write {folder}, so it is unchanged: {error}") from error


def _flush(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


def _keep_other_files(old: Path, new: Path, owned: tuple[str, ...]) -> None:
    def link(source: PathLike, target: PathLike) -> None:
        try:
            os.link(source, target, follow_symlinks=False)
        except OSError:
            shutil.copy2(source, target, follow_symlinks=False)

    for entry in old.iterdir():
        if any(map(entry.match, owned)) or (new / entry.name).exists():
            continue
        if entry.is_dir() and not entry.is_symlink():
            shutil.copytree(entry, new / entry.name, symlinks=True, copy_function=link)
        else:
            link(entry, new / entry.name)


def _swap(new: Path, folder: Path, spare: Path) -> None:
    """Exchange in one step where the system can; elsewhere the old folder waits at `spare`."""
    exchange = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    cwd, rename_exchange = -100, 2
    if exchange and exchange(cwd, bytes(new), cwd, bytes(folder), rename_exchange) == 0:
        return
    folder.rename(spare)
    try:
        new.rename(folder)
    except BaseException:
        spare.rename(folder)
        raise
