"""The CPU as a GPU: g++ compiles the kernel with shim.h, and the product's own code launches it."""

from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

from snakelm.kernels import compiling, linear
from snakelm.kernels.gpu import driver, gemv

SHIM = Path(__file__).with_suffix(".h")
STREAM = 0x7F12_3456_7890  # too wide for a C int
# A misaligned load faults on a device, so it does here.
_FLAGS = ["-std=c++17", "-O1", "-fPIC", "-shared", "-pthread", "-Wl,-Bsymbolic"]
_FLAGS += ["-fsanitize=alignment,bounds,shift-exponent", "-fsanitize-undefined-trap-on-error"]


def compile_for_threads(source, architecture, macros, output):
    defined = [f'-DSOURCE="{source}"', f"-D__{architecture}__", *macros]
    compiling.run_compiler(["g++", *_FLAGS, *defined, "-x", "c++", SHIM], output)


def toolkit(architecture="sm_90"):
    """As gfx906, the kernel takes a Z100's path. Any build of it can be the driver."""
    version = compiling.cache_name("shim.so", [SHIM, Path(__file__), gemv.SOURCE])
    macros = [f"-D{name}={value:d}" for name, value in gemv.macros(torch.half, 16, None).items()]
    make = partial(compile_for_threads, gemv.SOURCE, "sm_90", macros)
    library = compiling.load_cached(version, make, str)
    compilers = (compile_for_threads,)
    return driver.Toolkit(architecture, version, compilers, library, False, lambda: STREAM)


def forget_kernels():
    gemv.module_of.cache_clear()
    linear._passes_trial.cache_clear()


@contextmanager
def running_on(toolkit):
    forget_kernels()
    try:
        with patch.object(driver, "toolkit_of", lambda device: toolkit):
            yield toolkit
    finally:
        forget_kernels()
