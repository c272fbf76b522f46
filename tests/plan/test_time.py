"""Predicted times, against closed forms, PyTorch's own schedules and exact FLOP counts."""

import math
from dataclasses import replace
from types import SimpleNamespace
from typing import get_args

import pytest
import torch
from torch.distributed.pipelining import ScheduleInterleaved1F1B
from torch.utils.flop_counter import FlopCounterMode

from snakelm.checkpoint.sizing import architecture_of_run, find_run_file
from snakelm.config import ParallelConfig, load_run, parse_run
from snakelm.core.errors import UserError
from snakelm.hardware.diagnosis import (
    AllReduce,
    Collective,
    Device,
    Diagnosis,
    Exchange,
    KernelRates,
    Lockstep,
    Passes,
    RankResult,
)
from snakelm.hardware.gemm_profile import GemmProfile
from snakelm.kernels.newton_schulz import orthogonalize
from snakelm.plan.machine import find_machine
from snakelm.plan.network import Network
from snakelm.plan.pipeline import StageTime, finishing_times, turns_of
from snakelm.plan.planner import plan_run
from snakelm.plan.rates import Rates

FLOPS, BUS = 1e9, 1e8


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def small(family="gpt2", **sections):
    model = {"layers": 4, "hidden_size": 64, "heads": 4, "seq_length": 64, "vocab_size": 512}
    train = {"global_batch_size": 8, "micro_batch_size": 2, "attention": "plain"}
    values = {"model": model | {"family": family}, "data": {"prefix": "x"}, "train": train}
    return parse_run(values).replace(**sections)


def examined(path, ranks, name="a CPU", kind="cpu", kernels=None, between=None):
    device = Device(name=name, type=kind, table_entry=None, memory_bytes=2**34, free_bytes=2**34)
    facts = {"gemm_flops": {"fp32": FLOPS, "fp16": 1e13}, "attention": {"fp16": ["plain"]}}
    Diagnosis(
        ranks=[
            RankResult(rank=rank, host="a", device=device, kernels=kernels, **facts)
            for rank in range(ranks)
        ],
        within_node=AllReduce(
            ranks=2, message_bytes=1, bus_bytes_per_second=BUS, latency_seconds=0
        ),
        between_nodes=between,
    ).write(path)
    return path


@pytest.fixture
def ideal(tmp_path):
    """Plans for a machine on which only matmuls and traffic take time."""

    def plan(run):
        kinds = Rates(find_machine("cpu"), "fp32", 1).kernels
        seconds = dict.fromkeys(kinds, Passes(1e-30, 1e-30))
        seconds["product"] = Passes(1 / FLOPS, 2 / FLOPS)
        kernels = KernelRates(precision="fp32", seconds=seconds)
        file = examined(tmp_path / "doctor.json", run.parallel.ranks, kernels=kernels)
        return plan_run(run, find_machine("cpu", doctor=file)).training

    return plan


@pytest.mark.parametrize("layout", [{}, {"data": 2}, {"tensor": 2, "pipeline": 2}], ids=str)
def test_ranks_share_muons_matmuls(ideal, layout):
    run, flops = small(parallel=layout, train={"optimizer": "muon"}), FlopCounterMode(display=False)
    with flops:
        for shape in [(64, 64)] * 4 + [(256, 64), (64, 256)]:
            orthogonalize(torch.ones(run.model.layers, *shape), 1e-7)
    expected = flops.get_total_flops() / FLOPS / run.parallel.ranks
    assert ideal(run).step_parts.optimizer == pytest.approx(expected)


def scoring_again(run):
    """The FLOPs of the matmul that plain attention repeats in the backward pass."""
    source, target = run.model.seq_length, run.model.lengths.get("target_length", 0)
    return 8 * 4 * 2 * 64 * (source**2 + target**2 + source * target)


@pytest.mark.parametrize("family", ["gpt2", "glm", "t5", "llama"])
@pytest.mark.parametrize("layout", [{}, {"data": 2}, {"tensor": 2}, {"pipeline": 2}])
def test_the_matmuls_add_up_to_the_models_flops(ideal, family, layout):
    run = small(family, parallel=layout)
    flops = 8 * architecture_of_run(run).flops_per_sample + scoring_again(run)
    assert ideal(run).step_parts.compute == pytest.approx(flops / FLOPS / run.parallel.ranks)


def test_recomputation_stops_at_the_last_thing_that_backward_needs(ideal):
    run = small(train={"recompute": True})
    whole = 8 * architecture_of_run(run).hardware_flops_per_sample(True) + scoring_again(run)
    whole /= FLOPS
    last_matmuls = 8 * 4 * 2 * 64 * 256 * 64 / FLOPS
    assert ideal(run).step_seconds == pytest.approx(whole - last_matmuls)
    assert ideal(run.replace(model={"dropout": 0.1})).step_seconds == pytest.approx(whole)


def test_each_zero_stage_moves_what_fsdp_moves(ideal):
    model = architecture_of_run(small())
    half = 4 * model.parameters / 2 / BUS  # a gather between two ranks. A reduction takes two
    in_layers = sum(math.prod(w.shape) for k, w in model.weights.items() if "blocks" in k)
    expected = [2, 1 + 2, 1 + 2 * 2, 2 * (3 + in_layers / model.parameters)]  # with 2 micro-batches
    for zero, halves in enumerate(expected):
        parts = ideal(small(parallel={"data": 2, "zero": zero})).step_parts
        assert parts.communication == pytest.approx(halves * half)


@pytest.mark.parametrize("sequence", [False, True])
def test_tensor_parallelism_sums_four_times_in_a_layer(ideal, sequence):
    parts = ideal(small(parallel={"tensor": 2, "sequence": sequence})).step_parts
    states, loss = 8 * 64 * 64 * 4, 8 * 64 * 8
    each = 1.5 if sequence else 1  # a reduction, and then a gather too
    assert parts.communication == pytest.approx(((4 * 4 + 2) * each * states + loss) / BUS)


def test_ranks_that_share_a_kv_head_exchange_the_qkv_matmuls_output(ideal):
    own, shared = (
        ideal(
            small("llama", parallel={"tensor": 2}).replace(model={"kv_heads": kv_heads})
        ).step_parts.communication
        for kv_heads in (2, 1)
    )
    outputs = 4 * 8 * 64 * (4 + 2) * 16 * 4  # of all layers and samples
    assert shared - own == pytest.approx((0.5 + 1) * outputs / BUS)  # a gather and a reduction


def with_experts(experts=4, **sections):
    return small("llama").replace(model={"experts": experts}).replace(**sections)


@pytest.mark.parametrize("layout", [{}, {"data": 2, "expert": 2}, {"context": 2}], ids=str)
def test_ranks_share_the_chosen_experts_matmuls(ideal, layout):
    run = with_experts(parallel=layout).replace(model={"shared_experts": 1})
    flops = 8 * architecture_of_run(run).flops_per_sample + scoring_again(run)
    assert ideal(run).step_parts.compute == pytest.approx(flops / FLOPS / run.parallel.ranks)


def test_tokens_travel_to_their_experts_whose_gradients_then_stay(ideal):
    run = with_experts(parallel={"data": 2, "expert": 2})
    weights = architecture_of_run(run).weights.values()
    common = 4 * sum(math.prod(weight.shape) for weight in weights if not weight.of_expert)
    rows = 4 * 4 * 64 * 2 * 64 * 4  # of all layers, for a rank's samples
    assert ideal(run).step_parts.communication == pytest.approx((common + 4 * rows / 2) / BUS)


@pytest.mark.parametrize(("kv_heads", "sent_heads"), [(4, 16), (2, 12), (1, 12)])
def test_context_ranks_trade_tokens_for_heads(ideal, kv_heads, sent_heads):
    run = small("llama", parallel={"context": 2}).replace(model={"kv_heads": kv_heads})
    gradients, heads = 4 * architecture_of_run(run).parameters, 4 * 8 * 32 * sent_heads * 16 * 4
    assert ideal(run).step_parts.communication == pytest.approx((gradients + 2 * heads / 2) / BUS)


def test_an_all_to_all_between_nodes_shares_the_nodes_link(tmp_path):
    link = AllReduce(ranks=8, message_bytes=1, bus_bytes_per_second=1e6, latency_seconds=0)
    machine = find_machine("Z100", doctor=examined(tmp_path / "d", 4, "Z100", "hip", between=link))
    rates = Rates(machine.holding(small()), "fp16", 1)
    inner = Network(rates, ParallelConfig(data=8, expert=4))
    outer = Network(rates, ParallelConfig(data=4, expert=4, tensor=2))
    assert inner.all_to_all(["expert"], 400) == pytest.approx(300 / BUS)
    assert outer.all_to_all(["expert"], 400) == pytest.approx(4 * 200 / 1e6)
    # Each of a node's ranks has other experts, and so is in another ring.
    assert inner.link(["data"]).bytes_per_second == 1e6 / 4


def test_a_loop_over_many_experts_waits_for_the_host():
    def plan(precision, experts):
        run = with_experts(experts, train={"precision": precision})
        return plan_run(run, find_machine("H100"))

    assert "a loop" in " ".join(plan("fp16", 4).assumptions)
    assert "a grouped matmul" in " ".join(plan("bf16", 4).assumptions)
    looped, grouped = (plan(each, 128).training.step_parts.compute for each in ("fp16", "bf16"))
    assert looped > 1.5 * grouped


def test_a_plan_says_what_it_assumes_of_the_router():
    run = with_experts(16, parallel={"data": 4, "expert": 4}, inference={"prompts": ["a"] * 8})
    said = " ".join(plan_run(run, find_machine("cpu")).assumptions)
    assert "twice its share needs" in said and "4 times its share" in said
    chosen = torch.rand(4000, 8, 16, generator=torch.Generator().manual_seed(0)).topk(2).indices
    seen = torch.zeros(4000, 16).scatter_(1, chosen.flatten(1), 1).sum(1).mean()
    assert f"reads {seen:.3g} of a layer's 16" in said


def test_cpu_ranks_pay_for_each_collective_and_wait_for_the_slowest(ideal, tmp_path):
    run = small(parallel={"data": 2})
    plain, diagnosis = ideal(run).step_parts, Diagnosis.read(tmp_path / "doctor.json")
    exchanges = dict.fromkeys(get_args(Collective), Exchange(1.0, 2 / BUS))
    diagnosis.within_node.lockstep = Lockstep(exchanges=exchanges, lag=0.1)
    parts = plan_run(run, replace(find_machine("cpu"), diagnosis=diagnosis)).training.step_parts
    sums = 4 + 1 + 2  # of each layer's gradients and of the rest, and those that end a step
    assert parts.communication == pytest.approx(plain.communication + sums + 0.1 * plain.compute)


def test_tiles_before_a_window_take_no_time(ideal):
    whole = small("llama", model={"seq_length": 1024})
    sliding = whole.replace(model={"sliding_window": 257})
    saved = ideal(whole).step_seconds - ideal(sliding).step_seconds
    # Three tiles in each of 4 layers and 8 samples, in seven matmuls.
    assert saved == pytest.approx(3 * 4 * 8 * 7 * 2 * 256**2 * 64 / FLOPS)


@pytest.mark.parametrize(
    ("changes", "on_a_dcu"),
    [
        ({}, "fused"),
        ({"model": {"sliding_window": 64}}, "fused"),
        ({"model": {"sliding_window": 63}}, "plain"),
        ({"train": {"document_masks": True}}, "plain"),
    ],
)
def test_a_mask_costs_a_dcu_its_flash_attention(changes, on_a_dcu):
    run = small("llama", train={"attention": "auto"}).replace(**changes)
    kinds = [plan_run(run, find_machine(name)).training.attention for name in ("K100_AI", "A100")]
    assert kinds == [on_a_dcu, "fused"]


@pytest.mark.parametrize(
    ("ranks", "own", "count"), [(4, 1, 4), (4, 1, 2), (4, 1, 400), (4, 2, 8), (3, 4, 60)]
)
def test_equal_stages_idle_as_in_the_megatron_paper(ranks, own, count):
    ends = finishing_times([StageTime(1 / own, 2 / own)] * (ranks * own), ranks, count, 0)
    assert max(ends) == pytest.approx(3 * (count + (ranks - 1) / own))


def test_the_slowest_stage_sets_the_pace():
    stages = [StageTime(1, 2), StageTime(2, 4)]
    assert max(finishing_times(stages, 2, 100, 0.5)) == pytest.approx(600 + 3 + 1)


@pytest.mark.parametrize(("ranks", "own", "count"), [(2, 2, 4), (4, 3, 10), (4, 1, 3), (3, 2, 2)])
def test_the_order_of_turns_is_pytorchs(ranks, own, count):
    schedule = object.__new__(ScheduleInterleaved1F1B)
    vars(schedule).update(
        n_local_stages=own,
        pp_group_size=ranks,
        _n_microbatches=count,
        microbatches_per_round=count // max(1, count // ranks),
        _stages=[SimpleNamespace()] * own,
    )
    for rank in range(ranks):
        theirs = [
            (action.stage_index, action.microbatch_index, action.computation_type.value != "F")
            for action in schedule._calculate_single_rank_operations(rank)
            if action
        ]
        assert turns_of(rank, ranks, ranks * own, count) == theirs


def recipe(*overrides):
    return load_run(find_run_file("gpt2_13b"), overrides)


def test_the_13b_recipe_idles_and_smaller_or_interleaved_batches_help():
    def idle(*overrides):
        plan = plan_run(recipe(*overrides), find_machine("Z100")).training
        return plan.step_parts.pipeline_idle / plan.step_seconds

    assert idle() == pytest.approx(3 / 7, abs=0.03)
    assert idle("train.micro_batch_size=1") < 0.32
    assert idle("parallel.schedule=interleaved") < 0.35


def test_the_network_counts_only_between_nodes(tmp_path):
    def seconds(run, network):
        link = AllReduce(ranks=8, message_bytes=1, bus_bytes_per_second=network, latency_seconds=0)
        file = examined(tmp_path / "doctor.json", 4, "Z100", "hip", between=link)
        return plan_run(run, find_machine("Z100", doctor=file)).training.step_seconds

    one_node, two = small(parallel={"data": 4}), small(parallel={"data": 4, "tensor": 2})
    assert seconds(one_node, 1e5) == seconds(one_node, 1e11)
    assert seconds(two, 1e5) > 2 * seconds(two, 1e11)


def test_a_pass_hides_no_more_traffic_than_its_own_length(tmp_path):
    link = AllReduce(ranks=8, message_bytes=1, bus_bytes_per_second=2e9, latency_seconds=0)
    machine = find_machine("Z100", doctor=examined(tmp_path / "d", 4, "Z100", "hip", between=link))
    machine.diagnosis.within_node.bus_bytes_per_second = 2e9
    layout = ("data=48", "tensor=1", "pipeline=1", "zero=3")
    plan = plan_run(recipe("train.micro_batch_size=1", *(f"parallel.{k}" for k in layout)), machine)
    traffic = (2 + 2 + 4) * plan.parameters * 47 / 48 / 2e9
    assert plan.training.step_seconds == pytest.approx(traffic, rel=0.03)


def profile_of(name):
    return GemmProfile(
        device_name=name,
        torch_version="2",
        dtype="fp16",
        products=[],
        ceiling_flops={"fp16": 5e12},
        memory_bytes_per_second=3e11,
    )


def test_measurements_take_the_place_of_the_table():
    machine = find_machine("Z100")
    listed = plan_run(recipe(), machine)
    measured = plan_run(recipe(), replace(machine, profile=profile_of("Z100")))
    assert measured.samples_per_second < listed.samples_per_second / 2
    assert measured.training.peak_flops == listed.training.peak_flops == 20.48e12
    assert "4.5 TFLOP/s, 90% of the measured GEMM ceiling" in " ".join(measured.assumptions)


def test_another_devices_measurements_are_left_out_or_refused(tmp_path):
    folder = SimpleNamespace(gemm_profile=tmp_path / "profile.json", doctor=tmp_path / "none")
    profile_of("Z100L").write(folder.gemm_profile)
    assert find_machine("Z100L", folder).profile
    assert "measured on Z100L" in plan_run(small(), find_machine("Z100", folder)).assumptions[-1]
    with pytest.raises(UserError, match="measured on Z100L, not on Z100"):
        find_machine("Z100", profile=folder.gemm_profile)


def test_a_device_that_only_the_doctor_knows(tmp_path):
    file = examined(tmp_path / "doctor.json", 2, "Novel 9000", "cuda")
    plan = plan_run(small(train={"attention": "auto"}), find_machine("Novel 9000", doctor=file))
    assert (plan.training.precision, plan.training.attention) == ("fp16", "plain")
    assert (plan.device.memory_bytes, plan.device.per_node) == (2**34, 2)


@pytest.mark.parametrize("attention", ["fused", "plain"])
def test_the_doctor_times_every_kernel_that_a_plan_asks_for(attention):
    import torch

    from snakelm.doctor.kernel_timing import measure_kernels

    seconds = measure_kernels(torch.device("cpu"), "fp32", attention, 1e9).seconds
    wanted = set(Rates(find_machine("cpu"), "fp32", 1).kernels)
    assert set(seconds) == wanted - ({"attention"} if attention == "plain" else set())
    assert all(passes.forward > 0 for passes in seconds.values())
