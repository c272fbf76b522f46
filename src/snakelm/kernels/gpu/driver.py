"""Loading a code object, and launching its kernels on PyTorch's current stream.

Nothing is linked: a second copy of HIP's runtime would not know PyTorch's streams.
"""

import ctypes
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from snakelm.kernels import compiling
from snakelm.kernels.gpu import compilers

_CUDA_NAMES = ("cuModuleLoad", "cuModuleGetFunction", "cuLaunchKernel")
_HIP_NAMES = ("hipModuleLoad", "hipModuleGetFunction", "hipModuleLaunchKernel")


@dataclass(frozen=True)
class Toolkit:
    """What it takes to run a kernel on one device."""

    architecture: str  # such as sm_90 or gfx906
    version: str
    compilers: tuple[compilers.Compiler, ...]  # they are tried in turn
    driver: str  # a library that has the driver's functions, or depends on one that does
    is_hip: bool
    stream: Callable[[], int]


def toolkit_of(device: torch.device) -> Toolkit | None:
    if device.type != "cuda":
        return None
    shown = torch.cuda.get_device_properties(device.index)

    def stream() -> int:
        return torch.cuda.current_stream(device).cuda_stream

    if torch.version.hip:
        architecture = shown.gcnArchName.partition(":")[0]  # of gfx906:sramecc+:xnack-
        # This leads to PyTorch's own runtime, whatever a vendor has named it.
        driver = str(Path(torch.__file__).with_name("lib") / "libtorch_hip.so")
        return Toolkit(architecture, torch.version.hip, (compilers.hipcc,), driver, True, stream)
    architecture, version = f"sm_{shown.major}{shown.minor}", str(torch.version.cuda)
    both = compilers.nvrtc, compilers.nvcc
    return Toolkit(architecture, version, both, "libcuda.so.1", False, stream)


class Module:
    """A code object on the current device. Each of its kernels takes one struct."""

    def __init__(self, toolkit: Toolkit, path: Path) -> None:
        self._toolkit, self._driver = toolkit, ctypes.CDLL(toolkit.driver)
        names = _HIP_NAMES if toolkit.is_hip else _CUDA_NAMES
        load, self._find, self._launch = (getattr(self._driver, name) for name in names)
        self._handle = ctypes.c_void_p()
        self._kernels: dict[str, ctypes.c_void_p] = {}
        self._check(load(ctypes.byref(self._handle), bytes(path)))

    def launch(
        self,
        name: str,
        blocks: tuple[int, int],
        threads: int,
        shared_bytes: int,
        argument: ctypes.Structure,
    ) -> None:
        """It neither allocates nor waits, so a graph can capture it."""
        if name not in self._kernels:
            found = ctypes.c_void_p()
            self._check(self._find(ctypes.byref(found), self._handle, name.encode()))
            self._kernels[name] = found
        stream = ctypes.c_void_p(self._toolkit.stream())
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(argument))
        sizes = *blocks, 1, threads, 1, 1, shared_bytes
        self._check(self._launch(self._kernels[name], *sizes, stream, arguments, None))

    def _check(self, status: int) -> None:
        if not status:
            return
        text = ctypes.c_char_p()
        if self._toolkit.is_hip:
            self._driver.hipGetErrorName.restype = ctypes.c_char_p
            text.value = self._driver.hipGetErrorName(status)
            self._driver.hipGetLastError()  # or PyTorch would raise it at its own next launch
        else:
            self._driver.cuGetErrorName(status, ctypes.byref(text))
        raise RuntimeError(f"the driver answers {text.value.decode() if text.value else status}")


def load_module(toolkit: Toolkit, source: Path, macros: Mapping[str, int]) -> Module | str:
    """Or why there is none."""
    if reason := compiling.switched_off():
        return reason
    options = [f"-D{name}={value:d}" for name, value in macros.items()]
    name = compiling.cache_name(
        f"{source.stem}.{toolkit.architecture}",
        [source, Path(compilers.__file__)],
        options,
        toolkit.version,
    )

    def make(output: Path) -> None:
        reasons = []
        for compiler in toolkit.compilers:
            try:
                return compiler(source, toolkit.architecture, options, output)
            except (OSError, compiling.CompileError) as error:
                reasons.append(str(error))
        raise compiling.CompileError("; ".join(reasons))

    try:
        return compiling.load_cached(name, make, partial(Module, toolkit))
    except (OSError, RuntimeError, AttributeError) as error:
        return str(error)
