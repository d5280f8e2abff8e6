"""Writing folders so that nothing is ever lost."""

import contextlib
import ctypes
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from jaxslide.core.errors import CheckpointError
from jaxslide.storage.files import PathLike, full_path


def check_destination(
    path: PathLike, kind: str, overwrite: bool, is_replaceable: Callable[[Path], bool]
) -> Path:
    """`path` in full, if it is new, or empty, or an earlier `kind` that may be overwritten."""
    try:
        folder = full_path(path)
        is_empty = folder.is_dir() and all(entry.match(".*.partial") for entry in folder.iterdir())
    except OSError as error:
        raise CheckpointError(f"Cannot write {path}: {error.strerror}. Choose another.") from None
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
