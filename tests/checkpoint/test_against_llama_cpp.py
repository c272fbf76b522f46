"""Our GGUF files in llama.cpp: its logits, its token ids, and where it stops."""

import pytest
import torch
from checkpoint.gguf_models import (
    AWKWARD,
    LLAMA2_PIECES,
    UNSEEN,
    byte_level,
    converted,
    gpt2,
    llama,
    pieces,
    split_at,
)
from checkpoint.llama_server import serving
from infer.tiny_model import RandomWeights
from tokenizer_folders import write_json
from tokenizers import pre_tokenizers

from snakelm.checkpoint.convert import convert
from snakelm.checkpoint.detect import find_model
from snakelm.checkpoint.formats.gguf.rules import TEKKEN_WORDS
from snakelm.config import InferenceConfig
from snakelm.config.chat import ChatConfig
from snakelm.infer.decoding import Decoder
from snakelm.infer.gemm.shapes import Workload
from snakelm.infer.loading import load_model
from snakelm.infer.request import make_request
from snakelm.tokenizers.bpe_training import train_bpe
from snakelm.tokenizers.chat import ChatFormat, Message
from snakelm.tokenizers.classes import QWEN_WORDS
from snakelm.tokenizers.tokenizer import load_tokenizer

pytestmark = pytest.mark.slow

PROMPT = [(37 * n + 11) % 256 for n in range(48)]
YARN = {"type": "yarn", "factor": 4, "original_positions": 64}
LLAMA3 = {"type": "llama3", "factor": 8, "original_positions": 32}
BIASES = dict.fromkeys(("qkv_bias", "out_bias", "mlp_bias"), True)
MODELS = {
    "llama": llama(tied_head=True, rope_theta=500, norm_epsilon=0.01, sliding_window=256),
    "biases": llama(**BIASES, head_dim=24, rope_scaling={"type": "linear", "factor": 3}),
    "llama3": llama(rope_scaling=LLAMA3, qkv_bias=True, kv_heads=1),
    "own yarn": llama(rope_scaling=YARN | {"beta_fast": 4, "truncate": False}, kv_heads=4),
    "qwen2": llama(qkv_bias=True, rope_scaling=YARN),
    "qwen3": llama(
        qk_norm=True, qkv_bias=True, head_dim=32, rope_scaling=YARN | {"attention_factor": 0.8}
    ),
    "mixtral": llama(experts=5, expert_ffn_size=40, qkv_bias=True, rope_scaling=LLAMA3),
    "qwen3_moe": llama(
        experts=6,
        experts_per_token=3,
        expert_ffn_size=24,
        qk_norm=True,
        qkv_bias=True,
        tied_head=True,
    ),
}
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SMOLLM = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
TOKENIZERS = {
    "trained here": lambda _: train_bpe(AWKWARD, 380),
    "smollm": lambda _: byte_level(SMOLLM, template="$A <end>"),
    "qwen": lambda _: byte_level(split_at(QWEN_WORDS)),
    "llama3": lambda _: byte_level(split_at(LLAMA3_WORDS), True, "<start> $A"),
    "llama3, merging": lambda _: byte_level(split_at(LLAMA3_WORDS)),
    "tekken": lambda _: byte_level(split_at(TEKKEN_WORDS), True),
    "pieces": lambda folder: pieces(folder, **LLAMA2_PIECES),
    "pieces, no prefix": lambda folder: pieces(folder, **LLAMA2_PIECES, add_dummy_prefix=False),
    "unigram": lambda folder: pieces(folder, user_defined_symbols=["<think>"]),
}


def error_of(file, config):
    expected = RandomWeights(config).logits([PROMPT])[0, -1, :257].log_softmax(-1)
    with serving(file) as server:
        found = server.log_probabilities(PROMPT, 257)
    return (found - expected).norm() / (expected - expected.mean()).norm()


def assert_same_ids(server, tokenizer, texts):
    before, after = tokenizer.template
    for text in texts:
        assert server.encode(text, as_prompt=True) == [*before, *tokenizer.encode(text), *after], (
            text
        )


@pytest.mark.parametrize("name", MODELS)
def test_each_llama_has_our_logits(name, tmp_path):
    assert error_of(converted(tmp_path, MODELS[name]), MODELS[name]) < 1e-4


def test_gpt2_has_our_logits_but_for_a_gelu_in_16_bits(tmp_path):
    config = gpt2(ffn_size=80, vocab_size=300, norm_epsilon=0.01)
    assert error_of(converted(tmp_path, config), config) < 2e-3


@pytest.mark.parametrize(
    ("options", "most"),
    [({"dtype": "fp16"}, 0.01), ({"dtype": "bf16"}, 0.05), ({"quantize": "int8"}, 0.1)],
)
def test_fewer_bits_give_nearly_our_logits(options, most, tmp_path):
    config = llama(**BIASES, layers=1, ffn_size=80)
    assert error_of(converted(tmp_path, config, **options), config) < most


def test_quantised_experts_give_nearly_our_logits(tmp_path):
    config = llama(layers=1, experts=3, expert_ffn_size=32)
    assert error_of(converted(tmp_path, config, quantize="int8"), config) < 0.1


@pytest.mark.parametrize("name", TOKENIZERS)
def test_each_tokenizer_gives_our_ids(name, tmp_path):
    tokenizer = TOKENIZERS[name](tmp_path)
    marked = [" leading", f"one{tokenizer.end_token}two {tokenizer.end_token} a<think>b <think> c"]
    with serving(converted(tmp_path, llama(vocab_size=512), tokenizer)) as server:
        assert_same_ids(server, tokenizer, [*AWKWARD, *UNSEEN, *marked])
        ids = tokenizer.encode(AWKWARD[0])
        assert server.ask("detokenize", tokens=ids)["content"].strip() == AWKWARD[0]


def test_llama_2s_tokenizer_class_gives_our_ids(tmp_path):
    pieces(tmp_path, **LLAMA2_PIECES)
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    write_json(tmp_path / "tokenizer_config.json", settings)
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.template.before == (1,)
    with serving(converted(tmp_path, llama(vocab_size=512), tokenizer)) as server:
        assert_same_ids(server, tokenizer, [*AWKWARD, *UNSEEN])


OWN_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<turn>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def assert_same_chat(server, chat):
    messages = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Yes?"), ("user", "1 + 1")]
    listed = [{"role": role, "content": content} for role, content in messages]
    prompt = server.ask("apply-template", messages=listed)["prompt"]
    assert server.encode(prompt, as_prompt=True) == chat.prompt([Message(*m) for m in messages])


@pytest.mark.parametrize("template", [None, OWN_TEMPLATE], ids=["default", "own"])
def test_a_chat_has_our_prompt_and_stops_where_we_do(template, tmp_path):
    settings = {"chat_template": template, "bos_token": "<start>"}
    tokenizer = byte_level(SMOLLM, template="<start> $A", settings=settings)
    chat = ChatFormat.for_training(tokenizer, ChatConfig())
    with serving(converted(tmp_path, llama(vocab_size=512), chat.tokenizer)) as server:
        assert_same_chat(server, chat)
        for token in {tokenizer.end_id, chat.end_id, *tokenizer.encode("a")}:
            answer = server.greedy(PROMPT, 2, logit_bias=[[token, 1000]])
            assert (answer["stop_type"] == "eos") == (token in (tokenizer.end_id, chat.end_id))


@pytest.mark.soak
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_released_model_gives_our_ids_and_greedy_tokens(name, tmp_path):
    found, settings = find_model(name), InferenceConfig(greedy=True, max_new_tokens=12)
    tokenizer = found.load_tokenizer()
    prompt = tokenizer.encode("The Congress of the United States")
    model = load_model(found.open(), Workload.of([prompt], 12), torch.device("cpu"), "fp32")
    decoder = Decoder(model, settings, make_request(name, settings).processors)
    convert(name, tmp_path / "model.gguf", "gguf", dtype="fp32")
    with serving(tmp_path / "model.gguf") as server:
        assert_same_ids(server, tokenizer, [*AWKWARD, *UNSEEN, f" a {tokenizer.end_token}b"])
        assert [server.greedy(prompt, 12)["tokens"]] == decoder.complete([prompt])
        if tokenizer.chat_template:
            assert_same_chat(server, ChatFormat(tokenizer))
