"""Building C++ with the machine's compiler, when it is first needed, and calling what was built."""

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec

import torch

from hotloop import interrupts
from hotloop.errors import CompileError
from hotloop.graphs import heartbeat
from hotloop.graphs.guard import opaque
from hotloop.graphs.native import cache

P = ParamSpec("P")

HEADERS = Path(__file__).parent
_FLAGS = "-std=c++17 -O2 -ftree-vectorize -fopenmp-simd -shared -fPIC -fvisibility=hidden -fwrapv -w"
_ARITHMETIC = "-fno-math-errno -fno-trapping-math -ffp-contract=fast"  # NaN and infinities keep their meaning
# Named one by one, so that the machines of a cluster can share a home folder, and round alike.
_VECTOR_FLAGS = {
    "AVX2": "-mavx2 -mfma",
    "AVX512": "-mavx2 -mfma -mavx512f -mavx512dq -mavx512vl -mavx512bw -mprefer-vector-width=512",
}
_FAILURES = {1: MemoryError, 2: IndexError}  # by the `Status` in vectors.h
_MESSAGES = {1: "A kernel could not allocate memory to work in.", 2: "An index is out of range in a compiled step."}


class Call(NamedTuple):
    """An exported function, and its arguments as the bytes of a C struct. Tensors are in there by address."""

    function: Any
    arguments: bytes

    def run(self) -> None:
        if status := self.function(self.arguments):
            raise _FAILURES[status](_MESSAGES[status])


def native_kernel(describe: Callable[P, Call]) -> Callable[P, None]:
    """Make an opaque kernel of a function that only describes a call. A program makes that call without Python."""

    @functools.wraps(describe)
    def kernel(*args: P.args, **kwargs: P.kwargs) -> None:
        describe(*args, **kwargs).run()

    vars(kernel)["describe_call"] = describe
    return opaque(kernel)


def find_compiler() -> list[str] | None:
    """The command in CXX, or else the first of the usual ones that is installed."""
    try:
        named = shlex.split(os.environ.get("CXX", ""))
    except ValueError:  # a quotation that is not closed
        return None
    for name, *options in [named] if named else [["g++"], ["clang++"]]:
        if path := shutil.which(name):
            return [path, *options]
    return None


def how_to_get_a_compiler() -> str:
    if named := os.environ.get("CXX", "").strip():
        return f"The environment variable CXX is {named!r}, which cannot be run. Correct it, or unset it."
    return "Install g++ or clang++, or name a compiler in the environment variable CXX."


def vector_instructions() -> str | None:
    """The name of those that this processor has, if the kernels can use them."""
    if platform.machine() in ("aarch64", "arm64"):
        return "NEON"
    found = torch.backends.cpu.get_cpu_capability()
    return found if found in _VECTOR_FLAGS else None


def load(source: str) -> ctypes.CDLL:
    """The library of this source, which may include the headers beside this file."""
    if sys.platform == "win32":
        raise CompileError("hotloop builds native code on Linux and macOS only. On Windows, run it under WSL 2.")
    if (compiler := find_compiler()) is None:
        raise CompileError(f"No C++ compiler was found. {how_to_get_a_compiler()}")
    return _load(source, tuple(compiler))


@functools.lru_cache(256)
def _load(source: str, compiler: tuple[str, ...]) -> ctypes.CDLL:
    command = [*compiler, *f"{_FLAGS} {_ARITHMETIC} {_VECTOR_FLAGS.get(vector_instructions() or '', '')}".split()]
    headers = [path.read_text() for path in sorted(HEADERS.glob("*.h"))]
    machine = platform.machine(), platform.libc_ver(), Path(compiler[0]).stat().st_mtime
    key = cache.checksum(repr((source, headers, command, machine)).encode())
    if kept := cache.find(key):
        with suppress(OSError):  # some file systems forbid running code
            return ctypes.CDLL(str(kept))
    try:
        with tempfile.TemporaryDirectory() as room, heartbeat.resting(), interrupts.allowed():
            built = _build(source, command, Path(room))
            if kept := cache.keep(key, built.read_bytes()):
                with suppress(OSError):
                    return ctypes.CDLL(str(kept))
            return ctypes.CDLL(str(built))
    except OSError as error:
        raise CompileError(f"Native code could not be built and loaded: {error}") from error


def _build(source: str, command: list[str], room: Path) -> Path:
    code, library = room / "code.cpp", room / "code.so"
    code.write_text(source)
    # In a session of its own, so that a Ctrl-C which only asks the trainer to stop does not end the compiler.
    arguments = [*command, f"-I{HEADERS}", str(code), "-o", str(library)]
    result = subprocess.run(arguments, capture_output=True, text=True, errors="replace", start_new_session=True)
    if result.returncode:
        said = result.stderr.strip()[:1000] or "nothing."
        raise CompileError(f"{command[0]} failed; it must know C++17. It said: {said}")
    return library
