"""The calls into Orbax. It is slow to import, and Hugging Face folders do without it."""

import contextlib
import functools
import logging
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from jaxslide.core.errors import is_out_of_memory
from jaxslide.core.quantization import INT4
from jaxslide.storage.paths import StoredPath, os_error


def save(path: StoredPath, arrays: dict[str, Any], together: bool) -> None:
    """Write one checkpoint, with every host or alone. Raises OSError if that fails."""
    import orbax.checkpoint as ocp

    chunked = dict.fromkeys(arrays, ocp.SaveArgs(chunk_byte_size=32 << 20))
    args = ocp.args.PyTreeSave(arrays, save_args=chunked, ocdbt_target_data_file_size=128 << 20)
    # Orbax spends a byte on each int4, and compression wins the spare half back.
    compress = any(array.dtype == INT4.dtype for array in arrays.values())
    try:
        with _failing_once():
            _checkpointer(together, compress).save(path, args=args)
    except ValueError as error:
        raise os_error(error) from error
    if not together or jax.process_index() == 0:
        # Orbax writes the path there, which is nobody else's business.
        (path / "commit_success.txt").write_text("")


def restore(path: StoredPath, placements: dict[str, Sharding | None]) -> dict[str, Any]:
    """This host's shards of some arrays, or for None all of one. Raises OSError if that fails."""
    import orbax.checkpoint as ocp

    def how(sharding: Sharding | None) -> Any:
        if sharding is None:
            return ocp.RestoreArgs(restore_type=np.ndarray)
        return ocp.ArrayRestoreArgs(restore_type=jax.Array, sharding=sharding)

    restore_args = {name: how(sharding) for name, sharding in placements.items()}
    args = ocp.args.PyTreeRestore(
        dict.fromkeys(placements, 0), restore_args=restore_args, partial_restore=True
    )
    try:
        with _failing_once():
            return _checkpointer(together=False).restore(path, args=args)
    except Exception as error:  # Orbax wraps what goes wrong in a plain Exception
        if is_out_of_memory(error):
            raise
        raise OSError(str(error)) from error


def _checkpointer(together: bool, compress: bool = False) -> Any:
    import orbax.checkpoint as ocp

    host = jax.process_index()
    alone = {} if together else {"primary_host": host, "active_processes": {host}}
    hosts = ocp.options.MultiprocessingOptions(**alone)
    handler = ocp.PyTreeCheckpointHandler(
        use_zarr3=True, use_compression=compress, multiprocessing_options=hosts
    )
    # Orbax's default renames a folder, which not every file system can.
    in_place = ocp.path.atomicity.CommitFileTemporaryPath
    return ocp.Checkpointer(handler, multiprocessing_options=hosts, temporary_path_class=in_place)


@contextlib.contextmanager
def _failing_once() -> Iterator[None]:
    """Orbax raises a failure, and also logs its traceback from each thread that it passes."""

    def is_news(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR

    _ignore_late_results()
    logging.getLogger("absl").addFilter(is_news)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(is_news)


@functools.cache
def _ignore_late_results() -> None:
    """At a failure Orbax closes its event loop, and each transfer that ends later complains."""
    report = sys.unraisablehook

    def report_others(unraisable: Any) -> None:
        if unraisable.object is not None or str(unraisable.exc_value) != "Event loop is closed":
            report(unraisable)

    sys.unraisablehook = report_others
