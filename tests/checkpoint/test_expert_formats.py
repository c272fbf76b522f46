"""Mixtures of experts in each format. `mixtral` and `qwen3_moe` are held against transformers."""

import json
import shutil
from functools import partial

import pytest
import torch
from checkpoint.expert_models import EXPERT_MODELS, their_model
from checkpoint.foreign import assert_refused, assert_same, weights_in
from checkpoint.llama_ranks import training_differences
from checkpoint.test_convert import edit_config, tensors_in
from checkpoint.test_llama_format import IDS, expect, own, read
from infer.tiny_model import byte_tokenizer
from safetensors.torch import save_file
from train.test_weights_alone import Work
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from snakelm.checkpoint.convert import convert, export_format
from snakelm.checkpoint.detect import find_model
from snakelm.core.errors import UserError
from snakelm.launch.torchrun import run_on_ranks
from snakelm.steps import convert as convert_step


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("experts")
    for name in EXPERT_MODELS:
        model = their_model(name, router_aux_loss_coef=0.03)
        model.save_pretrained(root / name, max_shard_size="100KB")
        expect(model, root / name, IDS, searches=())
    return {name: root / name for name in EXPERT_MODELS}


def test_logits_and_gradients_are_those_of_transformers(folders):
    found = run_on_ranks(partial(training_differences, list(folders.values())), 1)
    print(found)
    assert all(max(each["logits"], each["gradients"]) <= 1e-4 for each in found), found


def test_the_balancing_loss_of_one_layer_is_that_of_transformers_over_k(tmp_path):
    model = their_model("qwen3_moe", num_hidden_layers=1)
    model.save_pretrained(folder := tmp_path / "model")
    expect(model, folder, IDS, searches=())
    (found,) = run_on_ranks(partial(training_differences, [folder]), 1)
    theirs = model(IDS[:, :-1], output_router_logits=True).aux_loss.item()
    assert found["balance_loss"] > 1.01  # or any even routing would pass
    assert found["balance_loss"] * model.config.num_experts_per_tok == pytest.approx(theirs, 1e-5)


@pytest.mark.parametrize("name", EXPERT_MODELS)
def test_an_export_is_the_source_bit_for_bit(folders, tmp_path, name):
    source, export = folders[name], tmp_path / "export"
    convert(source, tmp_path / "native", "native", tp=2)
    convert(tmp_path / "native", export, "hf", shard_bytes=100_000)
    assert_same(tensors_in(export), tensors_in(source))
    assert find_model(export).read_config() == find_model(source).read_config()
    model, problems = AutoModelForCausalLM.from_pretrained(export, output_loading_info=True)
    assert not any(problems.values())
    assert model.config.router_aux_loss_coef == 0.03
    assert_same(model(IDS[:, :-1]).logits, torch.load(source / "expected.pt")["logits"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_a_run_with_only_weights_tunes_the_model(folders, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    work, source = Work(tmp_path), shutil.copytree(folders[name], tmp_path / "source")
    byte_tokenizer().save(source)
    work.write(source)
    work.train()
    convert_step.run_step(work.load(), work.folder, work.store)
    assert find_model(work.folder.model).read_config() == find_model(source).read_config()
    before, after = tensors_in(source), tensors_in(work.folder.model)
    assert before.keys() == after.keys()
    assert not any(before[key].equal(after[key]) for key in before if key.endswith("gate.weight"))
    assert AutoConfig.from_pretrained(work.folder.model).router_aux_loss_coef == 0.03
    ids = AutoTokenizer.from_pretrained(work.folder.model).encode("e\u0301 12")
    assert ids == byte_tokenizer().encode("e\u0301 12")  # and not by Qwen's rules


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_stacked_experts_are_read_as_those_of_released_files(folders, tmp_path, name):
    model, expected = their_model(name), weights_in(folders[name])
    model.save_pretrained(tmp_path / "saved", save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in tensors_in(tmp_path / "saved")
    assert_same(weights_in(tmp_path / "saved"), expected)

    model.config.save_pretrained(tmp_path / "pickled")
    strided = {k: v.mT.contiguous().mT if v.ndim == 3 else v for k, v in model.state_dict().items()}
    torch.save(strided, tmp_path / "pickled/pytorch_model.bin")
    assert_same(weights_in(tmp_path / "pickled"), expected)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"num_local_experts": 3}, r"gate\.weight is \[4, 32\], not \[3, 32\]"),
        ({"intermediate_size": 24}, r"experts\.0\.w3\.weight is \[48, 32\], not \[24, 32\]"),
    ],
)
def test_stacked_experts_of_other_sizes_are_refused(tmp_path, values, message):
    their_model("mixtral").save_pretrained(tmp_path / "source", save_original_format=False)
    edit_config(tmp_path / "source", **values)
    assert_refused(tmp_path / "source", message)


def test_experts_in_both_forms_are_refused(folders, tmp_path):
    model = their_model("mixtral")
    model.config.save_pretrained(source := tmp_path / "source")
    stacked = {key: value for key, value in model.state_dict().items() if value.ndim == 3}
    save_file(tensors_in(folders["mixtral"]) | stacked, source / "model.safetensors")
    assert_refused(source, "name the same weight")


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("mixtral", {}),
        ("mixtral", {"num_experts": 3, "num_local_experts": 5, "sliding_window": 9}),
        ("mixtral", {"rope_theta": 50, "norm_topk_prob": False, "mlp_only_layers": [0]}),
        ("qwen3_moe", {"num_hidden_layers": 2}),
        ("qwen3_moe", {"num_local_experts": 9, "num_experts": 12, "num_hidden_layers": 2}),
        ("qwen3_moe", {"decoder_sparse_step": 3, "mlp_only_layers": [5, 99, -1]}),
        ("qwen3_moe", {"sliding_window": 9, "num_experts": 0, "num_hidden_layers": 2}),
        ("qwen3_moe", {"mlp_only_layers": [0], "num_hidden_layers": 1, "head_dim": 128}),
        ("qwen3_moe", {"use_sliding_window": True, "max_window_layers": 1, "num_hidden_layers": 2}),
    ],
)
def test_keys_mean_what_they_do_to_transformers(tmp_path, kind, values):
    ours, config = read(tmp_path, model_type=kind, **values), AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        layers = AutoModelForCausalLM.from_config(config).model.layers
    names = {"kv_heads": "num_key_value_heads", "ffn_size": "intermediate_size"}
    names |= {"context_length": "max_position_embeddings", "norm_epsilon": "rms_norm_eps"}
    names |= {key: key for key in ("vocab_size", "hidden_size", "sliding_window")}
    assert [getattr(ours, key) for key in names] == [getattr(config, key) for key in names.values()]
    assert (ours.layers, ours.head_size) == (len(layers), layers[0].self_attn.head_dim)
    assert ours.rope_theta == config.rope_parameters["rope_theta"]
    sizes = ours.experts, ours.experts_per_token, ours.expert_units, ours.normalize_top_k
    for number, mlp in enumerate(layer.mlp for layer in layers):
        assert hasattr(mlp, "experts") == (ours.experts > 0 and number not in ours.dense_layers)
        if hasattr(mlp, "experts"):
            count, _, units = mlp.experts.down_proj.shape
            assert sizes == (
                count,
                mlp.gate.top_k,
                units,
                getattr(mlp.gate, "norm_topk_prob", True),
            )


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("mixtral", "router_jitter_noise", 0.01),
        ("mixtral", "num_local_experts", 0),
        ("mixtral", "num_local_experts", None),
        ("mixtral", "layer_types", ["sliding_attention"]),
        ("qwen3_moe", "layer_types", ["sliding_attention"]),
        ("qwen3_moe", "decoder_sparse_step", 0),
        ("qwen3_moe", "mlp_only_layers", "0,1"),
        ("qwen3_moe", "num_hidden_layers", 10**12),
    ],
)
def test_what_we_do_not_implement_is_refused_by_name(tmp_path, kind, key, value):
    with pytest.raises(UserError, match=rf"config\.json: .*{key} is"):
        read(tmp_path, model_type=kind, **{key: value})


@pytest.mark.parametrize(
    ("keys", "kind"),
    [
        ({"expert_ffn_size": 24, "heads": 6, "head_dim": 8, "tied_head": True}, "mixtral"),
        ({"qk_norm": True, "dense_layers": [0], "normalize_top_k": False}, "qwen3_moe"),
    ],
)
def test_a_model_of_our_own_gets_the_type_that_can_hold_it(tmp_path, keys, kind):
    ours = own(experts=4, **keys)
    convert(ours.save(tmp_path / "native"), tmp_path / "export", "hf")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    assert model.config.model_type == kind
    torch.testing.assert_close(model(IDS).logits, ours.logits(IDS)[..., :257], atol=1e-4, rtol=0)
    written = json.loads((tmp_path / "export/config.json").read_text())
    assert written["num_local_experts" if kind == "mixtral" else "num_experts"] == 4  # version 4's


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"shared_experts": 1}, "shared_experts"),
        ({"shared_experts": 1, "qk_norm": True}, "shared_experts"),
        ({"dense_layers": [0]}, "dense_layers without qk_norm"),
        ({"normalize_top_k": False}, "normalize_top_k: false without qk_norm"),
        ({"qkv_bias": True, "out_bias": True}, "qkv_bias without qk_norm"),
        ({"qkv_bias": True, "qk_norm": True}, "only one of qkv_bias and out_bias"),
        ({"sliding_window": 4, "full_attention_layers": 1}, "full_attention_layers"),
    ],
)
def test_a_model_that_neither_type_can_hold_is_exported_natively(keys, reason):
    assert export_format(own(experts=4, **keys).architecture.config) == (
        "native",
        f"none of Hugging Face's types mixtral, qwen3_moe has {reason}",
    )


@pytest.mark.parametrize("to", ["torch_dist", "megatron"])
def test_megatrons_formats_take_no_experts(folders, to):
    assert_refused(folders["mixtral"], "no form for model.experts. Use --to hf", to)


@pytest.mark.parametrize(("quantize", "most"), [("int8", 0.03), ("int4", 0.4)])
def test_experts_are_quantised_and_their_router_is_not(tmp_path, quantize, most):
    """Every token passes all experts, so that rounding cannot change its route."""
    ours = own(layers=1, experts=3, experts_per_token=3, expert_ffn_size=64, shared_experts=1)
    convert(ours.save(tmp_path / "whole"), tmp_path / "small", "native", quantize=quantize, tp=2)
    stored, exact = find_model(tmp_path / "small").open(), ours.logits(IDS)
    for name, weight in stored.architecture.weights.items():
        if ".mlp." in name:
            assert (stored.read_quantized(name, weight.whole) is None) == ("router" in name)
    ours.tensors = weights_in(tmp_path / "small")
    assert 0 < (ours.logits(IDS) - exact).norm() < most * exact.norm()
