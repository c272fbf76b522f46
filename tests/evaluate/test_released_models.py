"""The loss of released models, against transformers and the harness's rolling log-likelihood."""

import json
import math

import pytest
from helpers import snakelm

from snakelm.checkpoint.detect import find_model

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"
SHORT = "Our roads are wearing out, and I ask the Congress to pass a highway bill. 国会通过了预算。"


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


@pytest.mark.parametrize(
    ("name", "window", "layouts"),
    [(GPT2, 48, [1]), soak(GPT2, None, [1, 2]), soak(SMOL, 400, [1, 3])],
)
@pytest.mark.slow
def test_the_loss_is_that_of_transformers(name, window, layouts, tmp_path):
    import torch
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    theirs = HFLM(str(find_model(name).folder), max_length=window, device="cpu", dtype="float32")
    years = range(1900, 1900 + theirs.max_length // 9)
    long = " ".join(f"In {year}, the Congress met {year % 7} times a week." for year in years)
    assert len(theirs.tok_encode(long)) > theirs.max_length
    (tmp_path / "short.txt").write_text(SHORT)
    (tmp_path / "long.txt").write_text(long)

    ids = torch.tensor([[theirs.prefix_token_id, *theirs.tok_encode(SHORT)]])
    with torch.no_grad():
        loss = theirs.model(ids, labels=ids).loss.item()
    requests = [Instance("loglikelihood_rolling", {}, (text,), 0) for text in (SHORT, long)]
    nats = -sum(theirs.loglikelihood_rolling(requests, disable_tqdm=True))
    tokens = sum(len(theirs.tok_encode(text)) for text in (SHORT, long))
    bits = nats / math.log(2) / len((SHORT + long).encode())

    for ranks in layouts:
        flags = ["--tp", ranks, "--device", "cpu", *(["--window", window] if window else [])]
        flags += ["--text", "short.txt", "--text", "*.txt", "--json"]
        texts = json.loads(snakelm("evaluate", name, *flags, cwd=tmp_path).stdout)["texts"]
        short, both = texts.values()
        assert short["loss"] == pytest.approx(loss, abs=1e-4)
        assert both["tokens"] == tokens
        assert both["loss"] == pytest.approx(nats / tokens, abs=1e-4)
        assert both["bits_per_byte"] == pytest.approx(bits, abs=1e-5)
