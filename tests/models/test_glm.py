import numpy as np
import pytest

from snakelm.config import ModelConfig, load_run
from snakelm.config.paths import shipped_project
from snakelm.kernels import IGNORED_LABEL
from snakelm.models import architecture_of


def glm(**sizes):
    values = {"layers": 2, "hidden_size": 24, "heads": 2, "seq_length": 64, "vocab_size": 300}
    return architecture_of(ModelConfig(family="glm", **values | sizes))


def test_the_full_size():
    model = load_run(shipped_project() / "config/runs/glm_130b.yaml").model
    full = architecture_of(model.model_copy(update={"vocab_size": 150528}))
    assert full.parameters == 128_697_794_560
    assert sum(weight.numel() for weight in full.build().parameters()) == full.parameters
    assert glm(hidden_size=12288).config.ffn_size == 32768


def refilled(example, markers):
    """The text that an example's fillings give when each is put in the place of its mask."""
    context = int(example["context"])
    text = [[token] for token in example["tokens"][:context]]
    starts = [i for i, token in enumerate(example["tokens"]) if token == markers.sop]
    for start, stop in zip(starts, [*starts[1:], None], strict=True):
        given, expected = example["tokens"][start:stop], example["labels"][start:stop]
        assert [*given[1:], markers.eop] == list(expected)
        if text[-1] == [markers.gmask]:
            assert list(example["positions"]) == list(range(len(example["tokens"])))
            place = -1
        else:
            (place,) = set(example["positions"][start:stop])
            assert text[place] == [markers.mask]
        text[place] = list(given[1:])
    return [token for piece in text for token in piece if token != markers.eos]


@pytest.mark.parametrize("length", [8, 9, 128])
def test_filling_the_blanks_gives_the_text_back(length):
    architecture, long_blanks = glm(seq_length=length), 0
    for seed in range(300):
        example = architecture.example(np.arange(length + 1), [seed])
        assert {len(example[key]) for key in ("tokens", "labels", "positions")} == {length}
        assert (example["labels"] == IGNORED_LABEL).sum() == example["context"]
        text = refilled(example, architecture.markers)
        assert text == list(range(len(text)))
        assert len(text) >= length / 2
        long_blanks += architecture.markers.gmask in example["tokens"]
    assert 180 < long_blanks < 240
