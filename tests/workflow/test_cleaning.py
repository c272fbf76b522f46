"""`data.clean` in shards, through the real workflow, with a kill."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import chinese
import psutil
import pytest
from helpers import wait_until

from snakelm.data.markers import sole_writer

pytestmark = pytest.mark.slow


def test_cleaning_comes_before_the_vocabulary_and_the_tokens(folder, tiny):
    chinese.write_jsonl(folder.root / "a.jsonl", chinese.documents(9))
    data = {"source": "a.jsonl", "shards": 2, "clean": {"dedup": "near"}}
    run = tiny.run().model_dump() | {"data": data, "tokenizer": {"train_bpe": 300}}
    folder.write("config/runs/clean.yaml", run)
    folder.snakemake("-n", "results/clean/trained.json")
    cleaning = ["clean_shard", "clean_shard", "clean_corpus"]
    assert folder.rules()[2:-1] == [*cleaning, "vocabulary", "shard", "shard", "preprocess"]


@pytest.mark.soak
def test_cleaning_goes_on_after_a_kill_and_a_run_keeps_its_tokens(folder, tiny):
    texts = ["".join(chinese.documents(2, seed)) for seed in range(40)]
    quiz = "".join(map(chr, range(0x5000, 0x5020)))
    planted = [texts[0], f"{texts[1]}又", "<b>Short.</b>", texts[2][:60] + quiz]
    chinese.write_jsonl(folder.root / "a.jsonl", [*texts, *planted])
    chinese.write_jsonl(folder.root / "quiz.jsonl", [quiz])
    clean = {"dedup": "near", "quality": True, "decontaminate": True}
    data = {"source": "a.jsonl", "shards": 2, "clean": clean}
    run = tiny.run(train={"steps": 2}).model_dump()
    run |= {"data": data, "evaluate": {"texts": {"quiz": "quiz.jsonl"}}}
    folder.write("config/runs/clean.yaml", run)
    folder.environment.pop("SNAKELM_DATA_DIR", None)
    target = "results/clean/trained.json"

    planned = folder.snakemake("-n", target).split()
    shards = folder.root / next(w for w in planned if w.startswith("data/cleaned/") and "-of-" in w)
    first, second = shards.with_name("1-of-2.json"), shards.with_name("2-of-2.rows")
    command = [sys.executable, "-m", "snakemake", "--cores", "2", "--set-threads", "clean_shard=1"]
    with sole_writer(second):  # which holds its job up until the kill
        workflow = subprocess.Popen(
            [*command, "--", target], cwd=folder.root, env=folder.environment
        )
        done = folder.root / ".snakemake/incomplete"
        wait_until(
            lambda: workflow.poll() is not None or (first.exists() and len([*done.iterdir()]) < 2)
        )
        for process in [workflow, *psutil.Process(workflow.pid).children(recursive=True)]:
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
        workflow.wait()
    folder.snakemake(target)
    assert folder.rules() == [
        "clean_shard",
        "clean_corpus",
        "shard",
        "shard",
        "preprocess",
        "pretrain",
    ]
    logs = "".join(log.read_text() for log in folder.root.glob("results/clean/logs/clean_*.log"))
    assert (logs.count("Shard 1 of"), logs.count("Shard 2 of")) == (1, 1)
    (corpus,) = folder.read_json("results/clean/data.json")["corpora"]
    reasons = ["under 50 words", "shares a 13-gram with the text quiz", "exact duplicate"]
    assert corpus["dropped"] == dict.fromkeys([*reasons, "near duplicate"], 1)
    assert corpus["documents"] == 40 and "<b>Short.</b>" in json.dumps(corpus["cleaned"])

    folder.edit("config/runs/clean.yaml", "quiz: quiz.jsonl", "other: a.jsonl")
    folder.snakemake("-n", "results/clean/metrics.json")
    assert not {"clean_corpus", "preprocess", "pretrain"} & set(folder.rules())
    folder.edit("config/runs/clean.yaml", "quality: true", "quality: false")
    assert "data is not what it was" in folder.snakemake("-n", target, status=1)
