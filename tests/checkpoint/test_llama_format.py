"""Hugging Face's llama, mistral, qwen2 and qwen3, against transformers."""

import json
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from checkpoint.expert_models import EXPERT_MODELS, their_model
from checkpoint.foreign import assert_refused, assert_same
from checkpoint.llama_ranks import BEAMS, NEW_TOKENS, differences
from checkpoint.test_convert import edit_config, tensors_in
from infer.tiny_model import RandomWeights, byte_tokenizer
from safetensors.torch import save_file
from tiny import notices
from transformers import AutoConfig, AutoModelForCausalLM

from snakelm.checkpoint.convert import convert, export_format
from snakelm.checkpoint.detect import find_model
from snakelm.config import ModelConfig
from snakelm.core.errors import UserError
from snakelm.launch.torchrun import run_on_ranks

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "vocab_size": 257}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
ORIGINAL = {"original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 0.5, "high_freq_factor": 3.0}
YARN = {"rope_type": "yarn", "factor": 2.0, "rope_theta": 100.0} | ORIGINAL
WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3 | ORIGINAL},
    "mistral": {
        "sliding_window": 5,
        "head_dim": 12,
        "rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0},
    },
    "qwen2": WINDOW | {"tie_word_embeddings": True, "rope_parameters": YARN},
    "qwen3": WINDOW
    | {"head_dim": 16, "num_key_value_heads": 1, "attention_bias": True}
    | {"rope_parameters": YARN | {"beta_fast": 2.0, "mscale": 2.0, "mscale_all_dim": 0.5}},
}
IDS = torch.randint(3, 257, (2, 25), generator=torch.Generator().manual_seed(1))
SMOL = "HuggingFaceTB/SmolLM2-135M"


def expect(model, folder, ids, searches=(("greedy", 1), ("beams", BEAMS))):
    """Saves what transformers computes. Its gradients are stored as a model, in grad/."""
    prompts = [ids[0, :11].tolist(), ids[1, :2].tolist(), ids[1, 3:10].tolist()]
    logits = model(ids[:, :-1]).logits
    # In fp32, this function's rounding alone moves a gradient of SmolLM2 by 2e-3.
    torch.nn.functional.cross_entropy(
        logits.double().flatten(0, 1), ids[:, 1:].flatten()
    ).backward()
    expected = {"ids": ids, "prompts": prompts, "logits": logits.detach()}
    model.generation_config.eos_token_id = None
    for name, beams in searches:
        generate = partial(model.generate, max_new_tokens=NEW_TOKENS, num_beams=beams)
        expected[name] = [generate(torch.tensor([p]))[0, len(p) :].tolist() for p in prompts]
    torch.save(expected, folder / "expected.pt")
    model.config.save_pretrained(folder / "grad")
    save_file({k: v.grad for k, v in model.named_parameters()}, folder / "grad/model.safetensors")


def assert_agree(folders, tensor):
    found = run_on_ranks(partial(differences, folders, tensor), tensor)
    print(tensor, found)
    assert all(max(each.values()) <= 1e-4 for each in found), found


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("llamas")
    for kind, keys in MODELS.items():
        torch.manual_seed(0)
        config = AutoConfig.for_model(kind, **json.loads(json.dumps(SIZES | keys)))
        model = AutoModelForCausalLM.from_config(config).eval()
        for parameter in model.parameters():
            parameter.data += 0.2 * torch.randn_like(parameter)
        model.save_pretrained(root / kind, max_shard_size="60KB")
        expect(model, root / kind, IDS)
    return {kind: root / kind for kind in MODELS}


@pytest.mark.parametrize("tensor", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_logits_gradients_and_tokens_are_those_of_transformers(folders, tensor):
    assert_agree(list(folders.values()), tensor)


@pytest.mark.slow
@pytest.mark.soak
def test_smollm2_computes_what_transformers_does_and_comes_back(tmp_path):
    folder, found = tmp_path / "export", find_model(SMOL)
    convert(SMOL, folder, "hf")
    assert_same(tensors_in(folder), tensors_in(found.folder))
    text = "The Congress shall have power to lay and collect taxes, duties, imposts and excises. "
    ids = torch.tensor(found.load_tokenizer().encode(text * 3)[:40]).view(2, 20)
    expect(AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), folder, ids)
    for tensor in (1, 3):
        assert_agree([folder], tensor)


@pytest.mark.parametrize("kind", MODELS)
def test_an_export_is_the_source_bit_for_bit(folders, tmp_path, kind):
    source, export = folders[kind], tmp_path / "export"
    convert(source, tmp_path / "native", "native", tp=4)
    convert(tmp_path / "native", export, "hf", shard_bytes=40_000)
    assert_same(tensors_in(export), tensors_in(source))
    assert find_model(export).read_config() == find_model(source).read_config()
    model, problems = AutoModelForCausalLM.from_pretrained(export, output_loading_info=True)
    assert model.config.model_type == kind and not any(problems.values())
    assert_same(model(IDS[:, :-1]).logits, torch.load(source / "expected.pt")["logits"])


@pytest.mark.slow
@pytest.mark.soak
def test_transformers_4_reads_an_export_alike(folders, tmp_path):
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
    packages = ["transformers==4.57.1", "huggingface_hub<1", "tokenizers==0.22.1", "requests"]
    subprocess.run([*install, "--target", tmp_path / "site", *packages], check=True)
    sources = (
        folders | {"smol": SMOL} | {name: tmp_path / "sources" / name for name in EXPERT_MODELS}
    )
    for name in EXPERT_MODELS:
        their_model(name).save_pretrained(sources[name], save_original_format=False)
    exports = [tmp_path / name for name in sources]
    for source, export in zip(sources.values(), exports, strict=True):
        convert(source, export, "hf")
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        torch.save((IDS, model(IDS).logits.detach()), export / "logits.pt")
    script = """if True:
        import sys, torch, transformers
        assert transformers.__version__.startswith("4.")
        for folder in sys.argv[1:]:
            ids, logits = torch.load(f"{folder}/logits.pt")
            model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
            print((model(ids).logits - logits).abs().max().item())
            torch.testing.assert_close(model(ids).logits, logits, atol=1e-4, rtol=0)
        tokenizer = transformers.AutoTokenizer.from_pretrained(f"{folder}/../smol")
        assert tokenizer.tokenize("a\\n\\n1") == ["a", "ĊĊ", "1"]
    """
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([sys.executable, "-c", script, *exports], check=True, env=environment)


def read(folder, **values):
    (folder / "config.json").write_text(json.dumps(values))
    return find_model(folder).read_config()


@pytest.mark.parametrize(
    "values",
    [
        *({"model_type": kind} for kind in MODELS),
        {"model_type": "llama", "num_key_value_heads": None, "head_dim": None, "rope_theta": 5e5},
        {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 2}, "rope_theta": 99},
        {"model_type": "llama", "rope_theta": 7, "rope_parameters": {"rope_theta": 9}},
        {"model_type": "llama", "rope_scaling": LLAMA3, "rope_parameters": {"rope_type": "yarn"}},
        {"model_type": "llama", "rope_scaling": YARN, "original_max_position_embeddings": 8},
        {"model_type": "mistral", "sliding_window": None},
        {"model_type": "qwen2", "sliding_window": 9, "max_window_layers": 0},
        {"model_type": "qwen2", "use_sliding_window": True, "num_key_value_heads": None},
        {"model_type": "qwen2", "use_sliding_window": True, "num_hidden_layers": 28},
        {"model_type": "qwen3", "num_hidden_layers": 2, "layer_types": ["sliding_attention"] * 2}
        | WINDOW,
    ],
)
def test_absent_and_null_keys_mean_what_they_do_to_transformers(tmp_path, values):
    ours, theirs = read(tmp_path, **values), AutoConfig.from_pretrained(tmp_path)
    names = {"kv_heads": "num_key_value_heads", "ffn_size": "intermediate_size"}
    names |= {"context_length": "max_position_embeddings", "norm_epsilon": "rms_norm_eps"}
    names |= {"vocab_size": "vocab_size", "tied_head": "tie_word_embeddings"}
    assert [getattr(ours, key) for key in names] == [getattr(theirs, key) for key in names.values()]
    assert ours.head_size == getattr(theirs, "head_dim", 128)
    theirs.standardize_rope_params()  # as building the model does
    rope, scaling = theirs.rope_parameters, ours.rope_scaling
    assert ours.rope_theta == rope["rope_theta"]
    assert (scaling.type if scaling else "default") == rope["rope_type"]
    assert (scaling and scaling.original_positions) == rope.get("original_max_position_embeddings")
    kinds = getattr(theirs, "layer_types", ["sliding_attention"] * ours.layers)
    window = getattr(theirs, "sliding_window", None)
    windows = [ours.sliding_window] * (ours.layers - ours.full_attention_layers)
    assert [None] * ours.full_attention_layers + windows == [
        window if kind == "sliding_attention" else None for kind in kinds
    ]


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, 'rope_type is "dynamic"'),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, 'rope_type is "longrope"'),
        ("llama", {"rope_parameters": {"full_attention": YARN}}, "rope_parameters is"),
        ("llama", {"rope_scaling": "yarn"}, "rope_scaling is"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "factor"),
        ("llama", {"rope_scaling": LLAMA3, "rope_parameters": YARN}, "rope_theta is 10000"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"sliding_window": 4}, "sliding_window"),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("qwen2", {"layer_types": ["sliding_attention"]}, "layer_types"),
        ("qwen3", WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ("qwen3", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("qwen2_moe", {}, "model_type"),
    ],
)
def test_what_we_do_not_implement_is_refused_by_name(tmp_path, kind, values, message):
    with pytest.raises(UserError, match=rf"config\.json: .*{message}"):
        read(tmp_path, model_type=kind, **values)


def own(**keys):
    sizes = {"layers": 2, "hidden_size": 32, "heads": 4, "seq_length": 40, "vocab_size": 257}
    return RandomWeights(ModelConfig(family="llama", **sizes | keys))


@pytest.mark.parametrize(
    ("keys", "kind"),
    [
        ({"rope_theta": 50.0, "tied_head": True}, "llama"),
        ({"heads": 6, "head_dim": 8}, "mistral"),
        ({"sliding_window": 4}, "mistral"),
        ({"qkv_bias": True, "sliding_window": 4}, "qwen2"),
        ({"qk_norm": True}, "qwen3"),
    ],
)
def test_a_model_of_our_own_gets_the_type_that_can_hold_it(tmp_path, capsys, keys, kind):
    ours = own(**keys)
    convert(ours.save(tmp_path / "native"), tmp_path / "export", "hf")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    assert model.config.model_type == kind
    torch.testing.assert_close(model(IDS).logits, ours.logits(IDS)[..., :257], atol=1e-4, rtol=0)
    assert ("Qwen's rules" in "".join(capsys.readouterr())) == (kind == "qwen2")
    exported = find_model(tmp_path / "export").load_tokenizer()
    assert exported.encode("e\u0301") == byte_tokenizer().encode(
        "e\u0301"
    )  # Qwen's would join them


def test_a_model_keeps_its_type_where_another_could_hold_it(tmp_path):
    convert(own().save(tmp_path / "own"), tmp_path / "source", "hf")
    edit_config(tmp_path / "source", model_type="mistral", sliding_window=None)
    convert(tmp_path / "source", tmp_path / "native", "native")
    convert(tmp_path / "native", tmp_path / "export", "hf")
    config = AutoConfig.from_pretrained(tmp_path / "export")
    assert (config.architectures, config.sliding_window) == (["MistralForCausalLM"], None)


def test_what_a_format_cannot_hold_is_said_before_training(tiny, tmp_path, out):
    keys = {"qk_norm": True, "mlp_bias": True}
    source = own(**keys).save(tmp_path / "native")
    assert_refused(source, "qwen3 has mlp_bias with qk_norm. Use --to native", "hf")
    assert_refused(source, "SAT's format cannot hold a llama model", "sat")
    assert export_format(find_model(source).read_config())[0] == "native"
    tiny.train(out, model={"family": "llama"} | keys, train={"steps": 1})
    assert "Only snakelm will load this model" in notices(out)


def test_the_output_layer_is_what_the_config_says(tmp_path):
    for tied, message in ((True, "lacks lm_head.weight"), (False, "lm_head.weight differs")):
        source, export = tmp_path / f"native{tied}", tmp_path / f"export{tied}"
        convert(own(tied_head=tied).save(source), export, "hf")
        edit_config(export, tie_word_embeddings=not tied)
        assert_refused(export, message)
