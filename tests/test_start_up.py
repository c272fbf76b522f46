"""Every step starts two Pythons, so what they import without need is paid for many times."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("cli", "snakelm.config"),
        ("workflow.attempt", "numpy snakelm.steps"),
        ("steps.download steps.decompress", "numpy requests snakelm.checkpoint"),
        ("data.tokens.corpus data.vocabulary", "requests"),
        pytest.param("train.loop", "torch._dynamo torch.distributed.fsdp", marks=pytest.mark.slow),
    ],
)
def test_slow_imports_wait_until_they_are_needed(modules, unwanted):
    imports = ", ".join(f"snakelm.{name}" for name in modules.split())
    script = f"import sys, {imports}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not set(loaded) & set(unwanted.split())
