"""JAX's persistent cache of compiled programs, as the command line keeps it."""

import contextlib
import os
import re
from pathlib import Path

from jaxslide.core.machines import cache_folder

_FAILURE = re.compile(r"Error (?:reading|writing) persistent compilation cache entry for '(\w+)'")


def remember_compilations() -> None:
    """Turn the cache on, even for programs that compile quickly. The user's own settings win."""
    import jax

    # Only the first host writes, so a folder on each would save nothing. On GPUs the others might
    # even wait for the first one's share of the autotuning.
    if jax.config.values["jax_compilation_cache_dir"] is None and jax.process_count() == 1:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def repair(warning: str) -> bool:
    """If this warning is about a damaged or half-written entry, remove that and return True.

    JAX then compiles the program, but it never overwrites an entry. The warning names only the
    function, so all of that function's entries go.
    """
    failure = _FAILURE.match(warning)
    if not failure:
        return False
    import jax

    folder = Path(jax.config.values["jax_compilation_cache_dir"])
    with contextlib.suppress(OSError):  # the command does not need the cache
        for entry in folder.glob(f"{failure[1]}-*"):
            entry.unlink()
    return True
