"""From a source without host code to a code object for one architecture."""

import ctypes
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from snakelm.kernels.compiling import CompileError, run_compiler

# (source, architecture, -D options, output). It raises OSError if the compiler is missing.
Compiler = Callable[[Path, str, Sequence[str], Path], None]

_STANDARD = "-std=c++17"


def hipcc(source: Path, architecture: str, macros: Sequence[str], output: Path) -> None:
    program = _find("hipcc", os.environ.get("ROCM_PATH"), "/opt/dtk", "/opt/rocm")
    options = ["--genco", f"--offload-arch={architecture}", "-O3", _STANDARD, *macros]
    # Left to choose, it may hand the work to an nvcc that it finds.
    run_compiler([program, *options, source], output, {"HIP_PLATFORM": "amd"})


def nvcc(source: Path, architecture: str, macros: Sequence[str], output: Path) -> None:
    program = _find("nvcc", os.environ.get("CUDA_HOME"), "/usr/local/cuda")
    run_compiler([program, "-cubin", f"-arch={architecture}", _STANDARD, *macros, source], output)


def nvrtc(source: Path, architecture: str, macros: Sequence[str], output: Path) -> None:
    """The library that comes with PyTorch's builds for CUDA, which have no nvcc."""
    library, program = _load_nvrtc(), ctypes.c_void_p()
    options = [each.encode() for each in (f"-arch={architecture}", _STANDARD, *macros)]

    def result(name: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(library, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        getattr(library, f"nvrtcGet{name}")(program, buffer)
        return buffer.raw[: size.value]

    text, name = source.read_bytes(), source.name.encode()
    library.nvrtcCreateProgram(ctypes.byref(program), text, name, 0, None, None)
    try:
        pointers = (ctypes.c_char_p * len(options))(*options)
        if library.nvrtcCompileProgram(program, len(options), pointers):
            raise CompileError.of("NVRTC", result("ProgramLog").decode(errors="replace")[:-1])
        output.write_bytes(result("CUBIN"))
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def _load_nvrtc() -> ctypes.CDLL:
    major = str(torch.version.cuda).partition(".")[0]
    # NVIDIA's wheels are off the loader's path, and NVRTC opens its second library by name.
    for folder in sys.path:
        for library in Path(folder).glob(f"nvidia/*/lib/libnvrtc.so.{major}"):
            for builtins in library.parent.glob(f"libnvrtc-builtins.so.{major}*"):
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(library))
    return ctypes.CDLL(f"libnvrtc.so.{major}")


def _find(name: str, *toolkits: str | None) -> str:
    folders = [*os.get_exec_path(), *(f"{each}/bin" for each in toolkits if each)]
    if program := shutil.which(name, path=os.pathsep.join(folders)):
        return program
    raise FileNotFoundError(f"there is no {name} on the PATH")
