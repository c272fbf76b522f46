import json
import os
from fractions import Fraction

import pytest
import torch
from checkpoint.foreign import assert_refused
from helpers import snakelm
from infer.tiny_model import CONFIG, END_ID, RandomWeights, byte_tokenizer
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

from snakelm.checkpoint.convert import convert
from snakelm.checkpoint.detect import find_model
from snakelm.checkpoint.writing import staged
from snakelm.core.errors import UserError

IDS = torch.randint(257, (2, 40), generator=torch.Generator().manual_seed(1))


@pytest.fixture
def native(tmp_path):
    return RandomWeights().save(tmp_path / "native")


@pytest.fixture
def export(native, tmp_path):
    convert(native, tmp_path / "export", "hf")
    return tmp_path / "export"


@pytest.fixture
def theirs():
    torch.manual_seed(0)
    config = GPT2Config(n_layer=2, n_embd=24, n_head=3, n_positions=40, vocab_size=257)
    model = GPT2LMHeadModel(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def tensors_in(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("activation", "shard_bytes", "sharded"), [("gelu_tanh", 10**9, False), ("gelu", 20_000, True)]
)
def test_transformers_gives_our_logits(tmp_path, activation, shard_bytes, sharded):
    ours = RandomWeights(CONFIG.model_copy(update={"activation": activation, "norm_epsilon": 0.01}))
    export = tmp_path / "export"
    convert(ours.save(tmp_path / "native"), export, "hf", shard_bytes=shard_bytes)

    model, problems = AutoModelForCausalLM.from_pretrained(export, output_loading_info=True)
    assert not any(problems.values())
    assert (export / "model.safetensors.index.json").exists() == sharded
    assert model.generation_config.eos_token_id == END_ID
    torch.testing.assert_close(model(IDS).logits, ours.logits(IDS), atol=1e-4, rtol=0)
    tokenizer = AutoTokenizer.from_pretrained(export)
    assert tokenizer("Déjà vu").input_ids == byte_tokenizer().encode("Déjà vu")
    assert tokenizer.eos_token_id == END_ID


def save_pickle(model, folder, **options):
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin", **options)


SAVERS = {
    "whole": lambda model, folder: model.save_pretrained(folder),
    "sharded": lambda model, folder: model.save_pretrained(folder, max_shard_size="20KB"),
    "no prefix": lambda model, folder: model.transformer.save_pretrained(folder),
    "fp16": lambda model, folder: model.half().save_pretrained(folder),
    "bf16": lambda model, folder: model.bfloat16().save_pretrained(folder),
    "pickle": save_pickle,
    "old pickle": lambda *where: save_pickle(*where, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("saved_as", SAVERS)
def test_round_trip_is_exact(tmp_path, theirs, saved_as):
    SAVERS[saved_as](theirs, tmp_path / "a")
    convert(tmp_path / "a", tmp_path / "b", "native", shard_bytes=20_000)
    convert(tmp_path / "b", tmp_path / "c", "hf")

    expected = dict(theirs.named_parameters())
    torch.testing.assert_close(tensors_in(tmp_path / "c"), expected, atol=0, rtol=0)
    assert find_model(tmp_path / "c").read_config() == find_model(tmp_path / "a").read_config()
    table = tensors_in(tmp_path / "b")["tokens.weight"]
    assert len(table) == 384 and not table[257:].any()


@pytest.mark.parametrize("ranks", [1, 2, 4, 5])
def test_any_part_of_an_export_is_read_back(export, ranks):
    """Five ranks cut through heads, and the last of four holds only padding."""
    ours, stored = RandomWeights(), find_model(export).open()
    for name, weight in ours.architecture.weights.items():
        for box in (weight.box(ranks, rank) for rank in range(ranks)):
            assert torch.equal(stored.read(name, box), ours.read(name, box)), (name, box)


def test_a_run_means_its_newest_committed_checkpoint(tmp_path):
    checkpoints = tmp_path / "run" / "checkpoints"
    for name in ("step-0000002", "step-0000010", ".step-0000020.partial"):
        RandomWeights().save(checkpoints / name)
    for source in (tmp_path / "run", checkpoints, checkpoints / "step-0000010"):
        found = find_model(source)
        assert found.folder == checkpoints / "step-0000010"
        assert found.run_folder.root == tmp_path / "run"


def test_deepspeeds_pointer_does_not_make_a_folder_sats(export):
    (export / "latest").write_text("global_step500")
    assert find_model(export).read_config().family == "gpt2"


def test_command_converts_but_never_overwrites(native, tmp_path):
    export = tmp_path / "export"
    export.mkdir()
    snakelm("convert", native, export, "--to", "hf")
    before = {path.name: path.read_bytes() for path in export.iterdir()}
    assert {"config.json", "generation_config.json", "tokenizer.json"} < set(before)

    with pytest.raises(UserError, match="already exists"):
        convert(native, export, "native")
    assert {path.name: path.read_bytes() for path in export.iterdir()} == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma"}, 'model_type is "gemma"'),
        ({"activation_function": "relu"}, 'activation_function is "relu"'),
        ({"tie_word_embeddings": False}, "tie_word_embeddings is false"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"n_layer": 3}, "lacks h.2.ln_1.weight"),
        ({"n_layer": 1}, "no place for h.1."),
        ({"vocab_size": 300}, r"wte.weight is \[257, 32\], not \[300, 32\]"),
    ],
)
def test_settings_that_we_cannot_honour_are_named(export, change, message):
    edit_config(export, **change)
    assert_refused(export, message)


def test_an_output_layer_of_its_own_is_refused(export):
    tensors = tensors_in(export) | {"lm_head.weight": torch.ones(257, 32)}
    save_file(tensors, export / "model.safetensors")
    assert_refused(export, "lm_head.weight differs")


def test_damaged_files_are_named(native, export, theirs, tmp_path):
    os.truncate(export / "model.safetensors", 50_000)
    assert_refused(export, "model.safetensors is damaged")

    theirs.save_pretrained(tmp_path / "sharded", max_shard_size="20KB")
    next((tmp_path / "sharded").glob("model-00002-*")).unlink()
    assert_refused(tmp_path / "sharded", "model-00002-.* is missing")

    shard = native / "model-00001.safetensors"
    shard.write_bytes(shard.read_bytes()[:-4] + bytes(4))
    assert_refused(native, "model-00001.safetensors does not match its checksum", to="hf")


def test_ranks_share_the_checksums(native):
    shard = native / "model-00001.safetensors"
    shard.write_bytes(shard.read_bytes()[:-4] + bytes(4))
    stored, failures = find_model(native).open(), 0
    for rank in range(3):
        try:
            stored.check_weights(rank, 3)
        except UserError:
            failures += 1
    assert failures == 1


def test_a_pickle_may_hold_only_tensors(theirs, tmp_path):
    theirs.config.save_pretrained(tmp_path / "model")
    torch.save({"wte.weight": Fraction(1, 2)}, tmp_path / "model" / "pytorch_model.bin")
    assert_refused(tmp_path / "model", "holds more than tensors")


def test_a_pickle_may_hold_tensors_with_attributes(theirs, tmp_path):
    """Megatron's optimiser saves such."""
    theirs.config.save_pretrained(tmp_path / "model")
    tensors = {name: values.clone() for name, values in theirs.state_dict().items()}
    tensors["transformer.wpe.weight"] = torch.nn.Parameter(tensors["transformer.wpe.weight"])
    for values in tensors.values():
        values.tensor_model_parallel = True
    torch.save(tensors, tmp_path / "model" / "pytorch_model.bin")
    convert(tmp_path / "model", tmp_path / "native", "native")
    assert tensors_in(tmp_path / "native")["positions.weight"].equal(theirs.transformer.wpe.weight)


def test_a_file_put_in_the_destination_meanwhile_is_kept(tmp_path):
    (tmp_path / "new").mkdir()
    with pytest.raises(OSError, match="not empty"), staged(tmp_path / "new", "", 0, replace=False):
        (tmp_path / "new/notes.txt").touch()
    assert (tmp_path / "new/notes.txt").exists()


def test_a_tokenizer_too_large_for_the_model_is_refused(native, gpt2_tokenizer):
    assert_refused(native, "needs a vocabulary of 50257", tokenizer=gpt2_tokenizer)


def test_what_is_no_model_or_no_format_is_refused(native, tmp_path, monkeypatch):
    assert_refused(native, "--to onnx.*hf, native, torch_dist, .* ft or gguf", to="onnx")
    assert_refused(native / "manifest.json", "is a file")
    (tmp_path / "results").mkdir()
    assert_refused(tmp_path / "results", "holds no model")
    monkeypatch.chdir(tmp_path / "results")
    with pytest.raises(UserError, match="Give a new folder in it"):
        convert(native, tmp_path / "results", "hf")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="no folder results/dmeo"):
        find_model("results/dmeo")
