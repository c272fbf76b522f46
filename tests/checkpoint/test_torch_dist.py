"""Megatron Core's checkpoints, as its other savers and its users leave them.

They start as ours, which test_against_megatron_core.py holds against megatron-core.
"""

import os
import pickle
import subprocess
import sys
from argparse import Namespace
from fractions import Fraction

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from checkpoint.foreign import assert_refused, assert_same, weights_in
from infer.tiny_model import CONFIG, RandomWeights, byte_tokenizer
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner

from snakelm.checkpoint import writing
from snakelm.checkpoint.convert import convert
from snakelm.checkpoint.detect import find_model
from snakelm.config import InferenceConfig, ModelConfig
from snakelm.core.errors import UserError
from snakelm.data.store import DataStore
from snakelm.infer.generate import generate
from snakelm.steps.run_file import load_whole_run
from snakelm.train.starting import find_starting_weights

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

SIZES = {"layers": 3, "hidden_size": 32, "heads": 4, "kv_heads": 2, "ffn_size": 48}
STATED = "heads: 4\nrope_theta: 500000\nnorm_epsilon: 1e-6\nseq_length: 40\n"


def llama(**keys):
    usual = {"seq_length": 40, "vocab_size": 257, "rope_theta": 5e5, "norm_epsilon": 1e-6}
    return ModelConfig(family="llama", **SIZES | usual | keys)


def foreign(folder, config=None, **options):
    """The folder of the weights, without our notes."""
    source = RandomWeights(config or llama()).save(folder.with_name("native"))
    convert(source, folder, "torch_dist", **options)
    (folder / "release/snakelm.json").unlink()
    return folder / "release"


@pytest.fixture
def saved(tmp_path):
    return foreign(tmp_path / "save", tp=2)


def common_of(folder):
    return torch.load(folder / "common.pt", weights_only=False)


def set_flags(folder, **flags):
    torch.save({"args": Namespace(**vars(common_of(folder)["args"]) | flags)}, folder / "common.pt")


def save_again(folder, edit):
    """By PyTorch, with each tensor in one chunk."""
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    tensors = {k: torch.empty(entry.size) for k, entry in entries.items() if "/" not in k}
    dcp.load(tensors, checkpoint_id=folder, no_dist=True)
    for file in folder.glob("*.distcp"):
        file.unlink()
    (folder / ".metadata").unlink()
    planner = DefaultSavePlanner(flatten_state_dict=False)
    dcp.save(edit(tensors), checkpoint_id=folder, planner=planner, no_dist=True)


def shape_keys(config):
    return config.model_dump(exclude={"embedding_dropout", "attention_dropout", "residual_dropout"})


YARN = {"type": "yarn", "factor": 4.0, "original_positions": 16, "truncate": False}
MODELS = {
    "gpt2": CONFIG,
    "exact gelu": CONFIG.model_copy(update={"activation": "gelu"}),
    "one KV head": llama(kv_heads=1, tied_head=True, head_dim=12, qk_norm=True),
    "biases": llama(qkv_bias=True, out_bias=True, mlp_bias=True, rope_scaling=YARN),
    "window": llama(sliding_window=7, rope_scaling={"type": "linear", "factor": 2.5}),
    "later window": llama(sliding_window=7, full_attention_layers=2, qkv_bias=True),
    "llama 3": llama(rope_scaling={"type": "llama3", "factor": 8.0, "original_positions": 8192}),
}


@pytest.mark.parametrize("model", MODELS)
def test_the_flags_alone_bring_a_model_back(tmp_path, model):
    folder = foreign(tmp_path / "save", MODELS[model], tp=4, pp=2, dtype="bf16", shard_bytes=20_000)
    assert shape_keys(find_model(folder).read_config()) == shape_keys(MODELS[model])
    expected = RandomWeights(MODELS[model]).tensors
    assert_same(weights_in(folder), {name: each.bfloat16() for name, each in expected.items()})


def test_to_megatron_is_the_legacy_format_only_where_that_holds_the_family(tmp_path):
    for config, file in [(CONFIG, "mp_rank_00"), (llama(), ".metadata")]:
        source = RandomWeights(config).save(tmp_path / config.family)
        convert(source, out := tmp_path / f"{config.family} out", "megatron")
        assert (out / "release" / file).exists()


def test_chunks_may_span_layers_and_halves_under_a_trainers_prefix(saved):
    def rename(tensors):
        unfused = ("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.")
        return {"module." + key.replace(*unfused): each for key, each in tensors.items()}

    save_again(saved, rename)
    assert_same(weights_in(saved), RandomWeights(llama()).tensors)


def test_newer_releases_keep_args_among_the_chunks(saved):
    common = common_of(saved)
    (saved / "common.pt").unlink()
    assert find_model(saved).read_config().rope_theta == 5e5  # ours has it in both places
    save_again(saved, lambda tensors: tensors | {"common_state/shard_0_1": [common]})
    assert find_model(saved).read_config().rope_theta == 5e5


@pytest.mark.slow
def test_it_generates_as_the_model_that_it_came_from(saved, tmp_path):
    settings = InferenceConfig(prompts=["the river"], max_new_tokens=8)
    ours, theirs = (generate(folder, settings) for folder in (tmp_path / "native", saved))
    assert ours.samples == theirs.samples


def test_a_model_is_described_without_torch(saved):
    code = "import sys; from snakelm.checkpoint.detect import find_model; "
    code += "print(find_model(sys.argv[1]).read_config().kv_heads, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, saved], text=True) == "2 False\n"


def test_an_interrupted_conversion_goes_on_to_the_same_bytes(saved, tmp_path, monkeypatch):
    write_part, written = writing._write_part, []

    def write_some(*arguments):
        if len(written) == 9:
            raise KeyboardInterrupt
        written.append(write_part(*arguments))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writing, "_write_part", write_some)
        convert(tmp_path / "native", tmp_path / "again", "torch_dist", tp=2)
    assert convert(tmp_path / "native", tmp_path / "again", "torch_dist", tp=2).resumed_bytes
    for file in saved.iterdir():
        assert (tmp_path / "again/release" / file.name).read_bytes() == file.read_bytes()


def bridge(folder, **model):
    """As Megatron Bridge describes a model."""
    torch.save({"iteration": 0}, folder / "common.pt")
    usual = {
        "_target_": "megatron.bridge.models.gpt_provider.GPTModelProvider",
        "activation_func": {"_call_": False, "_target_": "torch.nn.functional.silu"},
        "gated_linear_unit": True,
        "layernorm_epsilon": 1e-6,
        "num_attention_heads": 4,
        "num_moe_experts": None,
        "position_embedding_type": "rope",
        "rotary_base": 5e5,
        "seq_length": 40,
        "tensor_model_parallel_size": 2,
        "transformer_layer_spec": {"_target_": "megatron.bridge.default_layer_spec"},
        "vocab_size": 257,
    }
    (folder / "run_config.yaml").write_text(yaml.safe_dump({"model": usual | model}))


LLAMA3 = {"type": "llama3", "factor": 32.0, "original_positions": 8192}


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        ({"rope_scaling": False, "rope_scaling_factor": 1.0}, {}),
        ({"rope_scaling": True, "rope_scaling_factor": 32.0}, {"rope_scaling": LLAMA3}),
        (
            {"_target_": "llama.Llama31ModelProvider", "scale_factor": 32.0},
            {"rope_scaling": LLAMA3},
        ),
        ({"transformer": {"window_size": [9, 0]}}, {"sliding_window": 10}),
    ],
)
def test_bridges_run_config_describes_the_model(saved, model, keys):
    bridge(saved, **model)
    assert find_model(saved).read_config() == llama(**keys)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"_target_": "gemma.Gemma3ModelProvider"}, "_target_ is Gemma3ModelProvider"),
        ({"transformer_layer_spec": {"_target_": "my.spec"}}, "transformer_layer_spec is spec"),
        ({"activation_func": {"_target_": "torch._C._nn.gelu"}}, "activation_func is gelu"),
        ({"transformer": {"layernorm_zero_centered_gamma": True}}, "centered_gamma is True"),
    ],
)
def test_what_bridge_builds_otherwise_is_named(saved, model, message):
    bridge(saved, **model)
    assert_refused(saved, f"run_config.yaml: .*{message}")


def test_a_tokenizer_may_lie_in_a_folder_beside_the_weights(saved, tmp_path):
    moved = saved.rename(tmp_path / "save/weights")
    assert find_model(moved).load_tokenizer() is None  # the folder above may be anyone's
    byte_tokenizer().save(moved / "tokenizer")
    assert find_model(moved).load_tokenizer().vocab_size == 257


def test_without_args_the_user_gives_what_the_shapes_do_not_tell(saved, tmp_path):
    torch.save({}, saved / "common.pt")
    assert_refused(saved, r"(?s)release/model.yaml, or .* run file.*heads: .*rope_theta: ")
    assert_refused(saved, r"run file:\n  rope_theta", assumed={"heads": 4})
    assert find_starting_weights(saved, llama(), tmp_path / "native").read_config() == llama()
    with pytest.raises(UserError, match="holds a llama model"):
        find_starting_weights(saved, CONFIG, tmp_path / "native")
    (saved.parent / "model.yaml").write_text(STATED)
    assert find_model(saved.parent).read_config() == llama()
    (saved / "model.yaml").write_text(yaml.safe_dump({"model": llama(vocab_size=300).model_dump()}))
    assert find_model(saved).read_config() == llama(vocab_size=300)


def test_a_run_file_may_give_just_that(saved, tmp_path):
    torch.save({}, saved / "common.pt")
    model = yaml.safe_load(STATED) | {"norm_epsilon": 1e-6, "sliding_window": 8}
    (tmp_path / "run.yaml").write_text(
        yaml.safe_dump({"weights": str(tmp_path / "save"), "model": model})
    )
    run = load_whole_run(tmp_path / "run.yaml", store=DataStore(tmp_path / "data"))
    assert run.model == llama(sliding_window=8)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("heads: 4", "heads: 3", "cannot have 3 heads"),
        ("heads: 4", "heads: four", "line 1: heads"),
        ("heads: 4", "heads: 4\nlayers: 5", "layers is 5, and the checkpoint has 3"),
        ("heads: 4", "heads: 4\nvocab_size: 513", "above the checkpoint's 512"),
        ("heads: 4", "heads: 4\nsliding_windw: 8", "line 2: .*sliding_window"),
    ],
)
def test_a_mistake_in_model_yaml_is_named(saved, old, new, message):
    torch.save({}, saved / "common.pt")
    (saved / "model.yaml").write_text(STATED.replace(old, new))
    assert_refused(saved, message)


FLAGS = {
    "num_experts": 8,
    "apply_layernorm_1p": True,
    "normalization": "LayerNorm",
    "swiglu": False,
    "position_embedding_type": "none",
    "rotary_percent": 0.5,
    "rotary_interleaved": True,
    "rotary_base": "large",
    "softmax_type": "off-by-one",
    "no_rope_freq": 4,
    "spec": ["my.module", "layer"],
    "window_size": (4, 4),
    "window_attn_skip_freq": 2,
    "rotary_seq_len_interpolation_factor": 2,
}


def test_a_flag_that_changes_the_model_is_named(saved):
    usual = vars(common_of(saved)["args"]) | {"window_size": (4, 0), "use_rope_scaling": True}
    for flag, value in FLAGS.items():
        torch.save({"args": Namespace(**usual | {flag: value})}, saved / "common.pt")
        assert_refused(saved, f"common.pt: {flag} is ")


def test_tensors_that_do_not_fit_are_named(saved, tmp_path):
    set_flags(saved, num_layers=4)
    assert_refused(saved, r"is \[3, 32\], not \[4, 32\]")
    save_again(saved, lambda tensors: tensors | {"output_layer.bias": torch.ones(512)})
    assert_refused(saved, "no place for output_layer.bias")
    table = {"embedding.position_embeddings.weight": torch.ones(40, 32)}
    save_again(saved, lambda tensors: tensors | table)
    assert_refused(saved, "GPT-2 has only tied embeddings")


def test_experts_are_neither_assumed_nor_read(saved):
    assert_refused(saved, "holds a model without experts", assumed={"experts": 4})
    router = {"decoder.layers.mlp.router.weight": torch.ones(3, 4, 32)}
    save_again(saved, lambda tensors: tensors | router)
    assert_refused(saved, r"a mixture of experts \(decoder.layers.mlp.router.weight\)")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"qkv_bias": True, "out_bias": True}, "model.out_bias or mlp_bias"),
        ({"rope_scaling": LLAMA3 | {"original_positions": 16}}, "positions other than 8192"),
    ],
)
def test_what_megatron_cannot_express_is_not_written(tmp_path, keys, message):
    source = RandomWeights(llama(**keys)).save(tmp_path / "native")
    assert_refused(source, f"{message}.* Use --to hf, native or gguf", "torch_dist")


def flip_a_weight(folder):
    content = bytearray((folder / "__0_0.distcp").read_bytes())
    content[5000] ^= 1
    (folder / "__0_0.distcp").write_bytes(content)


def lose_the_common_state(folder):
    save_again(folder, lambda tensors: tensors)
    (folder / "common.pt").unlink()


def edit_index(edit):
    def damage(folder):
        index = pickle.loads((folder / ".metadata").read_bytes())
        edit(index, next(iter(index.storage_data.values())))
        (folder / ".metadata").write_bytes(pickle.dumps(index))

    return damage


DAMAGE = {
    r"\.metadata is missing. Copy the folder with its hidden": lambda f: (f / ".metadata").unlink(),
    r"\.metadata is damaged": lambda f: os.truncate(f / ".metadata", 900),
    "metadata.json is missing": lambda f: (f / "metadata.json").unlink(),
    "backend is zarr": lambda f: (f / "metadata.json").write_text('{"sharded_backend": "zarr"}'),
    "common.pt is missing": lose_the_common_state,
    "0_0.distcp is missing": lambda f: (f / "__0_0.distcp").unlink(),
    "0_0.distcp is damaged or cut off": lambda f: os.truncate(f / "__0_0.distcp", 100_000),
    r"word_embeddings.weight\[0, 0\] does not match its checksum": flip_a_weight,
    "common.pt holds more than tensors": lambda f: set_flags(f, lr=Fraction(1, 2)),
    "metadata holds more than": edit_index(lambda i, _: setattr(i, "version", Fraction(1))),
    "lies outside": edit_index(lambda _, stored: setattr(stored, "relative_path", "../other")),
    "through .*zstd": edit_index(lambda _, s: setattr(s, "transform_descriptors", ["zstd"])),
    "chunks of output_layer.weight do not make up": edit_index(
        lambda index, _: index.state_dict_metadata["output_layer.weight"].chunks.pop()
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(saved, message):
    DAMAGE[message](saved)
    assert_refused(saved, message)
