"""Megatron's legacy checkpoints. transformers' GPT-2 supplies the weights and the logits."""

from argparse import Namespace

import pytest
import torch
from checkpoint.foreign import (
    assert_refused,
    assert_same,
    megatron_model,
    weights_in,
    write_megatron,
)
from infer.tiny_model import CONFIG, RandomWeights, byte_tokenizer
from transformers import GPT2Config, GPT2LMHeadModel

from snakelm.checkpoint.convert import convert
from snakelm.checkpoint.detect import find_model


@pytest.fixture(scope="module")
def theirs():
    torch.manual_seed(0)
    config = GPT2Config(n_layer=4, n_embd=16, n_head=4, n_positions=40, vocab_size=257)
    model = GPT2LMHeadModel(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def renaming(encoder, old, new):
    def edit(saved):
        model = saved["model"]["language_model"]
        model[encoder] = {key.replace(old, new): v for key, v in model.pop("encoder").items()}

    return edit


VARIANTS = {
    "whole": {},
    "tp 4, pp 2": {"tp": 4, "pp": 2},
    "interleaved": {"tp": 2, "pp": 2, "chunks": 2},
    "before zip": {"tp": 2, "_use_new_zipfile_serialization": False},
    "earlier names": {"edit": renaming("transformer", "self_attention", "attention")},
    "later names": {"edit": renaming("encoder", "layernorm", "norm")},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_foreign_files_give_transformers_logits(theirs, tmp_path, variant):
    write_megatron(tmp_path, theirs, **VARIANTS[variant])
    ours = RandomWeights(find_model(tmp_path, {"vocab_size": 257}).read_config())
    ours.tensors = weights_in(tmp_path, vocab_size=257)
    ids = torch.arange(80).view(2, 40) * 3
    torch.testing.assert_close(ours.logits(ids), theirs(ids).logits, atol=1e-4, rtol=0)


def test_our_files_are_megatrons_own(theirs, tmp_path):
    theirs.save_pretrained(tmp_path / "hf")
    convert(tmp_path / "hf", ours := tmp_path / "ours", "megatron", tp=2, pp=2)
    assert (ours / "latest_checkpointed_iteration.txt").read_text() == "release"
    for rank, stage in [(0, 0), (1, 0), (0, 1), (1, 1)]:
        with torch.serialization.safe_globals([Namespace]):
            saved = torch.load(ours / f"release/mp_rank_0{rank}_00{stage}/model_optim_rng.pt")
        layers = range(2 * stage, 2 * stage + 2)
        assert_same(saved["model"], megatron_model(theirs, layers, stage == 0, stage == 1, 2, rank))
    flags = saved["args"]
    assert (flags.padded_vocab_size, flags.params_dtype) == (512, torch.float32)
    assert saved["checkpoint_version"] == 3.0

    expected = weights_in(ours)
    (ours / "release/snakelm.json").unlink()
    assert_same(weights_in(ours), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_round_trips_need_no_flags(tmp_path, dtype):
    ours = RandomWeights(CONFIG.model_copy(update={"activation": "gelu"}))
    ours.tensors = {name: values.to(dtype) for name, values in ours.tensors.items()}
    source = ours.save(tmp_path / "start")
    route = ["megatron 4 1", "megatron 1 2", "hf 1 1", "megatron 2 2", "native 4 2", "hf 1 1"]
    for number, (to, tp, pp) in enumerate(map(str.split, route)):
        convert(source, source := tmp_path / str(number), to, tp=int(tp), pp=int(pp))
        assert_same(weights_in(source), ours.tensors)
        assert find_model(source).read_config().activation == "gelu"


def test_a_tokenizer_tells_the_padding_from_the_vocabulary(theirs, tmp_path):
    source = write_megatron(tmp_path / "megatron", theirs, tp=2)
    assert find_model(source).read_config().vocab_size == 512
    byte_tokenizer().save(tmp_path / "tokenizer")
    convert(source, tmp_path / "hf", "hf", tokenizer=tmp_path / "tokenizer")
    assert_same(GPT2LMHeadModel.from_pretrained(tmp_path / "hf").state_dict(), theirs.state_dict())


def untie(saved):
    if head := saved["model"].get("word_embeddings_for_head"):
        head["weight"] = -head["weight"]


EDITS = {
    "checkpoint_version 0,": lambda saved: saved.pop("checkpoint_version"),
    "checkpoint_version 1.0,": lambda saved: saved.update(checkpoint_version=1.0),
    "lacks args": lambda saved: saved.pop("args"),
    "Core model.* --ckpt-convert-format torch_dist": lambda saved: saved.update(
        model={"decoder.final_layernorm.weight": torch.ones(16)}
    ),
    "swiglu is True": lambda saved: setattr(saved["args"], "swiglu", True),
    "lacks .*layers.2.input_layernorm": lambda saved: setattr(saved["args"], "num_layers", 5),
    "no place for lm_head.bias": lambda s: s["model"].update(lm_head={"bias": torch.ones(3)}),
    "word_embeddings_for_head.* should be a copy": untie,
}


@pytest.mark.parametrize("message", EDITS)
def test_what_is_not_our_gpt2_is_named(theirs, tmp_path, message):
    assert_refused(write_megatron(tmp_path / "m", theirs, pp=2, edit=EDITS[message]), message)


def test_missing_ranks_and_uneven_stages_are_named(theirs, tmp_path):
    source = write_megatron(tmp_path / "m", theirs, tp=2, pp=2)
    assert_refused(source, "--pp 3 does not divide 4 layers", "megatron", pp=3)
    assert_refused(source, "no form for --tp", "hf", tp=2)
    assert_refused(source, "cannot hold a gpt2 model", "sat")
    (source / "iter_0000500/mp_rank_01_001/model_optim_rng.pt").unlink()
    assert_refused(source, "mp_rank_01_001/model_optim_rng.pt is missing")


def test_experts_are_refused_by_name(theirs, tmp_path):
    def edit(saved):
        encoder = saved["model"]["language_model"]["encoder"]
        encoder["layers.1.mlp.deepspeed_moe.gate.wg.weight"] = torch.ones(2, 16)

    assert_refused(write_megatron(tmp_path / "moe", theirs, edit=edit), "a mixture of experts")
