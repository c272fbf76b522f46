"""Training steps, beside transformers and the GEMM ceiling.

python benchmarks/training.py [CASE ...] [--peers PEER ...] [--rounds 3] [--small]
"""

import math
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import harness
import numpy as np
import torch
from harness import Contender, Turns, judged
from shapes import SMOLLM2

from snakelm.checkpoint.companions import Companions
from snakelm.checkpoint.export import Export
from snakelm.checkpoint.formats.base import Layout
from snakelm.checkpoint.formats.huggingface.model import HuggingFaceWriter
from snakelm.checkpoint.manifest import TrainingState
from snakelm.checkpoint.writing import Journal, write_files
from snakelm.config import RunConfig, load_run, parse_run
from snakelm.config.paths import shipped_project
from snakelm.infer.gemm.ceilings import measure_gemm_ceiling
from snakelm.models import Architecture, architecture_of
from snakelm.models.architecture import Example
from snakelm.models.weights import InitialWeights
from snakelm.parallel.mesh import open_mesh
from snakelm.train.trainer import ReadSamples, Trainer


class Peer(NamedTuple):
    title: str
    compiled: bool = False
    allocator: bool = False  # whether it gets our settings


OURS, OURS_IN_BF16 = "snakelm", "snakelm, bf16"
PEERS = {
    "stock": Peer("transformers"),
    "compiled": Peer("transformers, `torch.compile`", compiled=True),
    "allocator": Peer("transformers, our allocator settings", allocator=True),
    "compiled-allocator": Peer("transformers, `torch.compile`, our allocator settings", True, True),
}
CEILING_GOAL, BF16_GOAL = 0.85, 1.5
PEER_GOAL = 1.3  # over each that has our allocator settings, and so over the fastest
TOLERANCES = {"loss": 1e-4, "gradient norm": 2e-3}  # relative
BF16_TOLERANCES = {"loss": 5e-3, "gradient norm": 5e-2}
FROM_THE_TOKENIZER = {
    "gpt2": {"vocab_size": 50257},
    "t5_small": {"start_id": 0, "end_id": 1, "sentinel_id": 32099},
}
SMALL = {"layers": 2, "hidden_size": 32, "heads": 2, "ffn_size": 64, "seq_length": 32}
SMALL_BY_FAMILY = {
    "t5": {"decoder_layers": 2, "kv_size": 16, "target_length": 16},
    "llama": {"kv_heads": 1, "head_dim": 16},
}
UNSHIPPED = {
    "smollm2": SMOLLM2,
    # Of its layers and its vocabulary. So each kind of work has the same share of a step.
    "smollm2-fifth": SMOLLM2 | {"layers": 6, "vocab_size": 9856},
}


@dataclass(frozen=True)
class Case:
    run: str
    batch: int
    dropout: bool
    speed_goals: Mapping[str, float] = field(default_factory=dict)  # by peer
    memory_goals: Mapping[str, float] = field(default_factory=dict)
    ceiling_goal: float | None = None
    bf16_goal: float | None = None
    # Peers that race apart: what they keep between steps leaves no room for the others' peaks.
    apart: Sequence[str] = ()


WITH_OUR_ALLOCATOR = [name for name, peer in PEERS.items() if peer.allocator]
FASTEST = dict.fromkeys(WITH_OUR_ALLOCATOR, PEER_GOAL)
GOALS = {"ceiling_goal": CEILING_GOAL, "bf16_goal": BF16_GOAL}
CASES = {
    "gpt2": Case(
        "gpt2", 4, False, FASTEST | {"stock": 1.6, "compiled": 1.25}, {"stock": 0.4}, **GOALS
    ),
    "gpt2-dropout": Case("gpt2", 4, True, apart=WITH_OUR_ALLOCATOR),
    "t5": Case("t5_small", 2, False, {"stock": 1.2}),
    "t5-dropout": Case("t5_small", 2, True, {"stock": 1.2}),
    "smollm2-fifth": Case("smollm2-fifth", 4, False, FASTEST, **GOALS),
    "smollm2": Case(
        "smollm2",
        4,
        False,
        FASTEST | {"stock": 1.4},
        {"stock": 0.5},
        **GOALS,
        apart=WITH_OUR_ALLOCATOR,
    ),
}
USUAL_CASES = "gpt2", "smollm2-fifth"


def has_bf16_units() -> bool:
    """Without them bf16 is emulated, and far slower than fp32."""
    return bool({"avx512_bf16", "amx_bf16", "bf16"} & {*Path("/proc/cpuinfo").read_text().split()})


def small_sizes(family: str) -> dict[str, int]:
    return SMALL | SMALL_BY_FAMILY.get(family, {})


def run_of(case: Case, small: bool) -> RunConfig:
    """On one CPU rank in fp32, with the case's batch as one micro-batch."""
    if case.run in UNSHIPPED:
        run = parse_run(
            {"model": UNSHIPPED[case.run] | {"seq_length": 1024}, "data": {"prefix": "unread"}}
        )
    else:
        run = load_run(shipped_project() / f"config/runs/{case.run}.yaml")
    model = dict(FROM_THE_TOKENIZER.get(case.run, {}))
    if not case.dropout:
        model["dropout"] = 0
    if small:
        model |= small_sizes(run.model.family)
    batch = {"global_batch_size": case.batch, "micro_batch_size": case.batch}
    train = batch | {"precision": "fp32", "device": "cpu", "epochs": None, "steps": 1000}
    return run.replace(model=model, train=train, parallel={"data": 1})


def examples(architecture: Architecture, positions: range) -> Example:
    """Random tokens that follow from the position alone, with no padding."""
    config, rows = architecture.config, []
    for position in positions:
        draw = partial(np.random.default_rng(position).integers, 2, architecture.vocab_size)
        if architecture.config.has_encoder:
            source, target = draw(config.seq_length), draw(config.target_length)
            rows.append(architecture.pair_example(source, target))
        else:
            rows.append(architecture.example(draw(architecture.text_length), [position]))
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}


@contextmanager
def opened_trainer(run: RunConfig) -> Iterator[tuple[Trainer, ReadSamples]]:
    architecture = architecture_of(run.model)
    with open_mesh(run.parallel, "cpu") as mesh:
        trainer = Trainer(architecture, run, mesh, TrainingState(data_fingerprint="", settings={}))
        trainer.model.load(InitialWeights(architecture, run.train.seed))
        yield trainer, partial(examples, architecture)


def our_turns(run: RunConfig) -> Turns:
    with opened_trainer(run) as (trainer, read):
        batches = trainer.batches(read, 0)
        if run.model.dropout:
            summed, labels = trainer.evaluate(read, 0)
            trainer.step(batches)
            yield {"loss": summed / labels}
        else:
            result = trainer.step(batches)
            yield {"loss": result.loss, "gradient norm": result.grad_norm}
        yield from harness.timed(lambda: (trainer.step(batches), trainer.mesh.barrier()))


def export_initial_weights(run: RunConfig, folder: Path) -> None:
    export = Export(InitialWeights(architecture_of(run.model), run.train.seed))
    writer = HuggingFaceWriter(export, Layout())
    files = writer.files()
    write_files(export, files, folder, Journal())
    writer.describe(folder, files, Companions())


def peer_turns(run: RunConfig, folder: Path, compiled: bool, **options: str) -> Turns:
    """A step as transformers' Trainer takes it: fused AdamW, after clipping if the run clips."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    architecture, train = architecture_of(run.model), run.train
    arrays = examples(architecture, range(train.global_batch_size))
    batch = {key: torch.from_numpy(values) for key, values in arrays.items()}
    inputs = {"input_ids": batch["tokens"], "labels": batch["labels"], "use_cache": False}
    if architecture.config.has_encoder:
        kind, dropout = transformers.AutoModelForSeq2SeqLM, {"dropout_rate": run.model.dropout}
        inputs |= {"attention_mask": batch["source_mask"]}
    else:
        sites = {"embd_pdrop": "embedding", "attn_pdrop": "attention", "resid_pdrop": "residual"}
        kind = transformers.AutoModelForCausalLM
        sites = sites if run.model.family == "gpt2" else {}
        dropout = {key: run.model.dropout_at(site) for key, site in sites.items()}
        inputs |= {"shift_labels": batch["labels"]}
    model = kind.from_pretrained(folder, **dropout, **options)
    forward = torch.compile(model) if compiled and run.model.family != "llama" else model
    if compiled and forward is model:  # its layers then share one compilation
        model.loss_function = torch.compile(model.loss_function)
        for layer in model.model.layers:
            layer.compile()
    optimizer = torch.optim.AdamW(
        model.parameters(), train.lr, weight_decay=train.weight_decay, fused=True
    )

    def step(with_norm: bool = False) -> dict[str, float]:
        optimizer.zero_grad()
        loss = forward(**inputs).loss
        loss.backward()
        answer = {"loss": loss.item()}
        if with_norm:  # in fp32, a CPU's sum would be too coarse to compare
            norms = [weight.grad.norm(dtype=torch.float64) for weight in model.parameters()]
            answer["gradient norm"] = math.hypot(*norms)
        if train.clip_grad_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), train.clip_grad_norm)
        optimizer.step()
        return answer

    answer = None
    if run.model.dropout:  # each draws other masks, so the losses are compared without
        with torch.no_grad():
            answer = {"loss": model.eval()(**inputs).loss.item()}
    model.train()
    first_step = step(with_norm=True)
    yield answer or first_step
    yield from harness.timed(step)


def check_step(name: str, answer: Mapping[str, float], first: Mapping[str, float]) -> str | None:
    tolerances = BF16_TOLERANCES if name == OURS_IN_BF16 else TOLERANCES
    for key, value in answer.items():
        if not math.isclose(value, first[key], rel_tol=tolerances[key]):
            return f"its {key} is {value:.6g}, and the first contender's {first[key]:.6g}"
    return None


def compare(case: Case, run: RunConfig, peers: Sequence[str], folder: Path, rounds: int) -> bool:
    """Returns whether all were right."""
    contenders = [Contender(OURS, partial(our_turns, run))]
    if case.bf16_goal and has_bf16_units():
        in_bf16 = run.replace(train={"precision": "bf16"})
        contenders.append(Contender(OURS_IN_BF16, partial(our_turns, in_bf16)))
    for name in peers:
        turns = partial(peer_turns, run, folder, PEERS[name].compiled)
        environment = harness.OUR_ALLOCATOR if PEERS[name].allocator else {}
        contenders.append(Contender(name, turns, environment))
    contenders.append(harness.ceiling(partial(measure_gemm_ceiling, harness.CPU, "fp32")))
    results = harness.race(contenders, rounds, check_step)
    all_right, ceiling = len(results) == len(contenders), results.pop("ceiling").median("rate")

    architecture, ours, rows = architecture_of(run.model), results[OURS], []
    bf16 = results.pop(OURS_IN_BF16, None)
    for name, result in results.items():
        seconds = result.median("seconds")
        share = case.batch * architecture.flops_per_sample_causal / seconds / ceiling
        speed = judged(seconds / ours.median("seconds"), case.speed_goals.get(name))
        memory = judged(ours.peak_gb / result.peak_gb, most=case.memory_goals.get(name))
        rows.append(
            [
                PEERS[name].title if name in PEERS else name,
                result.spread("seconds", ".2f"),
                f"{case.batch * architecture.tokens_per_sample / seconds:,.0f}",
                judged(share, case.ceiling_goal if name == OURS else None, form=".0%"),
                f"{result.peak_gb:.1f}",
                *(["", ""] if name == OURS else [speed, memory]),
            ]
        )
    lengths = " + ".join(map(str, run.model.lengths.values()))
    print(
        f"`{case.run}`, {case.batch} samples of {lengths} tokens, "
        f"{'with' if case.dropout else 'without'} dropout. The loss is {ours.answer['loss']:.4f}, "
        f"and the GEMM ceiling {ceiling / 1e9:.0f} GFLOP/s.\n"
    )
    figures = ["Step, s", "Tokens/s", "Of the ceiling", "Peak, GB"]
    harness.print_table(["Trainer", *figures, "Our speed / its", "Our memory / its"], rows)
    if bf16:
        gain = judged(ours.median("seconds") / bf16.median("seconds"), case.bf16_goal)
        print(f"Our speed in bf16 / that in fp32: {gain}\n")
    elif case.bf16_goal and not has_bf16_units():
        print("This CPU has no bf16 units, so the goal for bf16 is not measured.\n")
    return all_right


def main() -> None:
    parser = harness.common_parser(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=WITH_OUR_ALLOCATOR)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    harness.print_machine(options)
    all_right = True
    for case in map(CASES.get, options.cases or USUAL_CASES):
        run = run_of(case, options.small)
        heats = [[peer] for peer in options.peers if peer in case.apart]
        together = [peer for peer in options.peers if peer not in case.apart]
        with tempfile.TemporaryDirectory() as folder:
            export_initial_weights(run, Path(folder))
            for peers in [together, *heats] if together or not heats else heats:
                all_right &= compare(case, run, peers, Path(folder), options.rounds)
    sys.exit(not all_right)


if __name__ == "__main__":
    main()
