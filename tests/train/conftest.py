import pytest
from tiny import Tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def unbroken(tiny, tmp_path_factory):
    """The tiny run, trained on one process without a break."""
    out = tmp_path_factory.mktemp("unbroken")
    tiny.train(out)
    return out


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
