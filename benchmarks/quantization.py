"""What quantising costs a model in perplexity and KL divergence, and what it saves in memory.

python benchmarks/quantization.py [MODEL] [--windows 16] [--length 1024]
"""

import argparse
import math
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from snakelm.checkpoint.detect import find_model
from snakelm.config import RunFolder, load_run, parse_run
from snakelm.config.paths import shipped_project
from snakelm.data.store import DataStore
from snakelm.data.tokens.indexed import TokenFile, spread_windows
from snakelm.infer.gemm.shapes import Workload
from snakelm.infer.loading import LoadedModel, load_model
from snakelm.steps.preprocess import prepare

GPT2 = "openai-community/gpt2"


def windows_of(prefix: Path, count: int, length: int) -> Tensor:
    """[count, length] tokens, from evenly spaced places in a corpus."""
    windows = spread_windows(TokenFile(prefix).tokens, count, length)
    return torch.from_numpy(np.stack(list(windows)).astype(np.int64))


@torch.no_grad()
def compare(models: Sequence[LoadedModel], windows: Tensor) -> list[tuple[float, float]]:
    """Each one's perplexity, and its KL divergence from the first, which chance moves far less.

    Both are of each token but a window's first, given those before it.
    """
    sums = torch.zeros(len(models), 2, dtype=torch.float64)
    for ids in windows:
        logs = [m.stage.logits(m.stage(ids[None, :-1]))[0].log_softmax(-1) for m in models]
        for own, each in zip(sums, logs, strict=True):
            own[0] += F.nll_loss(each, ids[1:])
            own[1] += F.kl_div(each, logs[0], reduction="batchmean", log_target=True)
    return [(math.exp(loss), divergence) for loss, divergence in (sums / len(windows)).tolist()]


def held_bytes(model: LoadedModel) -> int:
    return sum(tensor.nbytes for tensor in model.stage.parameters())


def demo_corpus(store: DataStore, model: str = GPT2) -> Path:
    """In that model's tokens."""
    run = load_run(shipped_project() / "config/runs/demo.yaml")
    if model != GPT2:
        tokenizer = {"tokenizer": {"file": str(find_model(model).folder)}}
        run = parse_run(run.model_dump(include={"model", "data"}, exclude_unset=True) | tokenizer)
    with tempfile.TemporaryDirectory() as scratch:
        prepare(run, RunFolder(Path(scratch)), store)
    return store.token_prefix(run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=GPT2)
    parser.add_argument("--prefix", type=Path, help="token files; by default the demo's corpus")
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--length", type=int, default=1024)
    options = parser.parse_args()
    prefix = options.prefix or demo_corpus(DataStore(options.data_dir), options.model)
    windows = windows_of(prefix, options.windows, options.length)
    source, workload = find_model(options.model).open(), Workload(1, options.length, 1)

    models, seconds = [], []
    for kind in (None, "int8", "int4"):
        started = time.perf_counter()
        models.append(load_model(source, workload, torch.device("cpu"), "fp32", quantize=kind))
        seconds.append(time.perf_counter() - started)
    results = compare(models, windows)
    print("| Weights | Perplexity | Change | KL divergence | MB | Seconds to load |")
    print("|---|--:|--:|--:|--:|--:|")
    for model, (value, divergence), loading in zip(models, results, seconds, strict=True):
        print(
            f"| {model.quantize or 'fp32'} | {value:.2f} | {value / results[0][0] - 1:+.2%} | "
            f"{divergence:.4f} | {held_bytes(model) / 1e6:.0f} | {loading:.1f} |"
        )


if __name__ == "__main__":
    main()
