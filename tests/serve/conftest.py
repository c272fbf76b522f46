import pytest
from infer.tiny_model import LLAMA, RandomWeights

LONG_LLAMA = LLAMA.model_copy(update={"seq_length": 2048})


@pytest.fixture(scope="session")
def weights():
    return RandomWeights(LONG_LLAMA)


@pytest.fixture(scope="session")
def model(weights, tmp_path_factory):
    return weights.save(tmp_path_factory.mktemp("served") / "tiny")
