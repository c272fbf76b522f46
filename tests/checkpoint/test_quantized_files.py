"""Integers and scales pass through conversions unchanged."""

import pytest
import torch
from checkpoint.foreign import assert_refused, assert_same, weights_in
from infer.tiny_model import GLM, RandomWeights
from sat_files import native_weights, quantized_shard, random_glm, shard_of, write_sat

from snakelm.checkpoint.convert import convert
from snakelm.checkpoint.detect import find_model
from snakelm.infer.quantizing import prepared_for, quantized_part

HEADS = {"heads": 8}
both_widths = pytest.mark.parametrize("bits", [8, 4])


def modules_in(root):
    loaded = (torch.load(path)["module"] for path in sorted(root.glob("*/mp_rank_*.pt")))
    return [{k: v for k, v in module.items() if "inv_freq" not in k} for module in loaded]


def expanded(key, whole, tp, bits):
    """What SAT multiplies by."""
    if whole.ndim == 1 or "embeddings" in key:
        return whole
    by_columns = key.endswith(("dense.weight", "4h_to_h.weight"))
    shards = [shard_of(key, whole, tp, rank) for rank in range(tp)] if by_columns else [whole]
    scales = [quantized_shard(shard, bits)[1][:, None] for shard in shards]
    return torch.cat(
        [(s / scale).round() * scale for s, scale in zip(shards, scales, strict=True)], 1
    )


@both_widths
def test_sats_integers_are_read_at_any_cut(tmp_path, bits):
    tensors = write_sat(tmp_path, layers=1, tp=4, bits=bits)
    expected = native_weights({k: expanded(k, whole, 4, bits) for k, whole in tensors.items()})
    stored = find_model(tmp_path, HEADS).open()
    assert stored.quantization == f"int{bits}"
    for name, weight in stored.architecture.weights.items():
        for box in (weight.box(ranks, rank) for ranks in (1, 5, 8) for rank in range(ranks)):
            index = tuple(slice(axis.start, axis.stop) for axis in box)
            assert torch.equal(stored.read(name, box), expected[name][index]), (name, box)
    down = stored.architecture.weights[name := "blocks.0.mlp.down.weight"]
    groups = [stored.read_quantized(name, down.box(n, 0)).scales.shape[1] for n in (1, 2, 4, 8)]
    assert groups == [4, 2, 1, 1]
    assert stored.read_quantized("tokens.weight", (range(1), range(1))) is None


@both_widths
def test_quantising_gives_sats_files(tmp_path, bits):
    write_sat(tmp_path / "plain", layers=1, tp=4)
    write_sat(tmp_path / "theirs", layers=1, tp=2, bits=bits)
    convert(
        tmp_path / "plain", tmp_path / "ours", "sat", tp=2, quantize=f"int{bits}", assumed=HEADS
    )
    assert_same(modules_in(tmp_path / "ours"), modules_in(tmp_path / "theirs"))


@both_widths
def test_a_round_trip_keeps_integers_and_scales(tmp_path, bits):
    write_sat(source := tmp_path / "start", layers=1, tp=2, bits=bits)
    for to, tp in [("native", 1), ("sat", 8), ("native", 4), ("sat", 2)]:
        convert(source, source := tmp_path / f"{to}{tp}", to, tp=tp, assumed=HEADS)
    assert_same(modules_in(source), modules_in(tmp_path / "start"))
    convert(source, tmp_path / "ft", "ft")
    assert_same(weights_in(tmp_path / "ft"), weights_in(source))


def test_merging_scales_must_be_asked_for(tmp_path):
    write_sat(sat := tmp_path / "sat", layers=1, tp=4, bits=8)
    assert_refused(sat, "2 scales for each row.*--quantize int8", "sat", tp=2, assumed=HEADS)
    convert(sat, tmp_path / "merged", "sat", tp=2, quantize="int8", assumed=HEADS)
    merged, before = weights_in(tmp_path / "merged"), weights_in(sat, **HEADS)
    assert torch.equal(merged["blocks.0.mlp.up.weight"], before["blocks.0.mlp.up.weight"])
    original = native_weights(random_glm(layers=1))[name := "blocks.0.mlp.down.weight"]
    assert (merged[name] - original).abs().max() <= original.abs().max() / 127  # two half steps


@both_widths
def test_native_files_hold_what_quantising_in_memory_gives(tmp_path, bits):
    ours, kind = RandomWeights(GLM), f"int{bits}"
    convert(ours.save(tmp_path / "plain"), tmp_path / "small", "native", quantize=kind)
    stored, loaded = find_model(tmp_path / "small").open(), prepared_for(ours, kind)
    for name, weight in ours.architecture.weights.items():
        if name.startswith("blocks.") and len(weight.shape) == 2:
            expected = quantized_part(loaded, name, weight.whole, kind, torch.device("cpu"))
            assert_same(vars(stored.read_quantized(name, weight.whole)), vars(expected))
        else:
            assert torch.equal(stored.read(name, weight.whole), loaded.read(name, weight.whole))


def test_int4_needs_pairs_of_columns(tmp_path):
    write_sat(tmp_path / "sat", layers=1, ffn=24, tp=1)
    options = {"tp": 8, "quantize": "int4", "assumed": HEADS}
    assert_refused(tmp_path / "sat", "mlp.down.weight has 3", "sat", **options)
