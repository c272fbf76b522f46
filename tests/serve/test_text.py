"""A choice's text, made token by token, against the tokenizer's own of them all."""

import random

import pytest
from infer.tiny_model import byte_tokenizer
from tokenizer_folders import sentencepiece_model

from snakelm.checkpoint.detect import find_model
from snakelm.models.prompting import Prompting
from snakelm.serve.text import Detokenizer, Stops, token_text
from snakelm.tokenizers.pieces import PieceTokenizer

TEXT = "Well , isn't it ? 你好，世界 👨‍👩‍👧 naïve\n\n  <n> x < y 🙂."


@pytest.mark.parametrize("name", ["bytes", "openai-community/gpt2", "google-t5/t5-small"])
def test_pieces_are_whole_characters_and_add_up_to_the_text(name):
    tokenizer = byte_tokenizer() if name == "bytes" else find_model(name).load_tokenizer()
    prompting, prompt = Prompting(tokenizer.vocab_size, tokenizer), tokenizer.encode("Say")
    chance, meant = random.Random(0), tokenizer.encode(f" {TEXT}")
    for ids in (meant, *(chance.choices(meant, k=30) for _ in range(100))):
        detokenizer = Detokenizer(prompting, prompt)
        pieces = [*map(detokenizer.add, ids), detokenizer.finish()]
        assert "Say" + "".join(pieces) == tokenizer.decode(prompt + ids)
        assert sum(map(bool, pieces)) > 3


def test_sentencepiece_loses_no_space_in_the_text_or_in_a_tokens_own(tmp_path):
    (file := tmp_path / "spiece.model").write_bytes(sentencepiece_model("T5Tokenizer"))
    tokenizer = PieceTokenizer(file)
    prompting, ids = Prompting(tokenizer.vocab_size, tokenizer), tokenizer.vocabulary()
    word = next(token for name, token in ids.items() if name[0] == "▁" != name)
    written, detokenizer = [word, ids["▁"], word, word], Detokenizer(prompting, [word])
    expected = tokenizer.decode([word, *written]).removeprefix(tokenizer.decode([word]))
    assert "".join(map(detokenizer.add, written)) == expected
    assert token_text(prompting, word) == f" {tokenizer.decode([word])}"


def test_text_ends_before_the_first_stop_however_it_is_cut():
    chance = random.Random(0)
    for _ in range(500):
        pieces = ["".join(chance.choices("abc", k=chance.randrange(4))) for _ in range(8)]
        stop = "".join(chance.choices("abc", k=chance.randint(1, 4)))
        stops, passed = Stops([stop, "d"]), ""
        for number, piece in enumerate(pieces, 1):
            passed += "" if stops.is_met else stops.add(piece, number == len(pieces))
        assert (passed, stops.is_met) == (
            "".join(pieces).partition(stop)[0],
            stop in "".join(pieces),
        )
