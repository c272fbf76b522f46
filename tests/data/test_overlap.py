import pytest

from snakelm.config import parse_run
from snakelm.data.tokens import overlap
from snakelm.data.tokens.overlap import find_overlap

MODEL = {"family": "gpt2", "layers": 1, "hidden_size": 32, "heads": 4, "seq_length": 16}


def run_of(family="gpt2", **data):
    return parse_run({"model": MODEL | {"family": family}, "data": data})


def counts(found):
    return found.validation.in_training, found.test.in_training


def test_held_out_documents_are_found_in_any_data_set_and_element_type(make_tokens):
    one = [[n, n, 9] for n in range(6)] + [[0, 0, 9], [0, 1, 9], [7, 7, 7, 9], [0, 1, 9]]
    other = [[7, 7, 7, 9]] * 6 + [[8, 9]] * 4
    files = [make_tokens(one, "one"), make_tokens(other, "other", vocab_size=70_000)]
    run = run_of(blend=[{"weight": 1, "prefix": name} for name in "ab"], split="6,2,2")
    first, second = find_overlap(run, files, None, 2)
    assert (counts(first), counts(second), first.training_compared) == ((1, 1), (0, 0), 1)


def test_a_large_corpus_is_sampled_and_says_so(make_tokens, monkeypatch):
    monkeypatch.setattr(overlap, "_TRAINING", (10**6, 1024))
    monkeypatch.setattr(overlap, "_HELD_OUT", (512, 10**6))
    tokens = make_tokens([[n % 1024, 9] for n in range(3072)])
    (found,) = find_overlap(run_of(prefix="a", split="2,1"), [tokens], None, 2)
    assert (found.training_compared, found.validation.compared) == (0.25, 512)
    assert 0 < found.validation.in_training < 512


@pytest.mark.parametrize(
    ("family", "key", "end"), [("t5", "pairs", []), ("gpt2", "chat", [[9], []])]
)
def test_records_count_whole_and_may_have_a_source_of_their_own(make_tokens, family, key, end):
    def records(name, *each):
        return make_tokens([piece for one, other in each for piece in ([one], [other], *end)], name)

    run = run_of(family, source="a", **{key: {"validation": "b"}})
    held_out = records("b", (1, 2), (1, 4), (2, 3))
    (found,) = find_overlap(run, [records("a", (1, 2), (3, 4))], held_out, 2)
    assert (found.validation.documents, counts(found)) == (3, (1, 0))
