"""gigatoken, for tokenizers that are not of GPT-2's kind, against `tokenizers` itself."""

import json
import os
import random
import sys
import unicodedata
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, normalizers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split

from snakelm.tokenizers.encoders import FastEncoder, ReferenceEncoder, choose_encoder
from snakelm.tokenizers.tokenizer import Tokenizer

ROUNDS = int(os.environ.get("SNAKELM_FUZZ_ROUNDS", "20"))
END = "<|endoftext|>"
# As the models' files have them.
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN = LLAMA3.replace("{1,3}", "")
KINDS = ["smollm2", "llama3", "qwen", "neox"]
SPACES = [" ", " ", "  ", "\n", "\n\n", "\r\n", "\t", "\xa0", "\x85", "\u2028", "\u3000", " " * 9]
WORDS = ["the", "The", "x", "naïve", "世界", "🙂", ".", "...", "-", "1", "2024", "3.14159", "007"]
AWKWARD = [
    *("'s", "'S", "'LL", "'\u017f", "'", END, "<think>", "<|im_start|>", "unmergeable"),
    *("e\u0301", "\u212b", "a\u1ac3\u0323", "\u1100\u1161", "\U00011935\U00011930"),  # for NFC
    *("\0", "\x04", "\x1d", "\x7f", "\uffff", "\U00040000", "\U000323b0", "\U00011de0"),
]


@cache
def numerals():
    characters = map(chr, range(0x20000))
    return [each for each in characters if unicodedata.category(each).startswith("N")]


def random_text(lot):
    """Half are without what makes a document fall back."""
    pools = [SPACES, SPACES, WORDS, WORDS, numerals(), *[AWKWARD] * lot.randrange(2)]
    return "".join(lot.choice(lot.choice(pools)) for _ in range(lot.randrange(14)))


def words(pattern):
    return Sequence(
        [Split(Regex(pattern), "isolated"), ByteLevel(add_prefix_space=False, use_regex=False)]
    )


@cache
def learnt():
    """Without any splitting into words, so that a wrong border changes the ids."""
    lot, backend = random.Random(0), tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=2000, initial_alphabet=ByteLevel.alphabet(), show_progress=False
    )
    texts = (random_text(lot).replace("unmergeable", "") for _ in range(4000))
    backend.train_from_iterator(texts, trainer)
    return backend.get_vocab()


def make_backend(kind):
    ids = dict(sorted(learnt().items(), key=lambda item: item[1]))
    if kind == "smollm2":  # which has no tokens for some bytes
        ids = {token: n for token, n in ids.items() if not set(token) & set("\u0104\u011d\xf1")}
    # Every way to make each token, as in Llama 3's file.
    cuts = ((token[:at], token[at:]) for token in ids for at in range(1, len(token)))
    merges = [pair for pair in cuts if pair[0] in ids and pair[1] in ids]
    ids |= {"unmergeable": 0, "unmergeable" * 2: 0, END: 0} | ({"  ": 0} if kind == "neox" else {})
    ids = {token: number for number, token in enumerate(ids)}
    model = tokenizers.models.BPE(ids, merges, ignore_merges=kind == "llama3")
    backend = tokenizers.Tokenizer(model)
    plain = ByteLevel(add_prefix_space=False)
    backend.pre_tokenizer = {
        "smollm2": Sequence([Digits(individual_digits=True), plain]),
        "llama3": words(LLAMA3),
        "qwen": words(QWEN),
        "neox": plain,
    }[kind]
    backend.add_special_tokens([END, "<|im_start|>"])
    if kind in ("qwen", "neox"):
        backend.normalizer = normalizers.NFC()
        backend.add_tokens([AddedToken("<think>", lstrip=True) if kind == "qwen" else "  "])
    return backend


@cache
def encoders(kind):
    tokenizer = Tokenizer(make_backend(kind), END, Path())
    return FastEncoder(tokenizer), ReferenceEncoder(tokenizer)


def assert_same(fast, reference, texts):
    ours, theirs = fast.encode(texts), reference.encode(texts)
    if not all(map(np.array_equal, ours, theirs)):
        rows = [np.split(ids, lengths.cumsum()[:-1]) for ids, lengths in (ours, theirs)]
        wrong = [text for text, *row in zip(texts, *rows, strict=True) if not np.array_equal(*row)]
        pytest.fail(f"{len(wrong)} differ, such as {sorted(wrong, key=len)[:5]!a}")


@pytest.mark.parametrize("kind", KINDS)
def test_random_texts_get_the_ids_of_tokenizers(kind):
    lot = random.Random(kind)
    for _ in range(ROUNDS):
        assert_same(*encoders(kind), [random_text(lot) for _ in range(lot.randrange(1, 200))])


def test_smollm2s_own_tokenizer_gets_them_too():
    file = Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))
    oracle, lot = tokenizers.Tokenizer.from_file(str(file)), random.Random(0)
    oracle.encode_special_tokens = True
    texts = [random_text(lot) for _ in range(100 * ROUNDS)]
    ids, lengths = FastEncoder(Tokenizer.from_json(file)).encode(texts)
    rows = [row.tolist() for row in np.split(ids, lengths.cumsum()[:-1])]
    assert rows == [row.ids for row in oracle.encode_batch_fast(texts)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "stride", [499, pytest.param(1, marks=[pytest.mark.slow, pytest.mark.soak])]
)
def test_every_character_is_split_alike(kind, stride):
    points = [*range(0xD800), *range(0xE000, 0x40000), *range(0xE0000, 0xF0100), sys.maxunicode]
    texts = [f"{c}'s a{c}1{c}.  {c}'{c}the\n\n{c}" for c in map(chr, points[::stride])]
    assert_same(*encoders(kind), texts)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_batch_that_threads_share_is_split_alike(kind):
    """gigatoken cuts a text of several megabytes, and must not do that within a mark."""
    lot = random.Random(1)
    texts = [random_text(lot) for _ in range(2000)]
    fast, reference = encoders(kind)
    for ours, once in zip(fast.encode(texts * 40), reference.encode(texts), strict=True):
        assert np.array_equal(ours, np.tile(once, 40))


def test_only_documents_with_something_rare_fall_back(monkeypatch):
    fast, reference = encoders("smollm2")
    asked = []
    monkeypatch.setattr(ReferenceEncoder, "batch_characters", 4)
    monkeypatch.setattr(
        fast._reference, "encode", lambda texts: asked.append(texts) or reference.encode(texts)
    )
    texts = ["in  2024", ".\x04.", "", "½  ٣٤ 世界", END, "a\U00040000", "\x1d"]
    assert_same(fast, reference, texts)
    assert asked == [[".\x04."], ["a\U00040000", "\x1d"]]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda d: d.update(normalizer={"type": "NFKC"}), "normalizer other than NFC"),
        (lambda d: d["pre_tokenizer"]["pretokenizers"][0].update(invert=True), "splitting words"),
        (lambda d: d["pre_tokenizer"]["pretokenizers"][1].update(use_regex=True), "splitting"),
        (lambda d: d["pre_tokenizer"]["pretokenizers"].reverse(), "splitting words"),
        (lambda d: d.update(pre_tokenizer=None), "splitting words"),
        (lambda d: d["model"]["merges"].reverse(), "order of its merges"),
        (
            lambda d: [
                token.update(content="½½") for token in d["added_tokens"] if token["lstrip"]
            ],
            "beyond ASCII",
        ),
    ],
)
def test_what_gigatoken_cannot_run_goes_to_tokenizers(change, reason):
    change(description := json.loads(make_backend("qwen").to_str()))
    backend = tokenizers.Tokenizer.from_str(json.dumps(description))
    encoder, why = choose_encoder(Tokenizer(backend, END, Path()))
    assert encoder.name == "tokenizers" and reason in why
