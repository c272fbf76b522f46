"""One small run through the real workflow, and then through the changes that people make to it."""

import json
import os
import re
import shutil
import zipfile

import pytest
from helpers import refused
from records import check_records
from tiny_tasks import write_task

from snakelm.config.paths import STEPS

pytestmark = pytest.mark.slow  # all in one part, so that the run is made once
RUN = """
model: {layers: 1, hidden_size: 16, heads: 2, seq_length: 32}
data: {source: "my corpus's $(text)/*.jsonl", bad_records: skip, split: "80,20"}
train: {steps: 4, global_batch_size: 2, eval_batches: 1}
parallel: {data: 1}
inference: {prompts: ["The <b>Congress</b> $(touch x) {y}"], max_new_tokens: 4}
"""
FILE, TARGET = "config/runs/mine.yaml", "results/mine/metrics.json"


def rules(folder, *arguments):
    folder.snakemake(*arguments)
    return set(folder.rules())


def steps_shown(output):
    return re.findall(r"^(\w+) +[\d.]+ (?:ms|s|min)  \S", output, re.MULTILINE)


@pytest.fixture(scope="module")
def first_output(folder, gpt2_tokenizer):
    corpus = folder.root / "my corpus's $(text)"
    corpus.mkdir()
    lines = (json.dumps({"text": f"Speech {i}. " + "We the people. " * 20}) for i in range(20))
    (corpus / "a.jsonl").write_text("\n".join([*lines, '{"text": null}']))
    (folder.root / FILE).write_text(RUN)
    (folder.root / "config/runs/broken.yaml").write_text("model: [")
    del folder.environment["SNAKELM_DATA_DIR"]
    shutil.copytree(gpt2_tokenizer, folder.root / "data/tokenizers" / gpt2_tokenizer.name)
    output = folder.snakemake("--config", "runs=[mine]")
    assert set(STEPS) <= set(folder.rules())
    return output


@pytest.fixture
def built(folder, first_output):
    before = (folder.root / FILE).read_text()
    yield folder
    (folder.root / FILE).write_text(before)


def test_the_chain_gives_the_promised_files(built, first_output):
    assert steps_shown(first_output)[: len(STEPS)] == list(STEPS)
    assert "results/mine/report.html" in first_output.rpartition("Run mine")[2]
    results = built.root / "results/mine"
    assert {path.stem for path in (results / "events").glob("*.jsonl")} == set(STEPS)
    metrics = json.loads((results / "metrics.json").read_text())
    assert (metrics["run"], metrics["mode"], metrics["train"]["steps"]) == ("mine", "measured", 4)
    assert 0 < metrics["train"]["mfu"] < 1
    assert "The &lt;b&gt;Congress&lt;/b&gt; $(touch x) {y}" in (results / "report.html").read_text()


def test_the_console_has_notices_and_the_logs_have_everything(built, first_output):
    assert "preprocess: Skipped 1 (null)" in first_output
    assert "saving checkpoints/step-0000004" in first_output
    assert not re.search("rule |jobid|Tokenising|\x1e|\x1b", first_output)
    logs = built.root / "results/mine/logs"
    for words in ("Tokenising with", "Skipped 1 (null)", "of 20 documents"):
        assert words in (logs / "preprocess.log").read_text()
    assert "\nstep 4/4  loss" in (logs / "pretrain.log").read_text()


def test_mlflow_has_all_eight_steps_and_the_loss_curve(built):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{built.root}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("snakelm").experiment_id])
    assert sorted(run.info.run_name for run in runs) == sorted(["mine", *STEPS])
    assert {run.info.status for run in runs} == {"FINISHED"}
    (parent,) = (run.info.run_id for run in runs if run.info.run_name == "mine")
    assert [point.step for point in client.get_metric_history(parent, "loss")] == [1, 2, 3, 4]


def test_a_second_call_does_nothing(built):
    assert "Nothing to be done" in built.snakemake(TARGET)


def test_all_has_compared_the_runs(built):
    assert "./mine/report.html" in (built.root / "results/report.html").read_text()


def test_snakemakes_report_holds_both_pages(built):
    (built.root / "results/report.html").unlink()
    assert rules(built, "--config", "runs=[mine]") == {"comparison", "all"}
    built.snakemake("--report", "all.zip", "--config", "runs=[mine]")
    with zipfile.ZipFile(built.root / "all.zip") as archive:
        names = [name.rpartition("/")[2] for name in archive.namelist() if "/data/raw/" in name]
    assert sorted(names) == ["metrics.json", "metrics.parquet", "report.html", "report.html"]


def test_a_fresh_copy_of_the_corpus_retrains_nothing(built):
    (corpus,) = built.root.glob("my corpus*/a.jsonl")
    before = corpus.stat()
    corpus.touch()
    output = built.snakemake(TARGET)
    os.utime(corpus, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "Nothing to be done" in output


def test_an_edit_of_the_same_size_and_time_is_refused_before_any_job(built):
    (corpus,) = built.root.glob("my corpus*/a.jsonl")
    before, text = corpus.stat(), corpus.read_text()

    def save(content):
        corpus.write_text(content)
        os.utime(corpus, ns=(before.st_atime_ns, before.st_mtime_ns))

    save(text.replace("Speech 7", "Speech 8"))
    output = built.snakemake(TARGET, status=1)
    save(text)
    assert "other content in my corpus's $(text)/a.jsonl" in output and not built.rules()
    assert (built.root / "results/mine/trained.json").exists()


def test_another_layout_retrains_nothing(built):
    built.edit(FILE, "data: 1", "data: 2")
    output = built.snakemake(TARGET)
    assert "Nothing to be done" in output
    assert "changing parallel.data affects only further steps" in output


def test_a_second_run_shares_the_token_files(built):
    shutil.copy(built.root / FILE, built.root / "config/runs/another.yaml")
    planned = rules(built, "--dry-run", "results/another/metrics.json", TARGET)
    assert planned == set(STEPS[3:])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("layers: 1", "layers: 2", "model.layers is now 2, but was 1"),
        ("steps: 4", "stesp: 4", "train.stesp: unknown key"),
        ("data: 1", "tensor: 5", "not divisible by parallel.tensor (5)"),
        ("*.jsonl", "*.txt", "data.source"),
        ('split: "80,20"', 'split: "80,20", text_key: body', "data is not what it was"),
    ],
)
def test_a_mistake_is_refused_before_any_job(built, old, new, message):
    built.edit(FILE, old, new)
    output = built.snakemake(TARGET, status=1)
    assert message in output
    assert FILE in output
    assert "Traceback" not in output
    assert not built.rules()


def test_an_unknown_run_gets_a_suggestion(built):
    assert "Did you mean mine?" in built.snakemake("results/mien/metrics.json", status=1)


def test_another_prompt_reruns_only_inference_and_the_report(folder, first_output):
    folder.edit(FILE, "The <b>", "A <b>")
    folder.edit(FILE, "steps: 4", "steps: 4, lr: 0.02")
    output = folder.snakemake("--printshellcmds", TARGET)
    assert folder.rules() == ["inference", "report"]
    assert "rule inference:" in output and "\nattention: " in output  # both whole outputs
    assert "A &lt;b&gt;Congress" in (folder.root / "results/mine/report.html").read_text()
    assert check_records(folder.root / "results/mine") is None


def test_more_steps_go_on_from_the_checkpoint(folder, first_output):
    folder.edit(FILE, "steps: 4", "steps: 6")
    next(folder.root.glob("my corpus*/a.jsonl")).touch()
    output = folder.snakemake(TARGET)
    assert folder.rules() == steps_shown(output) == list(STEPS[3:])
    assert "Resuming after step 4" in output
    assert re.search(r"^step 6/6 .* MFU [\d.]+% ", output, re.MULTILINE)
    change = check_records(folder.root / "results/mine")
    assert change == "0.00015 from step 1, 0.02 from step 5"
    assert json.loads((folder.root / TARGET).read_text())["train"]["steps"] == 6


def test_an_evaluate_section_adds_only_its_own_steps_and_the_report(folder, first_output):
    news, task = folder.root / "news.txt", write_task(folder.root, "choice")
    with (folder.root / FILE).open("a") as file:
        file.write(f"evaluate: {{texts: {{news: news.txt}}, tasks: [{task}], limit: 4}}")
    news.write_text("\n")
    assert "there is no text in news.txt" in folder.snakemake(TARGET, status=1)
    assert not folder.rules()

    news.write_text("We the people. " * 9)
    output = folder.snakemake(TARGET)
    own = ["download_evaluation", "evaluate", "score_tasks", "report"]
    assert folder.rules() == steps_shown(output) == own
    assert re.search(r"Scores +news: loss .*\n +choice: acc ", output)
    scores = folder.read_json(TARGET)["evaluation"]["scores"]
    assert [(s["name"], s["examples"]) for s in scores if s["metric"] == "acc"] == [("choice", 4)]

    shutil.rmtree(folder.root / "data/evaluations")
    assert "Nothing to be done" in folder.snakemake(TARGET)
    folder.edit(FILE, "limit: 4", "limit: 4, window: 16")
    assert rules(folder, "--dry-run", TARGET) == set(own)


def test_init_overwrites_nothing(folder):
    assert "already has Snakefile" in refused("init", folder.root)
