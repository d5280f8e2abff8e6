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

from jaxslide.core.machines import cache_folder

_SOURCE = Path(__file__).with_name("cpu_kernel.cc")
_NATIVE = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
_FLAGS = ["-std=c++17", "-O3", _NATIVE, "-ffp-contract=fast", "-fPIC", "-w"]


def compiler() -> str | None:
    """The command in `CXX`, or else `c++` if there is one."""
    return os.environ.get("CXX", "").strip() or ("c++" if shutil.which("c++") else None)


@functools.cache
def library() -> ctypes.CDLL | None:
    """None if there is no compiler, or, with a warning, if the kernel cannot be built or loaded."""
    if not (command := compiler()):
        return None
    try:
        return ctypes.CDLL(str(_built([*shlex.split(command), *_FLAGS])))
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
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
    folder, key = cache_folder("kernels"), _digest(repr(inputs).encode())

    def name_for(build: Path) -> str:
        """It ends in a digest of the contents, since loading a damaged build kills the process."""
        return f"{key}-{_digest(build.read_bytes())}.so"

    for path in folder.glob(f"{key}-*.so"):
        if path.name == name_for(path):
            return path
    folder.mkdir(parents=True, exist_ok=True)
    # Processes that start together each build their own, and the name is only ever a whole one.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch) / "kernel.so"
        _run([*command, "-shared", "-I", jax.ffi.include_dir(), str(_SOURCE), "-o", str(built)])
        return built.replace(folder / name_for(built))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def _run(command: list[str]) -> str:
    done = subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
    return done.stdout
