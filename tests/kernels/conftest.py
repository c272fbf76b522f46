import pytest
import torch

from snakelm.kernels.native import library

WIDEST = torch.backends.cpu.get_cpu_capability()


@pytest.fixture
def rebuilt():
    """The kernels are looked for afresh, in this test and after it."""
    library._library.cache_clear()
    yield
    library._library.cache_clear()


@pytest.fixture(params=["AVX2", "AVX512"][: 1 + (WIDEST == "AVX512")])
def each_build(request, rebuilt, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: request.param)
    assert library.why_unavailable() is None
