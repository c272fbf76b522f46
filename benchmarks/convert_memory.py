"""Peak private memory of `snakelm convert`, on SAT checkpoints of GLM-130B's width at TP 8.

    python benchmarks/convert_memory.py FOLDER [--layers 2 4] [--to sat native ft]

FOLDER needs 7.3 GB for each layer. What is written there is deleted. Linux only.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

HIDDEN, FFN, VOCAB, RANKS = 12288, 32768, 1024, 8
LARGEST_TENSOR_BYTES = 2 * FFN * HIDDEN * 2
LIMIT_BYTES = 2 * LARGEST_TENSOR_BYTES + 10**9


def write_source(root: Path, layers: int) -> None:
    """Each rank's matrices repeat one random row, which is quick. Conversion cannot tell."""
    matrices = {
        "attention.query_key_value": (3 * HIDDEN // RANKS, HIDDEN),
        "attention.dense": (HIDDEN, HIDDEN // RANKS),
        "mlp.dense_h_to_4h": (2 * FFN // RANKS, HIDDEN),
        "mlp.dense_4h_to_h": (HIDDEN, FFN // RANKS),
    }
    block = matrices | {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    modules = {f"layers.{n}.{name}": shape for n in range(layers) for name, shape in block.items()}
    shapes = {"word_embeddings.weight": (VOCAB // RANKS, HIDDEN)}
    for name, shape in (modules | {"final_layernorm": (HIDDEN,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    (root / "1").mkdir(parents=True)
    (root / "latest").write_text("1")
    for rank in range(RANKS):
        module = {
            f"transformer.{key}": torch.randn(shape[1]).half().repeat(shape[0], 1)
            if len(shape) == 2
            else torch.ones(shape).half()
            for key, shape in shapes.items()
        }
        torch.save({"module": module}, root / "1" / f"mp_rank_{rank:02d}_model_states.pt")


def peak_private_bytes(command: list[str]) -> int:
    """The kernel keeps no peak of RssAnon, so it is sampled, every 5 ms."""
    peak = 0
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            if found := re.search(r"RssAnon:\s+(\d+) kB", status):
                peak = max(peak, 1024 * int(found[1]))
            time.sleep(0.005)
    if process.returncode:
        sys.exit(process.returncode)
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--to", nargs="+", default=["sat", "native", "ft"])
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)

    print(f"largest tensor {LARGEST_TENSOR_BYTES / 1e9:.2f} GB, limit {LIMIT_BYTES / 1e9:.2f} GB")
    peaks = []
    for layers in arguments.layers:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
            source, result = Path(scratch, "source"), Path(scratch, "result")
            write_source(source, layers)
            for to in arguments.to:
                command = [sys.executable, "-m", "snakelm", "convert", str(source), str(result)]
                started = time.monotonic()
                peaks.append(peak_private_bytes([*command, "--to", to, "--tp", "1"]))
                seconds = time.monotonic() - started
                line = f"{layers} layers to {to}: peak RssAnon {peaks[-1] / 1e9:.2f} GB"
                print(f"{line}, {seconds:.0f} s", flush=True)
                shutil.rmtree(result)
    if max(peaks) > LIMIT_BYTES:
        sys.exit("over the limit")


if __name__ == "__main__":
    main()
