"""GGUF files as the gguf package reads them, and what is refused. llama.cpp has its own tests."""

import gguf
import numpy as np
import pytest
from checkpoint.gguf_models import LLAMA2_PIECES, byte_level, converted, gpt2, llama, pieces
from infer.tiny_model import RandomWeights
from safetensors.numpy import load_file
from tokenizer_folders import edit_json
from tokenizers import AddedToken, normalizers, pre_tokenizers

from snakelm.checkpoint import convert as converting
from snakelm.checkpoint.convert import convert
from snakelm.core.errors import UserError

WORDS = pre_tokenizers.ByteLevel(add_prefix_space=False)
LLAMA3 = {"type": "llama3", "factor": 8, "original_positions": 32}


def tensors_in(file):
    tensors = gguf.GGUFReader(file).tensors
    return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in tensors}


@pytest.fixture
def source(tmp_path):
    return RandomWeights(llama()).save(tmp_path / "source")


@pytest.mark.parametrize(
    ("config", "name"),
    [(gpt2(), "GPT2"), (llama(qkv_bias=True), "QWEN2"), (llama(qk_norm=True), "QWEN3")],
)
def test_it_has_the_tensors_of_transformers_under_the_librarys_names(config, name, tmp_path):
    found = tensors_in(converted(tmp_path, config))
    convert(tmp_path / "source", tmp_path / "hf", "hf")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[name], config.layers)
    for key, values in load_file(tmp_path / "hf/model.safetensors").items():
        own = found.pop(names.get_name(key.removeprefix("transformer."), (".weight", ".bias")))
        assert np.array_equal(own, values.T if ".c_" in key else values), key
    assert not found


@pytest.mark.parametrize(("to", "layout"), [("hf", {}), ("megatron", {"tp": 2, "pp": 2})])
def test_any_format_gives_the_same_file(to, layout, tmp_path):
    file = converted(tmp_path, gpt2())
    convert(tmp_path / "source", tmp_path / to, to, **layout)
    convert(tmp_path / to, tmp_path / "second.gguf", "gguf")
    assert (tmp_path / "second.gguf").read_bytes() == file.read_bytes()


@pytest.mark.parametrize(("bits", "kind", "most"), [(8, "Q8_0", 0.01), (4, "Q4_0", 0.11)])
def test_quantising_leaves_what_llama_cpp_cannot_take_so(bits, kind, most, tmp_path, capsys):
    exact = tensors_in(converted(tmp_path, llama(ffn_size=80, mlp_bias=True)))
    file = tmp_path / "small.gguf"
    convert(tmp_path / "source", file, "gguf", quantize=f"int{bits}", dtype="fp16")
    assert "blk.0.ffn_down.weight, are not quantised" in " ".join(capsys.readouterr().err.split())
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
    names = ("output.weight", "blk.0.attn_q.weight", "blk.0.ffn_down.weight", "blk.0.ffn_up.bias")
    assert [types[name] for name in names] == ["Q8_0", kind, "F16", "F32"]
    for name, values in tensors_in(file).items():
        assert np.linalg.norm(values - exact[name]) <= most * np.linalg.norm(exact[name]), name


def test_a_quantised_source_is_not_rounded_again_unasked(source, tmp_path):
    convert(source, tmp_path / "int8", "native", quantize="int8")
    convert(tmp_path / "int8", tmp_path / "expanded", "hf")
    for name in ("int8", "expanded"):
        convert(tmp_path / name, tmp_path / f"{name}.gguf", "gguf")
    assert (tmp_path / "int8.gguf").read_bytes() == (tmp_path / "expanded.gguf").read_bytes()


def test_the_models_own_end_tokens_and_sampling_are_kept(source, tmp_path):
    convert(source, tmp_path / "hf", "hf")
    edit_json(tmp_path / "hf/generation_config.json", eos_token_id=[7, 256], top_k=20)
    convert(tmp_path / "hf", tmp_path / "model.gguf", "gguf")
    fields = gguf.GGUFReader(tmp_path / "model.gguf").fields
    keys = ("tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id", "general.sampling.top_k")
    assert [fields[key].contents() for key in keys] == [256, 7, 20]


def test_nothing_is_overwritten_and_a_stopped_conversion_goes_on(source, tmp_path, monkeypatch):
    file, whole = tmp_path / "model.gguf", tmp_path / "whole.gguf"
    convert(source, whole, "gguf")
    with monkeypatch.context() as patched:
        patched.setattr(converting, "check_result", lambda *_: file.write_text("mine"))
        with pytest.raises(UserError, match="File exists"):
            convert(source, file, "gguf")
    with pytest.raises(UserError, match=r"already exists. Give a new file"):
        convert(source, file, "gguf")
    with pytest.raises(UserError, match=r"is a folder. Name a file, as in .*/model\.gguf"):
        convert(source, tmp_path, "gguf")
    assert file.read_text() == "mine"
    file.unlink()
    assert convert(source, file, "gguf").resumed_bytes
    assert file.read_bytes() == whole.read_bytes()
    assert {*tmp_path.iterdir()} == {source, file, whole}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (gpt2(activation="gelu"), "no GPT-2 with activation gelu"),
        (llama(sliding_window=255), r"no sliding_window \(255, in a context of 256\)"),
        (llama(qk_norm=True, qkv_bias=True, out_bias=True), "no qk_norm with out_bias"),
        (llama(qk_norm=True, rope_scaling=LLAMA3), "no qk_norm with llama3 rope_scaling"),
        (llama(experts=2, qk_norm=True, dense_layers=[0]), "no dense_layers"),
        (llama(experts=3, qk_norm=True, normalize_top_k=False), "no normalize_top_k: false"),
        (llama(experts=2, shared_experts=1), "no shared_experts"),
    ],
)
def test_a_model_that_llama_cpp_would_compute_differently_is_refused(config, message, tmp_path):
    with pytest.raises(UserError, match=f"{message}.* Use --to (hf|native)"):
        converted(tmp_path, config)


def changed(change):
    change((tokenizer := byte_level(WORDS))._backend)
    return tokenizer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda _: byte_level(pre_tokenizers.ByteLevel()), "ByteLevel with add_prefix_space"),
        (lambda _: byte_level(WORDS, ignore_merges=True), "ignore_merges"),
        (lambda _: byte_level(WORDS, template="<start> <turn> $A"), "post_processor"),
        (lambda _: changed(lambda b: setattr(b, "normalizer", normalizers.NFKC())), "NFKC"),
        (lambda _: changed(lambda b: b.add_tokens([AddedToken("<m>", lstrip=True)])), "lstrip"),
        (lambda f: pieces(f, **LLAMA2_PIECES | {"byte_fallback": False}), "without byte_fallback"),
        (lambda f: pieces(f, **LLAMA2_PIECES | {"remove_extra_whitespaces": True}), "remove_extra"),
        (lambda f: pieces(f, **LLAMA2_PIECES | {"model_type": "unigram"}), "with byte_fallback"),
    ],
)
def test_a_tokenizer_that_would_give_other_ids_is_refused(make, message, tmp_path):
    with pytest.raises(UserError, match=f"the tokenizer has .*{message}"):
        converted(tmp_path, llama(vocab_size=512), make(tmp_path))
    assert not [*tmp_path.glob("*.gguf*")]


def test_a_model_without_a_tokenizer_is_refused(source, tmp_path):
    convert(source, tmp_path / "hf", "hf")
    for path in (tmp_path / "hf").glob("tokenizer*"):
        path.unlink()
    with pytest.raises(UserError, match="Name one with --tokenizer"):
        convert(tmp_path / "hf", tmp_path / "model.gguf", "gguf")
