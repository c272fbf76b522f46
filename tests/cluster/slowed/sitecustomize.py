"""Slow storage for a step's Python, for as long as the run's folder has a file called `slow`."""

import sys
import time
from pathlib import Path

SECONDS = {"pretrain.jsonl": 0.7, "model-00000.safetensors": 2}


def delay(event, arguments):
    if event == "open" and isinstance(arguments[0], str | Path):
        path = Path(arguments[0])
        if path.name in SECONDS and any((folder / "slow").exists() for folder in path.parents):
            time.sleep(SECONDS[path.name])


if "pretrain" in sys.orig_argv:
    sys.addaudithook(delay)
