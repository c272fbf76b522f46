"""A written run that has something for every section of the page."""

import math

from report.written_run import GPT2_FLOPS, RUN, TAGS

from snakelm.config import parse_run
from snakelm.config.points import sweep_points
from snakelm.core.events import encode_event
from snakelm.data.tokens.summary import DataSummary
from snakelm.evaluate.record import Evaluated
from snakelm.report.sweep import PointOutcome, point_settings

SWEPT = parse_run(RUN.model_dump() | {"sweep": {"layouts": ["1x1", "1x4", "2x4"]}})
SCORES = {"rouge1": 41.12, "rouge2": 18.84, "rougeL": 29.15, "rougeLsum": 38.32}
PARTS = {
    "data": 0.05,
    "compute": 0.17,
    "communication": 0.02,
    "pipeline_idle": 0,
    "optimizer": 0.01,
}


def write_full_run(run, text="The Congress", steps=20):
    """At 80 samples/s, with a slow loader and a slow rank. `text` goes wherever text can."""
    run.start(layout=text)
    run.emit(
        "basis",
        setup_seconds=4.0,
        flops_per_sample_causal=GPT2_FLOPS - 14_495_514_624,
        flops_per_sample_6n=6 * 30_357_504 * 1024,
        hardware_flops_per_sample=GPT2_FLOPS,
        tokens_per_sample=1024,
        stage_flops=[GPT2_FLOPS],
        rank_hosts=[text] * 4,
    )
    run.emit("probe", forward_seconds=0.05)
    run.emit("notice", message=text)
    run.emit("trace", paths=[text])
    for step in range(steps + 1):
        if step:
            ranks = [0.1, 0.1, 0.18, 0.1]
            loss = 5 + 6 / math.sqrt(step)
            times = {"data_seconds": 0.05, "parts": PARTS, "rank_seconds": ranks}
            run.steps(step, step, 80, loss=loss, balance_loss=1.1, max_expert_load=1.5, **times)
        if step % (steps // 2) == 0:
            scores = {name: value * (1 + step / steps) / 2 for name, value in SCORES.items()}
            run.emit("validation", after_step=step, val_loss=5.5, seconds=0.5, scores=scores)
    run.emit("devices", after_step=1, power_watts=99.0)  # as in version 1
    run.emit("devices", after_step=2, power_watts=150.0, hosts={text: {"power_watts": 150.0}})
    run.emit("memory", peak_bytes=[2**32] * 4, total_bytes=[2**34] * 4)
    run.emit("experts", after_step=steps, steps=20, per_token=1, layers=[3], load=[[750, 250]])
    run.emit("checkpoint", after_step=steps, seconds=0.2)
    run.end()
    pair = dict.fromkeys(("source", "reference", "generated"), text)
    ranges = [
        {"first_step": 1, "settings": {"train.lr": 3e-3}},
        {"first_step": 11, "settings": {"train.lr": 1e-4, "device_name": text}},
    ]
    run.record_training(
        steps, scores=SCORES, reached_target=True, samples=[pair], step_ranges=ranges
    )
    run.profile(fp16=1.5e13, fp32=8e12)
    run.generate(text, text)
    _write_sweep(run, text)
    write_corpora(run, text)
    write_scores(run, text, steps)
    run.report(SWEPT)


def write_scores(run, name, step, loss=5.0, accuracy=0.4, residuals=(0.1, -0.1) * 8, basis="a"):
    """A text and a task, at step 0 and at `step`. `basis` stands for the tokenizer."""
    error = math.hypot(*residuals) * math.sqrt(16 / 15)
    usual = {"name": name, "kind": "text", "examples": 16, "higher_is_better": False}
    usual |= {"standard_error": error, "residuals": residuals}
    task = {"name": "piqa", "kind": "task", "examples": 100, "higher_is_better": True}
    last = [
        usual | {"metric": "loss", "value": loss, "chance": 10.8, "basis": basis},
        usual | {"metric": "bits_per_byte", "value": loss / 3, "chance": 3.6, "basis": "words"},
        task | {"metric": "acc", "value": accuracy, "standard_error": 0.05, "chance": 0.25},
    ]
    scores = [{"basis": "questions", "step": step} | each for each in last]
    scores = [each | {"step": 0, "value": each["chance"]} for each in scores] + scores
    text = {"name": name, "source": name, "documents": 16, "tokens": 900, "bytes": 3900}
    text |= {"window": 128, "scored": "each token", "is_whole": True}
    how = {"dtype": "fp16", "device_name": "Z200SM_71"}
    Evaluated(steps=[0, step], scores=scores, texts=[text], **how).write(run.folder.evaluation)


def write_corpora(run, text, foreign=False):
    """With `foreign`, blended with token files that were made elsewhere."""
    lengths = {"shortest": 20, "median": 180, "mean": 200.0, "p95": 480, "longest": 900}
    own = {
        "name": text,
        "weight": 0.75 if foreign else 1.0,
        "documents": 100,
        "tokens": 20_000,
        "bytes_per_token": 4.5,
        "lengths": lengths | {"histogram": [0, 0, 0, 0, 3, 0, 20, 45, 30, 2]},
        "dropped": {"empty": 2, text: 7},
        "replaced_surrogates": 1,
        "epochs": 3.25,
    }
    other = own | dict.fromkeys(("bytes_per_token", "dropped", "replaced_surrogates"))
    other |= {"name": "p", "weight": 0.25, "documents": 10, "tokens": 4000, "epochs": 6.5}
    example = {"document": 9, "text": text, "original": {"document": 2, "text": text}}
    rules = [{"reason": text, "dropped": 7, "examples": [example]}, {"reason": "no", "dropped": 0}]
    own["cleaned"] = {"documents": 109, "rules": rules, "seconds": 1.5}
    own["overlap"] = {
        "validation": {"documents": 8, "compared": 4, "in_training": 3},
        "test": {"documents": 2, "compared": 2, "in_training": 0},
        "training_compared": 0.5,
    }
    other["stages"] = [{"from_step": 1, "weight": 0.0}, {"from_step": 6, "weight": 0.5}]
    DataSummary(corpora=[own, other] if foreign else [own]).write(DataSummary.path(run.folder))


def _write_sweep(run, text):
    """Four devices reach 90% of four times one, and eight run out of memory."""
    for point, rate in zip(sweep_points(SWEPT), (25, 90, None), strict=True):
        folder, train = point.folder(run.folder), point.run.train
        failure = None if rate else text
        outcome = {"settings": point_settings(point.run), "flops_per_sample": GPT2_FLOPS}
        PointOutcome(**outcome, out_of_memory=failure).write(folder.outcome)
        if rate:
            batch = train.global_batch_size
            tags = TAGS | {"ranks": point.run.parallel.ranks, "global_batch_size": batch}
            step = {"step": 1, "loss": 9.0, "data_seconds": 0.0, "compute_seconds": batch / rate}
            events = [{"event": "start", "params": {}, "tags": tags}, {"event": "step", **step}]
            lines = (encode_event({"version": 1, "time": i} | e) for i, e in enumerate(events))
            folder.events("pretrain").parent.mkdir()
            folder.events("pretrain").write_bytes(b"".join(lines))
