"""Compiling the C files beside this one, and calling what they define."""

import ctypes
import os
import platform
import shlex
import struct
from array import array
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from snakelm.kernels import compiling
from snakelm.kernels.compiling import SWITCH as SWITCH

FLOATS = (torch.float32, torch.float16, torch.bfloat16)

_SOURCES = Path(__file__).parent
_FLAGS = ["-std=gnu11", "-O2", "-fopenmp", "-fPIC", "-shared", "-Wl,-Bsymbolic"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_INSTRUCTIONS = {"AVX2": _AVX2, "AVX512": [*_AVX2, "-mavx512f", "-mavx512bw"]}
# As `Type` in vectors.h. Masks and indices have one type each, which no kernel asks for.
_TYPES = {dtype: code for code, dtype in enumerate((*FLOATS, torch.int8))}
# As in threads.c.
_INTEGER, _REAL, _ARRAY = range(3)
_MOST_INTEGERS, _MOST_REALS, _MOST_AXES = 24, 8, 4

Argument = Tensor | int | float | None


class Calls:
    """Calls of kernels, which run one after another without returning to Python.

    It has the tensors' addresses, and does not keep them alive.
    """

    def __init__(self) -> None:
        self._words, self._uses_threads = array("q"), False

    def append(self, name: str, arguments: Sequence[Argument]) -> None:
        words, reals = [_address(_library(), name), len(arguments)], 0
        for value in arguments:
            if isinstance(value, Tensor):
                words += _described(value)
            elif isinstance(value, float):
                words += _REAL, *struct.unpack("q", bytes(ctypes.c_float(value)) + bytes(4))
                reals += 1
            else:
                words += _INTEGER, value or 0
        if reals > _MOST_REALS or len(arguments) - reals > _MOST_INTEGERS:
            raise ValueError(f"{name} has more arguments than threads.c passes on")
        self._words.extend(words)

    def extend(self, others: "Calls") -> None:
        self._words += others._words
        self._uses_threads |= others._uses_threads

    def __call__(self) -> None:
        torch.get_num_threads()  # a thread's first use of PyTorch sets OpenMP's count for it
        run = _library().run  # type: ignore[union-attr]
        self._uses_threads = run(*self._words.buffer_info(), self._uses_threads)


def why_unavailable() -> str | None:
    if reason := compiling.switched_off():
        return reason
    return found if isinstance(found := _library(), str) else None


def native_notice(device: torch.device) -> str:
    """For the log, if a CPU has to do without."""
    reason = device.type == "cpu" and why_unavailable()
    return f"The CPU kernels in C are off, so this is slower: {reason}." if reason else ""


def supports(*tensors: Tensor) -> bool:
    """Whether the kernels are there, and can read these as rows of floating-point numbers."""
    are_rows = all(t.is_cpu and t.dtype in FLOATS and t.stride(-1) == 1 for t in tensors)
    return are_rows and why_unavailable() is None


def call(name: str, *arguments: Argument) -> None:
    if has_torch_function(arguments):  # a mode then sees this call, and not each size that it reads
        return handle_torch_function(call, arguments, name, *arguments)
    calls = Calls()
    calls.append(name, arguments)
    calls()


def table_of(rows: Sequence[Sequence[Tensor | None]]) -> Tensor:
    """For a kernel that picks from many tensors: an `Array` for each. It keeps none alive."""
    absent = [0] * (2 + 2 * _MOST_AXES)
    arrays = [[absent if t is None else _described(t)[1:] for t in row] for row in rows]
    return torch.tensor(arrays, dtype=torch.int64)


def _described(tensor: Tensor) -> list[int]:
    """As `Array` in vectors.h."""
    if tensor.dim() > _MOST_AXES:
        raise ValueError(f"a kernel cannot take a tensor in the shape {tensor.shape}")
    unused = [0] * (_MOST_AXES - tensor.dim())
    strides = map(tensor.itemsize.__mul__, tensor.stride())
    start = _ARRAY, tensor.data_ptr(), _TYPES.get(tensor.dtype, -1)
    return [*start, *tensor.shape, *unused, *strides, *unused]


@cache
def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


@cache
def _library() -> ctypes.CDLL | str:
    """Or why there is none."""
    capability = torch.backends.cpu.get_cpu_capability()
    if capability not in _INSTRUCTIONS:
        return "this CPU has no AVX2"
    compiler = shlex.split(os.environ.get("CC") or "cc")
    command = [*compiler, *_FLAGS, *_INSTRUCTIONS[capability]]
    # Machines with different C libraries may share a home folder.
    name = compiling.cache_name("kernels.so", _SOURCES.glob("*.[ch]"), command, platform.libc_ver())
    make = partial(compiling.run_compiler, [*command, *sorted(_SOURCES.glob("*.c")), "-lm"])
    try:
        return compiling.load_cached(name, make, _load)
    except compiling.CompileError as error:
        return str(error)
    except OSError as error:
        return f"they need a C compiler: {error}"


def _load(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    library.run.argtypes = ctypes.c_void_p, ctypes.c_int64, ctypes.c_bool
    library.run.restype = ctypes.c_bool
    return library
