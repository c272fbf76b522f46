"""The files that people type give the clean file's result, or a line and a remedy."""

import codecs
from pathlib import Path

import pytest
from config.typed_files import KINDS

from snakelm.config import dump_run, load_run
from snakelm.config.dialect import MAX_DEPTH, parse_yaml
from snakelm.config.project import load_project
from snakelm.errors import UserError
from snakelm.typed import LIST_BYTES

MODEL = "model: {layers: 4, hidden_size: 96, heads: 12}\n"
START = MODEL + "data: {source: a.jsonl}\n"
SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16-le": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n \t\n")).encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "joined by cat": lambda text: text.replace("\n", "\n\ufeff").encode(),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SNAKELM_FROZEN_SITE", raising=False)
    Path("config").mkdir()


def run_of(text, *overrides):
    Path("run.yaml").write_text(text, encoding="utf-8")
    return load_run("run.yaml", overrides)


def refusal(read, *arguments):
    with pytest.raises(UserError) as error:
        read(*arguments)
    return str(error.value)


@pytest.mark.parametrize("name", KINDS)
def test_the_editor_makes_no_difference(name):
    kind = KINDS[name]
    clean = kind.read(kind.text.encode())
    for form, save in SAVED_AS.items():
        assert kind.read(save(kind.text)) == clean, form
    for old, new in kind.untidy:
        assert old in kind.text
        assert kind.read(kind.text.replace(old, new).encode()) == clean, new


@pytest.mark.parametrize("name", KINDS)
def test_another_encoding_or_a_huge_file_is_refused(name):
    kind = KINDS[name]
    foreign = ("\r\n\r\n# 中文\r\n" + kind.text).encode("gb18030")
    assert f"{kind.path}, line 3: this is not UTF-8" in refusal(kind.read, foreign)
    assert "UTF-16 without" in refusal(kind.read, kind.text.encode("utf-16-le"))
    assert "line 1: this is not UTF-16" in refusal(kind.read, "ab".encode("utf-16")[:-1])
    with kind.path.open("wb") as sparse:
        sparse.truncate(LIST_BYTES + 1)
    assert "MiB, the limit" in refusal(kind.parse, kind.path)


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("train:\n  lr: 1e-4\n  lr: 2e-4", 5, "lr appears twice; keep this one or line 4"),
        ("train:\n  stesp: 5", 4, "train.stesp: unknown key. Did you mean steps?"),
        ("train:\n  LR: 0.1", 4, "Did you mean lr?"),
        ("lr: 1e-4", 3, "It belongs under train."),
        ("parallel:\n  seq_length: 5", 4, "It belongs under model."),
        ("parallel:\n  warmup_step: 5", 4, "Did you mean warmup_steps, under train?"),
        ("train:\n  weights: a", 4, "It belongs at the top level."),
        ("train.steps: 5", 3, "Write steps inside train"),
        ("train: {steps:5}", 3, "a space after it"),
        ("train:\n  steps:5", 3, "a space after each colon"),
        ("train:\n  lr: 1\n  steps\uff1a5\n", 5, "a plain colon"),
        ("train:\n  steps: 1e4", 4, "Write 10000."),
        ("train: {steps: 10,000}", 3, "not '10,000'. Write it without quotes, commas"),
        ("train: {steps: 08}", 3, "leading zeros"),
        ("train:\n  steps:", 4, "Give it a value"),
        ("train: {recompute: 1}", 3, "Write true or false."),
        ("inference:\n  prompts:\n    - a\n    - no", 6, 'Put it in quotes: "no"'),
        ("inference: {prompts: [1:30]}", 3, 'Put it in quotes: "1:30"'),
        ("inference: {prompts: [2024-01-02]}", 3, 'Put it in quotes: "2024-01-02"'),
        ("inference:\n  prompts:\n    - Q: why", 5, "holds a colon"),
        ("inference: {prompts: Hello}", 3, "[brackets]"),
        ("weights: 2024-13-45", 3, "not a valid timestamp"),
        ("weights: *.tar", 3, "single quotes"),
        ('weights: "C:\\models"', 3, "backslashes"),
        ('weights: "\\UFFFFFFFF"', 3, "single quotes"),
        ("weights: !!python/object/apply:os.getcwd []", 3, "constructor for the tag"),
        ("weights: \x1b[0m", 3, "U+001B. Remove it."),
        ("train:\n  lr: 1\n\tsteps: 5", 5, "both tabs and spaces"),
        ("train:\n  lr: 1\n    steps: 5", 5, "Check the indentation"),
        ("train: {steps: " + "9" * 5000 + "}", 3, "too large"),
        ("train: &a {steps: *a}", 3, "inside its own anchor"),
        ("train: " + "[" * 100_000, 3, f"more than {MAX_DEPTH} deep"),
        ("train:\n" + "- " * 100_000, 4, f"more than {MAX_DEPTH} deep"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_gets_its_line_and_its_remedy(text, line, words):
    message = refusal(run_of, START + text)
    assert f"run.yaml, line {line}: " in message or f"from line {line}" in message
    assert words in message


@pytest.mark.parametrize(
    ("first", "each", "words"),
    [
        ("[x]", "[*a, *a, *a, *a]", "50,000 values"),
        ("{k: 1}", "{<<: [*a, *a, *a, *a]}", "50,000 values"),
        ("x" * 10_000, "[*a, *a]", "4 MiB"),
        ("[x]", "[*a]", "deep"),
    ],
    ids=("lists", "merges", "text", "depth"),
)
def test_aliases_cannot_explode(first, each, words):
    lines = [f"a{n + 1}: &a{n + 1} " + each.replace("*a", f"*a{n}") for n in range(60)]
    assert words in refusal(run_of, "\n".join([f"a0: &a0 {first}", *lines]))


def test_what_people_mean_is_understood():
    run = run_of(
        MODEL + "data: {source: a, split: 98,1.5,0.5, text_key: b,}\nparallel:\n  # data: 2\n"
        "train: {<<: {steps: 5, seed: 3}, steps: 1_000, lr: 1E-4, recompute: no}\n"
        "inference:\n\tstop_words: ['a\tb', '1e-4', 'no', '010']\n\tprompts:\n\t- |\n  \tc\n"
    )
    assert (run.data.split, run.data.text_key, run.parallel.data) == ("98,1.5,0.5", "b", 1)
    assert (run.train.steps, run.train.seed, run.train.lr) == (1000, 3, 1e-4)
    assert run.train.recompute is False
    assert run.inference.stop_words == ["a\tb", "1e-4", "no", "010"]
    assert run_of(dump_run(run)) == run


def test_other_bases_keep_their_value_and_are_pointed_out(capsys):
    assert parse_yaml("a: 010\nb: 1:30\nc: 07", "f") == {"a": 8, "b": 90, "c": 7}
    octal, sixty = capsys.readouterr().err.splitlines()
    assert "f, line 1: YAML reads 010 in base 8, as 8" in octal
    assert "f, line 2: YAML reads 1:30 in base 60, as 90" in sixty


def test_a_flags_mistake_is_not_laid_at_a_line():
    assert "line" not in refusal(run_of, START + "train: {steps: 5}", "train.steps=0")


def test_the_list_of_mistakes_is_short():
    message = refusal(run_of, START + f"inference: {{prompts: {[0] * 100}}}")
    assert len(message.splitlines()) == 21 and message.endswith("and 80 more")


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("site", "partition: gpu", "partition: 010", "site.yaml, line 1: partition: should be"),
        ("site", "partition: gpu", "image: a.sif", "It belongs under runtime."),
        ("site", "partition: gpu", "count: 8", "It belongs under nodes.NAME."),
        ("site", "default:", '"\\ud800":', "site.yaml: placement: nodes has no class default"),
        ("project", "experiment", "experimnt", "config.yaml, line 3: tracking.experimnt"),
        ("datasets", "text_key", "textkey", "datasets.yaml: mine: textkey: unknown key"),
        ("devices", "source", "sorce", "Did you mean source? (line 4)"),
        ("prompts", "中文", "x" * 99, "prompts.txt, line 2: prompt 2 has 99 tokens"),
        ("start_ids", "7", "\n999", "start_ids.csv, line 3: prompt 2 has the id 999"),
        ("start_ids", "7", "7.0", "line 2: '7.0' is not a token id"),
        ("words", "2, 3", "3, 2", "words.csv, line 2: the file should have two lines"),
        ("ini", "top_k=3", "top_k=3\ntop_k=4", "line 4: the key top_k appears twice"),
        ("ini", "top_k=3", "top_k 3", "line 3: this is not an INI file"),
        ("ini", "top_k=3", "top_k=x", "line 3: [ft_instance_hyperparameter] top_k should be"),
        ("ini", "top_k=3", "top_k=-1", "Change top_k, on line 3."),
        ("ini", "_hyperparameter", "_hyperparameters", "Check the spelling"),
    ],
)
def test_the_other_files_name_their_mistakes_too(name, old, new, words):
    kind = KINDS[name]
    assert words in refusal(kind.read, kind.text.replace(old, new).encode())


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (
            "top_k",
            "topk",
            "line 3: [ft_instance_hyperparameter] topk is not read. Did you mean top_k?",
        ),
        ("[request]", "", "Did you mean request_output_len, under [request]?"),
        ("[request]", "[reqest]", "there is no [request], and [reqest] is not read"),
    ],
)
def test_an_ini_key_that_is_not_read_gets_a_suggestion(old, new, words):
    kind = KINDS["ini"]
    assert kind.read(kind.text.encode())[-1] == []
    (warning,) = kind.read(kind.text.replace(old, new).encode())[-1]
    assert words in warning


def test_snakemakes_config_lies_over_the_projects_file():
    KINDS["project"].read(KINDS["project"].text.encode())
    project = load_project({"runs": None, "tracking": {"uri": "sqlite:///a.db"}})
    assert (project.runs, project.tracking.experiment) == (None, "实验")
    assert project.tracking.uri == "sqlite:///a.db"
    assert "or --config: run: unknown key" in refusal(load_project, {"run": 1})
