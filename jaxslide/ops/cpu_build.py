"""Building `cpu_kernel.cc` on first use, for this CPU and this jaxlib."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

import jax
import jaxlib.version

from jaxslide.core.paths import cache_folder

_SOURCE = Path(__file__).with_name("cpu_kernel.cc")
_NATIVE = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
_FLAGS = ["-std=c++17", "-O3", _NATIVE, "-ffp-contract=fast", "-fPIC", "-w"]


def compiler() -> list[str] | None:
    """The command in `CXX`, or else `c++` if there is one."""
    return shlex.split(os.environ.get("CXX", "")) or (["c++"] if shutil.which("c++") else None)


@functools.cache
def library() -> ctypes.CDLL | None:
    """None if there is no compiler, or, with a warning, if the kernel cannot be built or loaded."""
    if not (command := compiler()):
        return None
    try:
        return ctypes.CDLL(str(_built([*command, *_FLAGS])))
    except (OSError, subprocess.CalledProcessError) as error:
        cause = str(getattr(error, "stderr", None) or error).strip()[:500]
        warnings.warn(
            "jaxslide's CPU kernel is not available, so bfloat16, int8 and int4 run slower. It "
            "needs a C++17 compiler, which CXX can name, and a cache folder to write to "
            f"({cache_folder('kernels')}, which is safe to delete). JAXSLIDE_CPU_KERNEL=0 does "
            f"without it. The cause: {cause}",
            stacklevel=2,
        )
        return None


def _built(command: list[str]) -> Path:
    # The macros name the compiler's version and the CPU's instructions. So machines of several
    # kinds can share a home folder.
    macros = sorted(_run([*command, "-dM", "-E", "-x", "c++", os.devnull]).splitlines())
    inputs = (_SOURCE.read_bytes(), jaxlib.version.__version__, command, macros)
    path = cache_folder("kernels") / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # Processes that start together each build their own, and the name is only ever a whole one.
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            built = Path(scratch) / path.name
            _run([*command, "-shared", "-I", jax.ffi.include_dir(), str(_SOURCE), "-o", str(built)])
            with built.open("rb") as file:
                os.fsync(file)
            built.replace(path)
    return path


def _run(command: list[str]) -> str:
    done = subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
    return done.stdout
