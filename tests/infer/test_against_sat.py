"""Our GLM's logits against those of SwissArmyTransformer, the code that GLM-130B runs on."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from infer.tiny_model import RandomWeights
from torch.distributed.device_mesh import init_device_mesh

from benchmarks.forcing import forced_logits
from snakelm.config import ModelConfig, ParallelConfig
from snakelm.core.files import atomic_folder
from snakelm.infer.gemm.shapes import Workload
from snakelm.infer.loading import load_model
from snakelm.launch.torchrun import run_on_ranks
from snakelm.models import architecture_of
from snakelm.parallel.mesh import open_mesh

CPU = torch.device("cpu")
PACKAGES = ("SwissArmyTransformer==0.4.12", "einops==0.8.2")
CONFIG = ModelConfig(
    family="glm", layers=3, hidden_size=64, heads=8, ffn_size=96, seq_length=32, vocab_size=256
)
ARCHITECTURE = architecture_of(CONFIG)
EOS, MASK, GMASK, SMASK, SOP, _ = ARCHITECTURE.markers
FILLING = [9, 201, 33, 150, 77, 4]
# Each context, and the positions of sop and the filling after it.
CASES = [
    ([5, 80, 200, 7, GMASK], [5, 6, 7, 8, 9, 10, 11]),
    ([17, 3, MASK, 44, 120, 61, 8, EOS], [2] * 7),
    ([SMASK, 99, EOS], [0] * 7),
]
LAYOUTS = [(2, 1), (8, 1), (1, 2), (4, 2)]  # TP and PP
NAMES = {
    "transformer.": "",
    "word_embeddings": "tokens",
    "final_layernorm": "final_norm",
    "layers.": "blocks.",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "mlp_norm",
    "query_key_value": "qkv",
    "dense_h_to_4h": "up",
    "dense_4h_to_h": "down",
    "attention.dense": "attention.out",
}


def inputs_of(context, later_positions):
    ids = torch.tensor([[*context, SOP, *FILLING]])
    return ids, torch.tensor([[*range(len(context)), *later_positions]])


def weights_of(state):
    weights = RandomWeights(CONFIG)
    weights.tensors = {}
    for name, values in state.items():
        for theirs, ours in NAMES.items():
            name = name.replace(theirs, ours)
        if ".up." in name:  # their two halves are our alternate rows
            values = torch.stack(values.chunk(2), 1).flatten(0, 1)
        if not name.endswith("inv_freq"):
            weights.tensors[name] = values
    assert weights.tensors.keys() == ARCHITECTURE.weights.keys()
    return weights


@pytest.fixture(scope="module")
def sat_packages(pytestconfig, tmp_path_factory):
    """Without its dependencies, which include DeepSpeed."""
    cache = getattr(pytestconfig, "cache", None)
    folder = (cache.mkdir("sat") if cache else tmp_path_factory.mktemp("sat")) / "+".join(PACKAGES)
    if not folder.exists():
        with atomic_folder(folder) as scratch:
            install = ["pip", "install", "--quiet", "--no-deps", "--target", scratch, *PACKAGES]
            subprocess.run([sys.executable, "-m", *install], check=True)
    return folder


@pytest.fixture(scope="module")
def oracle(sat_packages, tmp_path_factory):
    """SAT's state dict, and its logits for each case."""
    folder, inputs = tmp_path_factory.mktemp("oracle"), []
    for context, later_positions in CASES:
        ids, positions = inputs_of(context, later_positions)
        slots = torch.arange(ids.size(1))
        visible = (slots < len(context)) | (slots <= slots[:, None])
        inputs.append((ids, positions, ~visible[None, None]))
    sizes = {
        "num_layers": CONFIG.layers,
        "hidden_size": CONFIG.hidden_size,
        "num_attention_heads": CONFIG.heads,
        "inner_hidden_size": CONFIG.ffn_size,
        "vocab_size": CONFIG.vocab_size,
        "max_sequence_length": CONFIG.seq_length,
    }
    torch.save((sizes, inputs), folder / "question")
    command = [sys.executable, Path(__file__).with_name("sat_oracle.py"), "question", "answer"]
    env = os.environ | {"PYTHONPATH": str(sat_packages), "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(command, cwd=folder, env=env, check=True)
    return torch.load(folder / "answer")


def whole_pass(model, context, later_positions):
    x, positions = inputs_of(context, later_positions)
    stage, stages = model.stage, model.pipeline_group
    if not stage.is_first:
        x = torch.empty(*x.shape, CONFIG.hidden_size)
        dist.recv(x, group=stages, group_src=0)
    x = stage(x, positions=positions, context=torch.tensor([len(context)]))
    if stage.is_last:
        return stage.logits(x)[0]
    return dist.send(x, group=stages, group_dst=1)


@torch.inference_mode()
def differences(model, expected):
    """The largest, without and with the cache. The cached cases are one batch."""
    whole = [whole_pass(model, *case) for case in CASES]
    prefixes = [ARCHITECTURE.prompting(None).prefix([*context, SOP]) for context, _ in CASES]
    steps = forced_logits(model, prefixes, FILLING, graphed=False)
    if not model.stage.is_last:
        return torch.zeros(2)
    from_sop = torch.stack([logits[-steps.size(1) :] for logits in expected])
    errors = torch.cat(whole) - torch.cat(expected), steps - from_sop
    return torch.stack([error.abs().max() for error in errors])


def differences_on_ranks(state, expected):
    """For each layout, those of all ranks. Several copies of a smaller layout run side by side."""
    found = {}
    with open_mesh(ParallelConfig(tensor=8), "cpu"):
        for tensor, pipeline in LAYOUTS:
            shape, names = (8 // tensor // pipeline, pipeline, tensor), ("copy", "pp", "tp")
            mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
            weights, workload = weights_of(state), Workload(3, 9, 7)
            model = load_model(weights, workload, CPU, "fp32", (), mesh["tp"], mesh["pp"])
            of_ranks = [torch.empty(2) for _ in range(8)]
            dist.all_gather(of_ranks, differences(model, expected))
            found[tensor, pipeline] = torch.stack(of_ranks).amax(0).tolist()
    return found


@pytest.mark.parametrize("attention", ["fused", "plain"])
def test_one_process_gives_sats_logits(oracle, attention):
    state, expected = oracle
    weights = weights_of(state)
    model = load_model(weights, Workload(3, 9, 7), CPU, "fp32")
    stage = ARCHITECTURE.build(attention=attention)
    stage.load_state_dict(weights.tensors, assign=True)
    found = differences(replace(model, stage=stage, attention=attention), expected)
    print(f"without and with the cache: {found.tolist()}")
    assert torch.cat(expected).std() > 1
    assert found.max() < 1e-4


@pytest.mark.slow
def test_every_layout_gives_sats_logits(oracle):
    found = run_on_ranks(partial(differences_on_ranks, *oracle), 8, ["snakelm.parallel.tensor"])
    print(f"by TP and PP, without and with the cache: {found}")
    assert list(found) == LAYOUTS
    assert all(0 < error < 1e-4 for errors in found.values() for error in errors)
