"""Google Cloud Storage: what `epath` leaves to the file system beneath it."""

import atexit
import functools
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from etils import epath
from etils.epath.backend import fsspec_backend

from jaxslide.core.errors import CheckpointError


def open_path(bucket_and_name: str) -> epath.Path:
    """A path in a bucket that these credentials can list."""
    bucket = bucket_and_name.partition("/")[0]
    if not bucket:
        raise CheckpointError("gs:// needs the name of a bucket, as in gs://bucket/folder.")
    _check_access(bucket)
    _keep_epath_from_tensorflow()
    return epath.Path(f"gs://{bucket_and_name}")


def _keep_epath_from_tensorflow() -> None:
    """Where that is installed, as on Colab, `epath` would use it in place of `_file_system`."""
    from etils.epath.gpath import _is_tf_installed

    os.environ["EPATH_USE_TF"] = "0"
    _is_tf_installed.cache_clear()  # any earlier path, even a local one, has read the variable


@functools.cache
def _file_system() -> Any:
    try:
        files = fsspec_backend.fs("gs://")
    except ImportError:
        raise CheckpointError(
            "gs:// needs jaxslide's gcs extra: pip install gcsfs google-cloud-storage"
        ) from None
    # Orbax and the other hosts write without telling this client, so its listings would be stale.
    files.dircache.use_listings_cache = False
    files.invalidate_cache()
    return files


@functools.cache
def _check_access(bucket: str) -> None:
    files = _file_system()
    try:
        files.call("GET", "b/{}/o", bucket, maxResults=1)
    except Exception as error:  # the clients for HTTP and for credentials have no common error
        cause = "there is no such bucket" if isinstance(error, FileNotFoundError) else error
        raise CheckpointError(
            f"Cannot open gs://{bucket} ({cause}). Check its name, and log in with "
            "`gcloud auth application-default login`."
        ) from error


def files_under(folder: epath.Path) -> list[str]:
    prefix = str(folder).removeprefix("gs://").rstrip("/") + "/"
    found = _file_system().find(prefix)
    # A name that ends in a slash is a placeholder for a folder.
    return [
        name.removeprefix(prefix) for name in found if name.startswith(prefix) and name[-1] != "/"
    ]


def move(source: epath.Path, target: Any) -> None:
    """The bucket copies the file itself. `epath` would insist that the target's folder exists."""
    _file_system().cp_file(str(source), str(target))
    remove(source)


def remove(path: epath.Path) -> None:
    _file_system().rm_file(str(path))


def upload(source: Path, target: epath.Path) -> None:
    _file_system().put_file(str(source), str(target))


def download(path: epath.Path) -> Path:
    """A temporary copy, which serves until the file changes or the process ends."""
    return _download(path, _file_system().info(str(path)).get("generation"))


@functools.cache
def _download(path: epath.Path, generation: str | None) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="jaxslide-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    try:
        _file_system().get_file(str(path), str(folder / path.name))
    except OSError as error:
        raise CheckpointError(
            f"Cannot copy {path} to {folder}: {error}. TMPDIR names another place for it."
        ) from error
    return folder / path.name
