"""This machine's accelerators, as the vendor's tool lists them. The host may have no PyTorch."""

import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from snakelm.perf.smi import Tool, find_tools, parse_csv

_TIMEOUT_SECONDS = 20


def count_accelerators() -> int:
    """Those that this process may use. Without a tool, the drivers' device files are counted."""
    tools = find_tools()
    for tool in tools:
        with suppress(OSError, subprocess.SubprocessError):
            if readings := tool.read(sys.maxsize):
                return len(readings)
    if tools:
        return 0
    pattern = "dri/renderD*" if Path("/dev/kfd").exists() else "nvidia[0-9]*"
    return len(list(Path("/dev").glob(pattern)))


def accelerator_name() -> str | None:
    """None if no tool tells it, or if the devices differ."""
    for tool in find_tools():
        with suppress(OSError, subprocess.SubprocessError):
            if len(names := set(_names(tool))) == 1:
                return names.pop()
    return None


def _names(tool: Tool) -> list[str]:
    if tool.parse is parse_csv:
        question, name = ["--query-gpu=name", "--format=csv,noheader"], r"^(\S.*?)\s*$"
    else:
        question, name = ["--showproductname"], r"Card [Ss]eries:\s*(\S.*?)\s*$"
    done = subprocess.run(
        [tool.command[0], *question],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=_TIMEOUT_SECONDS,
    )
    return re.findall(name, done.stdout.decode(errors="replace"), re.MULTILINE)
