"""Tiny models and tokenizers of each kind that GGUF holds."""

import io
import json
from pathlib import Path

import tokenizers
from infer.tiny_model import RandomWeights
from sentencepiece import SentencePieceTrainer
from tokenizers import Regex, pre_tokenizers

from snakelm.checkpoint.convert import convert
from snakelm.config import ModelConfig
from snakelm.tokenizers.pieces import PieceTokenizer
from snakelm.tokenizers.tokenizer import Tokenizer

AWKWARD = [
    "The river runs past the old mill, and It's 1234567 or 3.14 miles; WE'LL wait , don't we ?",
    "two  spaces,   three\tand a tab\n\nlines\r\n \n  indented\n",
    "def f(x):\n    return x**2 // 10  # camelCase, HTTPServer a/b/\n/c ...!!!\n\n",
    "Café naïve Straße ½ ٣٤ Ⅷ 你好，世界。 こんにちは Привет мир 🙂👍🏽 \u00a0\u2003x",
    "trailing   ",
    "a",
]
UNSEEN = ["Zebra 987654321 ÿ ꙮ 🦓 it'S 'Re", "12 ab34cd\n\n\n\t\t5"]


def llama(**changes):
    sizes = {"layers": 2, "hidden_size": 64, "heads": 4, "kv_heads": 2, "ffn_size": 96}
    return ModelConfig(family="llama", **sizes | {"seq_length": 256, "vocab_size": 257} | changes)


def gpt2(**changes):
    sizes = {"layers": 2, "hidden_size": 64, "heads": 4, "seq_length": 256, "vocab_size": 257}
    return ModelConfig(**sizes | changes)


def converted(folder, config, tokenizer=None, **options):
    """The GGUF file of a random model, which is `folder / "source"`."""
    source, file = RandomWeights(config).save(folder / "source"), folder / "model.gguf"
    if tokenizer:
        (named := folder / "tokenizer").mkdir()
        tokenizer.save(named)
        options["tokenizer"] = named
    convert(source, file, "gguf", **options)
    return file


def split_at(pattern):
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])


def byte_level(pre_tokenizer, ignore_merges=False, template=None, settings=None):
    """Its merges were learnt on whole lines, so any other cut into words gives other ids."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=ignore_merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<end>", "<start>", "<turn>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=480, initial_alphabet=alphabet, special_tokens=special, show_progress=False
    )
    backend.train_from_iterator(AWKWARD, trainer)
    description = json.loads(backend.to_str())
    description["model"]["vocab"]["Zebra"] = backend.get_vocab_size()  # no merge leads to it
    backend = tokenizers.Tokenizer.from_str(json.dumps(description))
    backend.pre_tokenizer, backend.decoder = pre_tokenizer, tokenizers.decoders.ByteLevel()
    backend.add_tokens(["<think>"])
    if template:
        marks = [(name, backend.token_to_id(name)) for name in special]
        backend.post_processor = tokenizers.processors.TemplateProcessing(template, None, marks)
    return Tokenizer(backend, "<end>", Path("bytes"), {"eos_token": "<end>"} | (settings or {}))


def pieces(folder, **options):
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(AWKWARD * 3),
        model_writer=model,
        vocab_size=450,
        hard_vocab_limit=False,
        character_coverage=1.0,
        minloglevel=2,
        num_threads=1,
        **options,
    )
    (file := folder / "tokenizer.model").write_bytes(model.getvalue())
    return PieceTokenizer(file)


LLAMA2_PIECES = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
LLAMA2_PIECES["remove_extra_whitespaces"] = False
