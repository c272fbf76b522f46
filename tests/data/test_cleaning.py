import gzip
import json
import random
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import snakelm

from snakelm.config import parse_run
from snakelm.config.clean import CleanConfig
from snakelm.config.points import sweep_points
from snakelm.core.errors import UserError
from snakelm.data.cleaning import duplicates, quality, words
from snakelm.data.cleaning.corpus import EXACT, NEAR, Cleaning
from snakelm.data.cleaning.words import Words
from snakelm.data.markers import CorpusFile
from snakelm.data.readers.reading import Reading
from snakelm.data.store import DataStore
from snakelm.data.tokens.corpus import Tokenising
from snakelm.data.tokens.indexed import TokenFile, token_paths
from snakelm.data.tokens.shards import Shard
from snakelm.data.tokens.summary import Tokenised
from snakelm.report.held_out import leak_notices
from snakelm.steps import preprocess, vocabulary
from snakelm.tokenizers.tokenizer import Tokenizer

MODEL = {"family": "gpt2", "layers": 1, "hidden_size": 32, "heads": 4, "seq_length": 16}
PROSE = {
    "English": "The river rose in the night, and by morning the lower road was closed to all.",
    "Chinese": "昨夜河水上涨，到了早晨，低处的道路已经封闭……居民在2024年搬到了山上。",
    "Japanese": "夜のうちに川の水が増えて、朝には下の道が通れなくなっていました。",
    "Thai": "เมื่อคืนน้ำในแม่น้ำสูงขึ้น และตอนเช้าถนนด้านล่างก็ถูกปิด",
    "Korean": "밤 사이 강 물이 불어 그 길은 더 못 가게 됐다.",
    "Russian": "Ночью река поднялась, и к утру нижняя дорога была закрыта.",
    "Finnish": "Tulvavaroitusjärjestelmä hälytti, minkä seurauksena liikenneyhteydet katkaistiin.",
    "Indonesian": "Sungai meluap pada malam hari dan jalan di bawah ditutup sejak pagi.",
}


def english(seed, count=120):
    draw = random.Random(seed)
    return [f" w{draw.randrange(9999)}" if place % 4 else " the" for place in range(count)]


def chinese(seed, count=120):
    draw = random.Random(seed)
    return [chr(0x4E00 + int(3000 ** draw.random())) for _ in range(count)]


def edited(units, *places):
    return "".join("鑫" if place in places else unit for place, unit in enumerate(units))


def lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


@pytest.fixture
def make(tmp_path):
    def make(texts, evaluations=None, **settings):
        half = len(texts) // 2
        (tmp_path / "a.jsonl").write_text(lines(texts[:half]))
        (tmp_path / "b.gz").write_bytes(gzip.compress(lines(texts[half:]).encode()))
        files = [CorpusFile(tmp_path / name, name) for name in ("a.jsonl", "b.gz")]
        each = {name: own.copy for name, own in (evaluations or {}).items()}
        return Cleaning(files, CleanConfig(**settings), evaluations=each)

    return make


def kept_by(cleaning, folder):
    return list(cleaning.write(folder).read_shard(cleaning.files, "text", 0, 1))


@pytest.mark.parametrize("window", [16, 1 << 17])
def test_ngrams_have_one_hash_exactly_if_they_have_the_same_words(monkeypatch, window):
    words._usual_powers()
    monkeypatch.setattr(words, "_WINDOW", window)
    draw, pieces = (
        random.Random(0),
        ["ab", "AB", "ａｂ", "é", "中", "𠮷", "7", " ", " ", ", ", "\n"],
    )
    texts = ["".join(draw.choices(pieces, k=draw.randrange(25))) for _ in range(300)]
    texts = [text for text in texts if not re.search(r"[^\W中𠮷]{15}", text)]
    found, pairs = Words.of(texts).ngrams(3), set()
    for number, text in enumerate(texts):
        plain = re.findall(r"[中𠮷]|[abé7]+", text.lower().replace("ａｂ", "ab"))
        expected = [tuple(plain[i : i + 3]) for i in range(len(plain) - 2)]
        hashes = found.hashes[found.bounds[number] : found.bounds[number + 1]]
        pairs |= set(zip(expected, hashes.tolist(), strict=True))
    assert len(pairs) == len(dict(pairs)) == len({digest for _, digest in pairs}) > 300


@pytest.mark.parametrize("language", [english, chinese])
def test_signatures_estimate_the_jaccard_similarity(language):
    texts = [edited(language(seed, 104), *at) for seed in range(100) for at in ((), (20, 50, 80))]
    signatures = duplicates.signatures_of(Words.of(texts))
    assert (signatures[::2] == signatures[1::2]).mean() == pytest.approx(85 / 115, abs=0.02)
    assert (signatures[:-2:2] == signatures[2::2]).mean() < 0.02


@pytest.mark.parametrize("language", [english, chinese])
def test_near_keeps_the_first_copy_and_what_shares_only_half(make, tmp_path, language):
    firsts = ["".join(language(seed)) for seed in range(100)]
    halves = ["".join(language(seed)[:60] + language(-seed - 999)[:60]) for seed in range(100)]
    copies = [edited(language(seed), 50) for seed in range(100)]
    cleaning = make([*firsts, *halves, *copies, firsts[3]], dedup="near")
    assert kept_by(cleaning, tmp_path / "near") == firsts + halves
    exact, near = cleaning.write(tmp_path / "near").cleaned.rules
    assert (exact.dropped, near.dropped, len(near.examples)) == (1, 100, 3)
    assert (exact.examples[0].document, exact.examples[0].original.document) == (301, 4)
    assert near.examples[1].text.startswith(copies[1][:100])
    assert near.examples[1].original.text.startswith(firsts[1][:100])
    only_exact = replace(cleaning, settings=CleanConfig(dedup="exact"))
    assert kept_by(only_exact, tmp_path / "exact") == firsts + halves + copies


def test_documents_of_few_words_or_none_are_not_all_alike(make, tmp_path):
    texts = ["Yes.", "No.", "", "", "!?", "🙂", "好", "坏", "no yes", "yes no"]
    assert kept_by(make([*texts, "YES!", "!?"], dedup="near"), tmp_path / "out") == texts


@pytest.mark.parametrize("language", PROSE)
def test_prose_of_any_language_passes_the_quality_rules(language):
    assert quality.broken_rule("\n".join([PROSE[language]] * 9)) is None
    assert quality.broken_rule(PROSE[language]) == quality.TOO_SHORT


@pytest.mark.parametrize("language", ["English", "Chinese"])
@pytest.mark.parametrize(
    ("line", "count", "rule"),
    [
        ("{}", 7000, quality.TOO_LONG),
        ("{} #ad #sale #now #top", 9, quality.SYMBOLS),
        ("• {}", 9, quality.BULLETS),
        ("{}...", 9, quality.CUT_LINES),
        ("{}" + " 1,024 |" * 5, 9, quality.FEW_LETTERS),
    ],
)
def test_each_quality_rule_holds_for_chinese_too(language, line, count, rule):
    assert quality.broken_rule("\n".join([line.format(PROSE[language])] * count)) == rule


def test_the_rules_for_english_words():
    assert quality.broken_rule("a b " * 40) == quality.broken_rule("QUJDREVGR0hJSg " * 60)
    assert quality.broken_rule("a b " * 40) == quality.WORD_LENGTH
    assert quality.broken_rule("cheap flights hotels " * 20) == quality.NO_STOP_WORDS


@pytest.mark.parametrize("language", [english, chinese])
def test_thirteen_words_of_an_evaluation_drop_a_document_and_twelve_do_not(
    make, tmp_path, language
):
    question, around = language(0), edited(language(1), 119)
    twelve, thirteen = (around + "".join(question[9 : 9 + n]).upper() for n in (12, 13))
    across = "".join(question[-7:] + language(2)[:7])
    evaluations = {"short": ["Too few."], "quiz": ["".join(question), "".join(language(2))]}
    cleaning = make([twelve, thirteen, across, around], evaluations)
    assert kept_by(cleaning, tmp_path / "out") == [twelve, across, around]
    short, quiz = cleaning.write(tmp_path / "out").cleaned.rules
    assert (short.dropped, quiz.examples[0].text) == (0, "…" + thirteen[len(around) :].strip())


def test_a_phrase_of_thai_is_not_thirteen_words(make, tmp_path):
    texts = [PROSE["Thai"][:25], PROSE["Thai"] * 2]
    assert kept_by(make(texts, {"quiz": texts[1:]}), tmp_path / "a") == texts[:1]
    assert kept_by(make(texts, {"quiz": ["Too few."]}), tmp_path / "b") == texts


def test_a_copy_stays_if_the_first_breaks_another_rule(make, tmp_path):
    text = " ".join([PROSE["English"]] * 9)
    cleaning = make([f"• {text}", text, text], dedup="near", quality=True)
    assert kept_by(cleaning, tmp_path / "out") == [text]


def test_any_numbers_of_shards_and_threads_give_the_same_token_files(make, tiny, tmp_path):
    texts = [edited(english(seed % 20), seed // 40 + 50) for seed in range(60)] + ["", "Short."]
    cleaning = make(texts, {"quiz": [texts[5]]}, dedup="near", quality=True)
    with cleaning.files[0].path.open("a") as file:
        file.write("not JSON\n")
    cleaning = replace(cleaning, reading=Reading(skip_bad_records=True))
    task = Tokenising(
        cleaning.files, Tokenizer.load(tiny.root / "tokenizer"), reading=cleaning.reading
    )
    results = []
    for shards, token_shards in ((1, 1), (4, 4), (7, 2), (2, 5)):
        kept = replace(cleaning, threads=shards).write(tmp_path / f"cleaned{shards}", shards)
        made = replace(task, kept=kept).write(prefix := tmp_path / str(shards), token_shards)
        files = [path.read_bytes() for path in token_paths(prefix)]
        results.append((files, made.cleaned.rules, made.all_dropped))
    assert all(result == results[0] for result in results)
    counts = {quality.TOO_SHORT: 1, "quiz": 3, EXACT: 19, NEAR: 19, "empty": 1, "not JSON": 1}
    assert (made.documents, made.all_dropped) == (19, counts)


def test_finished_shards_are_used_and_damage_is_made_good(make, tmp_path, capsys):
    cleaning, out = make(["".join(english(seed % 9)) for seed in range(30)], dedup="near"), tmp_path
    for number in (1, 2):
        cleaning.write_shard(Shard(number, 3), out)
    damaged = out / "shards/2-of-3.rows"
    damaged.write_bytes(bytes(damaged.stat().st_size))
    capsys.readouterr()
    kept = cleaning.write(out, 3)
    assert re.findall(r"Shard (\d)", capsys.readouterr().err) == ["2", "3"]
    assert kept.cleaned.dropped == {EXACT: 21} and not (out / "shards").exists()
    (out / "kept.bits").write_bytes(b"\xff" * 4)
    assert cleaning.write(out).bits == kept.bits
    with cleaning.files[0].path.open("a") as file:
        file.write(lines(["one more"] * 99))
    with pytest.raises(UserError, match="other documents than when it was cleaned"):
        kept_by(cleaning, out)


def test_dropping_everything_is_an_error(make, tmp_path):
    with pytest.raises(UserError, match=r"leaves nothing of a\.jsonl .* 2 \(under 50 words\)"):
        make(["Short.", "", "Also."], quality=True).write(tmp_path)


def test_a_missing_library_is_named(make, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "rensa", None)
    with pytest.raises(UserError, match=r"needs rensa 0\.5.* dedup to exact"):
        make(["a", "b"], dedup="near").write(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("exact",), ("near", "--partitions", "3")])
def test_the_command_drops_copies_and_leaves_only_token_files(make, tiny, tmp_path, flags):
    make([edited(english(seed % 4), seed // 8 + 50) for seed in range(12)])
    snakelm(
        *("preprocess", "--input", tmp_path / "a.jsonl", tmp_path / "b.gz", "--dedup", *flags),
        *("--tokenizer-model", tiny.root / "bytes.json", "--output-prefix", tmp_path / "out/c"),
    )
    assert len(TokenFile(tmp_path / "out/c_text_document")) == {"exact": 8, "near": 4}[flags[0]]
    assert len(list((tmp_path / "out").iterdir())) == 2


def run_of(data, **sections):
    return parse_run({"model": MODEL, "data": data, **sections})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"source": "a", "chat": True}, "clean is for documents, and not for conversations"),
        ({"source": "a", "pairs": {}}, "not for pairs"),
        ({"prefix": "a"}, "finished token files, so leave out clean"),
        ({"blend": [{"weight": 1, "prefix": "a"}]}, r"blend\.0 names finished .* `clean: \{\}`"),
        ({"source": "a", "clean": {"decontaminate": True}}, r"needs something in evaluate\.texts"),
        ({"source": "a", "clean": {"similarity": 0.5}}, "similarity goes with dedup: near"),
    ],
)
def test_what_cannot_be_cleaned_is_refused(data, message):
    with pytest.raises(UserError, match=message):
        run_of({"clean": {"dedup": "exact"}} | data)


def test_an_entry_of_a_blend_may_have_its_own_section():
    own = [{}, {"clean": {}}, {"clean": {"quality": True}}]
    blend = [{"weight": 1, "source": "a", **each} for each in own]
    parts = run_of({"blend": blend, "clean": {"dedup": "near"}}).corpus.parts
    expected = [CleanConfig(dedup="near"), None, CleanConfig(quality=True)]
    assert [part.cleaning for part in parts] == expected


def test_token_files_depend_on_evaluate_only_through_decontaminating(tmp_path):
    def prefix(clean, **evaluate):
        run = run_of({"source": "a", "clean": clean}, evaluate=evaluate, sweep={"batch_sizes": [2]})
        store = DataStore(tmp_path)
        assert store.token_prefix(sweep_points(run)[0].run) == store.token_prefix(run)
        return store.token_prefix(run)

    near, apart = {"dedup": "near"}, {"decontaminate": True}
    assert prefix(None) == prefix({}) != prefix(near) == prefix(near, tasks=["piqa"])
    assert prefix(apart, tasks=["piqa"]) == prefix(apart, tasks=["piqa"], limit=5, few_shot=2)
    assert prefix(apart, tasks=["piqa"]) != prefix(apart, tasks=["piqa"], texts={"a": "b"})


def test_a_vocabulary_is_trained_on_what_is_kept(tmp_path):
    (tmp_path / "a.jsonl").write_text(lines(["qqqq qqqq"] * 50 + [f"{PROSE['English']} " * 9]))
    learnt = {}
    for is_cleaned in (False, True):
        data = {"source": str(tmp_path / "a.jsonl"), "clean": {"quality": is_cleaned}}
        run = run_of(data, tokenizer={"train_bpe": 270})
        folder = vocabulary.trained_vocabulary(run, DataStore(tmp_path / "data"))
        learnt[is_cleaned] = "qq" in Tokenizer.load(folder).vocabulary()
    assert learnt == {False: True, True: False}


@pytest.mark.slow
def test_all_examples_of_a_task_are_removed_and_a_later_text_is_named(tiny, tmp_path):
    questions = ["".join(english(seed, 10)).strip() for seed in range(3)]
    rows = [{"q": each, "a": ["not this one", "it is this one"], "right": 1} for each in questions]
    (tmp_path / "quiz.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "quiz.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        **{"doc_to_text": "q", "doc_to_choice": "a", "doc_to_target": "right"},
    }
    (tmp_path / "quiz.yaml").write_text(json.dumps(task))
    texts = [f"{questions[2]}? It is this one.", f"{questions[2]}? Not this one."]
    (tmp_path / "a.jsonl").write_text(lines(texts))
    run = run_of(
        {"source": str(tmp_path / "a.jsonl"), "clean": {"decontaminate": True}},
        tokenizer={"file": str(tiny.root / "bytes.json")},
        evaluate={"tasks": [str(tmp_path / "quiz.yaml")], "limit": 1},
    )
    preprocess.prepare(run, None, store := DataStore(tmp_path / "data"))
    made = Tokenised.read(Tokenised.beside(store.token_prefix(run)))
    assert (made.documents, made.cleaned.rules[0].examples[0].text) == (1, texts[0])
    corpora = [SimpleNamespace(name="a", cleaned=made.cleaned, overlap=None)]
    assert leak_notices(run, corpora) == []
    (notice,) = leak_notices(run.replace(evaluate={"texts": {"news": "b"}}), corpora)
    assert "before `evaluate` listed news" in notice


def test_a_million_copies_take_no_pairwise_comparison():
    digests = np.zeros((10**6, 2), np.uint64)
    originals = duplicates.exact_originals(digests, np.arange(len(digests)))
    assert originals[0] == duplicates.NO_ORIGINAL and not originals[1:].any()
