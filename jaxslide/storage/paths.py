"""Paths and files, on this machine or in a bucket of Google Cloud Storage.

Both are reached through fsspec. Only this module and `locks` ask which of the two a path is on, and
only for what a bucket lacks: links, empty folders, renaming, flushing, a size, and the OS's locks.
"""

import atexit
import contextlib
import errno
import functools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias, TypeGuard

import fsspec
from etils import epath
from etils.epath.backend import fsspec_backend

from jaxslide.core.errors import CheckpointError

PathLike = str | os.PathLike[str]
"""A path, as a string or a `pathlib.Path`."""
StoredPath: TypeAlias = Path | epath.Path
"""A `Path` is on this machine. An `epath.Path`, which is what Orbax takes, is in a bucket."""

# `Path` turns the two slashes into one. A single letter is a drive on Windows.
_URL = re.compile(r"(?P<scheme>[A-Za-z][\w+.-]+):/+(?P<rest>.*)")
_MAX_JSON_BYTES = 64 << 20
_LFS_POINTER = b"version https://git-lfs"

# Paths, and the file system beneath them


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
    bucket = url["rest"].partition("/")[0]
    if not bucket:
        raise CheckpointError("gs:// needs the name of a bucket, as in gs://bucket/folder.")
    _check_access(bucket)
    _keep_epath_from_tensorflow()
    return epath.Path(f"gs://{url['rest']}")


def full_path(path: PathLike) -> StoredPath:
    """`stored_path`, made absolute and with its links resolved."""
    stored = stored_path(path)
    # Before Python 3.13, `Path.resolve` raises RuntimeError at a loop of links.
    return Path(os.path.realpath(stored)) if is_local(stored) else stored


def is_local(path: StoredPath) -> TypeGuard[Path]:
    return isinstance(path, Path)


def is_link(path: StoredPath) -> bool:
    return is_local(path) and path.is_symlink()


def _file_system(path: StoredPath) -> fsspec.AbstractFileSystem:
    """Avoid its `rm`, `mv`, `get` and `put`, which in a bucket read `*` and `[` as patterns."""
    return fsspec.filesystem("file") if is_local(path) else _gcsfs()


@functools.cache
def _gcsfs() -> fsspec.AbstractFileSystem:
    """The client that `epath` uses, and therefore Orbax too."""
    try:
        client = fsspec_backend.fs("gs://")
    except ImportError:
        raise CheckpointError(
            "gs:// needs jaxslide's gcs extra: pip install gcsfs google-cloud-storage"
        ) from None
    # TensorStore and the other hosts write without telling it, so its listings would be stale.
    client.dircache.use_listings_cache = False
    client.invalidate_cache()
    return client


def _keep_epath_from_tensorflow() -> None:
    """Where TensorFlow is installed, as on Colab, `epath` would use that in place of gcsfs."""
    from etils.epath.gpath import _is_tf_installed

    os.environ["EPATH_USE_TF"] = "0"
    _is_tf_installed.cache_clear()  # any earlier path, even a local one, has read the variable


@functools.cache
def _check_access(bucket: str) -> None:
    """Raise unless the user's credentials can list `bucket`."""
    client = _gcsfs()
    try:
        client.call("GET", "b/{}/o", bucket, maxResults=1)
    except Exception as error:  # the clients for HTTP and for credentials have no common error
        cause = "there is no such bucket" if isinstance(error, FileNotFoundError) else error
        raise CheckpointError(
            f"Cannot open gs://{bucket} ({cause}). Check its name, and log in with "
            "`gcloud auth application-default login`."
        ) from error


# Listing, moving and removing


def files_under(folder: StoredPath) -> list[str]:
    """The name of each file in an absolute `folder`. A link is listed, and not followed."""
    prefix = _listed_prefix(folder)
    found = _file_system(folder).find(str(folder))
    # In a bucket, a name that ends in a slash is a placeholder for a folder.
    files = [name for name in found if name.startswith(prefix) and not name.endswith("/")]
    return [name.removeprefix(prefix) for name in files]


def holds_files(folder: StoredPath, except_in: str) -> bool:
    """Whether there is a file at any depth, outside the folders whose names end in `except_in`."""

    def counts(name: str) -> bool:
        return f"{except_in}/" not in name.removeprefix(_listed_prefix(folder))

    # A walk stops early in a large folder, such as a home, but it skips what it fails to list.
    for parent, _, names in _file_system(folder).walk(str(folder)):
        if any(counts(f"{parent}/{name}") for name in names if name):
            return True
    return any(map(counts, files_under(folder)))


def _listed_prefix(folder: StoredPath) -> str:
    """How the names in fsspec's listings of `folder` begin."""
    return folder.as_posix().removeprefix("gs://").rstrip("/") + "/"


def make_folder(folder: StoredPath) -> None:
    """Make a folder and its parents if need be. In a bucket, it is only the start of a name."""
    if is_local(folder):
        folder.mkdir(parents=True, exist_ok=True)


def move_file(source: StoredPath, target: StoredPath) -> None:
    """Replace `target` in one step."""
    make_folder(target.parent)
    if is_local(source):
        source.replace(target)  # where this fails, fsspec would copy, which a kill can cut off
    else:
        _file_system(source).cp_file(str(source), str(target))
        remove_file(source)


def remove_file(path: StoredPath) -> None:
    """Remove a file or a link, if it exists."""
    with contextlib.suppress(FileNotFoundError):
        _file_system(path).rm_file(str(path))


def remove_if_empty(folder: StoredPath) -> None:
    if is_local(folder):
        with contextlib.suppress(OSError):
            folder.rmdir()


def remove_tree(folder: StoredPath) -> None:
    """Remove a folder with all that it holds, if it exists. No link is followed."""
    if is_local(folder):
        shutil.rmtree(folder, ignore_errors=True)
    else:
        for name in files_under(folder):
            remove_file(folder / name)


def check_room(folder: StoredPath, num_bytes: int) -> None:
    """Raise OSError if the disk has less than `num_bytes` free. Some mounts state no size."""
    if is_local(folder):
        disk = shutil.disk_usage(folder)
        if disk.total > 0 and disk.free < num_bytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def flush(path: StoredPath) -> None:
    """Wait until a file would survive a power cut. One in a bucket already would."""
    if is_local(path):
        with path.open("rb+") as file:
            os.fsync(file.fileno())


# For libraries that know only local files


def local_copy(path: StoredPath) -> Path:
    """The file itself, or a download that serves until the file changes or the process ends."""
    if is_local(path):
        return path
    return _download(path, _file_system(path).info(str(path)).get("generation"))


@functools.cache
def _download(path: StoredPath, generation: str | None) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="jaxslide-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    try:
        _file_system(path).get_file(str(path), str(folder / path.name))
    except OSError as error:
        raise CheckpointError(
            f"Cannot copy {path} to {folder}: {error}. TMPDIR names another place for it."
        ) from error
    return folder / path.name


@contextlib.contextmanager
def local_folder(folder: StoredPath) -> Iterator[Path]:
    """The folder itself, or a temporary one whose files are uploaded to it afterwards."""
    if is_local(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch)
        for name in files_under(Path(scratch)):
            _file_system(folder).put_file(str(Path(scratch, name)), str(folder / name))


# Contents and errors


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
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise CheckpointError(
                f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` there."
            )


def os_error(error: ValueError) -> OSError:
    """TensorStore reports every failure as a ValueError, with pages of details in brackets."""
    if code := re.search(r"os_error_code='(\d+)'", str(error)):
        return OSError(int(code[1]), os.strerror(int(code[1])))
    return OSError(str(error).partition(" [")[0])
