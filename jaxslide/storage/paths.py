"""Paths and single files, on this machine or in a bucket."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from etils import epath

from jaxslide.core.errors import CheckpointError
from jaxslide.storage import gcs

PathLike = str | os.PathLike[str]
"""A path, as a string or a `pathlib.Path`."""
StoredPath: TypeAlias = Path | epath.Path
"""A `Path` is on this machine, and an `epath.Path` is in a bucket."""

# `Path` turns the two slashes into one. A single letter is a drive on Windows.
_URL = re.compile(r"(?P<scheme>[A-Za-z][\w+.-]+):/+(?P<rest>.*)")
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


def stored_path(path: PathLike) -> StoredPath:
    """A local path or a gs:// URL. No other URL is ever taken for the name of a folder."""
    url = _URL.fullmatch(os.fspath(path))
    if url is None:
        return expand_path(path)
    if url["scheme"].lower() != "gs":
        raise CheckpointError(
            f"{path} is not supported: the only scheme is gs://, not {url['scheme']}://. Use a "
            "local or mounted folder, or name a model on the Hub as owner/name."
        )
    return gcs.open_path(url["rest"])


def full_path(path: PathLike) -> StoredPath:
    """`stored_path`, absolute and without links."""
    stored = stored_path(path)
    # Before Python 3.13, `Path.resolve` raises RuntimeError at a loop of links.
    return Path(os.path.realpath(stored)) if isinstance(stored, Path) else stored


def local_copy(path: StoredPath) -> Path:
    """For libraries that read only local files."""
    return path if isinstance(path, Path) else gcs.download(path)


def files_under(folder: StoredPath) -> Iterator[str]:
    """The relative name of each file at any depth. A link counts as a file, and is not followed."""
    if not isinstance(folder, Path):
        yield from gcs.files_under(folder)
        return
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        for name in files + links:
            yield Path(parent, name).relative_to(folder).as_posix()


def move_file(source: StoredPath, target: StoredPath) -> None:
    """Replace `target` in one step."""
    if isinstance(source, Path):
        target.parent.mkdir(parents=True, exist_ok=True)
        source.replace(target)
    else:
        gcs.move(source, target)


def remove_file(path: StoredPath, up_to: StoredPath) -> None:
    """Remove a file if it is there, and the folders below `up_to` that this leaves empty."""
    if not isinstance(path, Path):
        with contextlib.suppress(FileNotFoundError):
            gcs.remove(path)
        return
    path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        for parent in path.relative_to(up_to).parents[:-1]:
            (up_to / parent).rmdir()


def os_error(error: ValueError) -> OSError:
    """TensorStore reports every failure as a ValueError, with pages of details in brackets."""
    if code := re.search(r"os_error_code='(\d+)'", str(error)):
        return OSError(int(code[1]), os.strerror(int(code[1])))
    return OSError(str(error).partition(" [")[0])


def read_json(path: StoredPath) -> dict[str, Any]:
    try:
        check_not_lfs_pointer(path)
        with path.open("rb") as file:
            data = file.read(_MAX_JSON_BYTES + 1)
        if len(data) > _MAX_JSON_BYTES:
            raise CheckpointError(f"{path} is over the limit of 64 MiB for a JSON file.")
        value = json.loads(data)  # from bytes, json detects a BOM and UTF-16
    except (OSError, json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise CheckpointError(f"Cannot read {path}: {error}. Repair or fetch it again.") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object. Repair or fetch it again.")
    return value


def write_json(path: StoredPath, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def check_not_lfs_pointer(path: StoredPath) -> None:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise CheckpointError(
                f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` there."
            )
