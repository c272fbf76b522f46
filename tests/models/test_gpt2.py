import subprocess
import sys

import pytest

from snakelm.config import ModelConfig, ParallelConfig, load_run
from snakelm.config.paths import shipped_project
from snakelm.models import architecture_of
from snakelm.models.weights import InitialWeights
from snakelm.parallel.stages import rank_flops, split_for_training, split_layers


def recipe(name):
    file = shipped_project() / f"config/runs/{name}.yaml"
    return architecture_of(load_run(file, ["model.vocab_size=50257"]).model)


def small(**changes):
    sizes = {"layers": 2, "hidden_size": 32, "heads": 4, "seq_length": 16, "vocab_size": 600}
    return architecture_of(ModelConfig(**sizes | changes))


def test_the_recipes_have_their_published_sizes():
    assert recipe("gpt2").parameters == 30_357_504
    assert recipe("gpt2").flops_per_sample == 212_902_871_040
    assert recipe("gpt2_345m").parameters == 354_871_296
    # LiBai pads the vocabulary to 50,688 at TP 4.
    assert recipe("gpt2_13b").parameters == 13_100_130_304 - (50688 - 50304) * 4096


def test_any_part_of_a_new_weight_equals_that_part_of_the_whole():
    architecture = small(hidden_size=300)
    source, weight = InitialWeights(architecture, 1), architecture.weights["tokens.weight"]
    whole = source.read("tokens.weight", weight.whole)
    part = source.read("tokens.weight", (range(250, 620), range(100, 290)))
    assert part.equal(whole[250:620, 100:290])
    assert whole[:600].std().item() == pytest.approx(0.02, rel=0.02)
    assert not whole[:256].equal(whole[256:512])
    assert not whole.equal(InitialWeights(architecture, 2).read("tokens.weight", weight.whole))


def test_stages_are_balanced_by_cost():
    def sizes(architecture, stages):
        return [len(layers) for layers in split_layers(architecture, stages)]

    assert sizes(recipe("gpt2_13b"), 4) == [16, 16, 16, 16]
    assert sizes(recipe("gpt2_13b"), 5) == [13, 13, 13, 13, 12]
    assert sizes(recipe("gpt2_345m"), 4) == [7, 7, 7, 3]  # its output layer costs 3.5 layers
    assert sizes(recipe("gpt2"), 2) == [5, 1]
    assert sizes(recipe("gpt2"), 6) == [1] * 6


def test_in_training_a_costly_output_layer_gets_a_stage_of_its_own():
    def sizes(name, stages):
        return [len(layers) for layers in split_for_training(recipe(name), stages)]

    assert sizes("gpt2", 1) == [6]
    assert sizes("gpt2", 2) == [6, 0]
    assert sizes("gpt2_345m", 4) == [7, 7, 7, 3]
    assert sizes("gpt2_345m", 8) == [3, 3, 3, 3, 4, 4, 4, 0]
    assert sizes("gpt2_345m", 7) == [4, 4, 4, 4, 4, 4, 0]
    assert sizes("gpt2_13b", 64) == [1] * 64  # two layers on one stage would cost more
    gpt2 = recipe("gpt2")
    flops = rank_flops(gpt2, ParallelConfig(pipeline=2))
    assert flops == [sum(gpt2.layer_flops()), gpt2.head_flops()]


ONE_OF_96 = """
import torch, torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from snakelm.config import load_run
from snakelm.models import architecture_of
from snakelm.parallel.mesh import Mesh
from snakelm.parallel.model import ShardedModel
run = load_run("config/runs/gpt2_13b.yaml", ["model.vocab_size=50257"])
dist.init_process_group("fake", store=FakeStore(), rank=95, world_size=96)
Mesh.gather = lambda self, value: [value] * 96  # there are no other ranks to answer
mesh = Mesh(run.parallel, torch.device("cpu"), FakeStore())
model = ShardedModel(architecture_of(run.model), run, mesh, torch.float16)
assert all(list(s.values.shape) == [len(axis) for axis in s.box] for s in model.shards)
print(sum(shard.values.numel() for shard in model.shards))
print([line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line][0])
"""


@pytest.mark.slow
def test_a_rank_of_the_13b_recipe_holds_only_its_own_part():
    output = subprocess.check_output([sys.executable, "-c", ONE_OF_96], cwd=shipped_project())
    held, peak_kib = map(int, output.split())
    assert held == pytest.approx(recipe("gpt2_13b").parameters / 96, rel=0.06)
    assert peak_kib * 1024 < 2e9  # the whole model takes 52 GB, and this rank's stage 13 GB
