"""The evaluate step: the model's loss on its test share and on texts, and its answers to tasks."""

import hashlib
import json
import math
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from snakelm.checkpoint.detect import FoundModel
from snakelm.config import DataConfig, RunConfig, RunFolder
from snakelm.core.console import say, some_of
from snakelm.core.errors import UserError
from snakelm.core.events import log_step
from snakelm.core.ranks import current_rank
from snakelm.data.sources.source import without_secrets
from snakelm.data.sources.weights import hub_name, local_weights
from snakelm.data.store import DataStore
from snakelm.evaluate.job import evaluate
from snakelm.evaluate.record import Evaluated, Kind, RunScore, ScoredText, answers_file
from snakelm.evaluate.scores import Evaluation, TextScore
from snakelm.evaluate.texts import Text
from snakelm.evaluate.windows import WindowedText
from snakelm.infer.request import prompting_of
from snakelm.models import architecture_of
from snakelm.steps.download_evaluation import (
    Fetched,
    evaluation_inputs,
    evaluation_texts,
    tasks_of,
)
from snakelm.steps.evaluated import Note, held_out_texts, models_of
from snakelm.steps.registry import RUN, Job, Step
from snakelm.steps.resources import (
    ALL_CORES,
    BASE_MEMORY_GB,
    Resources,
    expected_architecture,
    memory_for_a_few_tensors,
    minutes_to_read_the_model,
)
from snakelm.steps.settings import evaluation_settings
from snakelm.train.used_config import write_used_config

_SLOWEST_FLOPS = 2e11  # a second, of a replica


class _Wanted(NamedTuple):
    text: Text
    kind: Kind
    data: DataConfig
    digest: str  # of its words


def run_step(run: RunConfig, folder: RunFolder, store: DataStore) -> None:
    if current_rank().index > 0:  # under an outside launcher, rank 0 speaks for all
        _evaluate(run, folder, store)
        return
    tags = run.layout_of("evaluate").model_dump(include={"data", "tensor", "pipeline"})
    with log_step(folder.events("evaluate"), tags=tags) as log:
        shutil.rmtree(answers_file(folder, None, 0).parent, ignore_errors=True)
        record = _evaluate(run, folder, store)
        write_used_config(folder, run, ["evaluate"])
        record.write(folder.evaluation)
        last = [score for score in record.scores if score.step == record.steps[-1]]
        log.metrics |= {score.key: score.value for score in last}
    for note in record.notes:
        say(note)
    results = [f"{s.name}: loss {s.value:.3f}" for s in last if s.metric == "loss"]
    results += [f"answered {task}" for task in run.evaluate.tasks]
    say(some_of(results) or "nothing to score", "result")


def _evaluate(run: RunConfig, folder: RunFolder, store: DataStore) -> Evaluated:
    notes: list[str] = []
    models = models_of(run, folder, store, notes.append)
    *_, result = models.values()
    window = run.evaluate.window or run.model.seq_length
    wanted = dict(_test_shares(run, folder, store, result, window, notes.append))
    wanted |= _listed_texts(run, store)
    tasks = {task.name: task.folder(store.root) for task in tasks_of(run)}
    if not (wanted or tasks):
        return Evaluated(steps=[*models], notes=notes)
    evaluations = evaluate(
        [*models.values()],
        {name: each.text for name, each in wanted.items()},
        tasks,
        run.scoring,
        replicas=run.evaluate.data,
        window=window,
        device=run.train.device,
        shared_folder=folder.root,
    )
    if current_rank().index == 0:  # score_tasks marks them, since the nodes have no harness
        for step, evaluation in zip(models, evaluations, strict=True):
            for number, name in enumerate(tasks, 1):
                evaluation.answers[name].write(answers_file(folder, step, number))
    last, tokenizer = evaluations[-1], result.load_tokenizer()
    vocabulary = _digest(sorted(tokenizer.vocabulary().items()) if tokenizer else None)
    return Evaluated(
        steps=[*models],
        scores=[
            score
            for step, evaluation in zip(models, evaluations, strict=True)
            for score in _scores(evaluation, step, wanted, vocabulary)
        ],
        texts=[_described(name, wanted[name].data, text) for name, text in last.texts.items()],
        notes=notes,
        **last.model_dump(include={"dtype", "quantize", "device_name"}),
    )


def _test_shares(
    run: RunConfig, folder: RunFolder, store: DataStore, model: FoundModel, window: int, note: Note
) -> Iterator[tuple[str, _Wanted]]:
    if not run.scores_test_share:
        return
    config = model.read_config()
    reader = architecture_of(config), prompting_of(config, model.load_companions()), window
    shares = held_out_texts(run, folder, store, config, note).items()
    for (name, text), data in zip(shares, run.corpus.parts, strict=False):
        if text and (digest := _digest_of_words(WindowedText(text, *reader), reader[1].spell)):
            yield name, _Wanted(text, "test", data, digest)
        else:
            note(
                f"The {name} is empty: data.split ({data.split}) leaves it none of the {data.unit}."
                " To have one, train under another name with a larger third share."
            )


def _digest_of_words(text: WindowedText, spell: Callable[[list[int]], str]) -> str | None:
    """The same under any tokenizer that can spell it. None if there is nothing to score."""
    ids = [token for document in text for window in document.windows for token in window.targets]
    return _digest("".join(spell(ids).split()) if text.has_bytes else ids) if ids else None


def _listed_texts(run: RunConfig, store: DataStore) -> dict[str, _Wanted]:
    if not run.evaluate.lists_anything:
        return {}
    if not store.evaluation(run).exists():
        raise UserError(
            "a file that `evaluate` names has changed since it was fetched, or "
            f"{store.evaluation(run)} was deleted. Start the workflow again."
        )
    digests = Fetched.read(store.evaluation(run)).digests
    texts = zip(evaluation_texts(run, store).items(), digests, strict=True)
    capped = partial(replace, max_tokens=run.evaluate.text_tokens, max_documents=run.evaluate.limit)
    return {
        name: _Wanted(capped(text), "text", text.data, digest) for (name, text), digest in texts
    }


def _scores(
    evaluation: Evaluation, step: int | None, wanted: dict[str, _Wanted], vocabulary: str
) -> Iterator[RunScore]:
    for name, text in evaluation.texts.items():
        # A cap falls elsewhere under another tokenizer, and without bytes the windows matter.
        basis = [wanted[name].digest, text.documents, text.is_whole or text.bytes]
        basis += [] if text.bytes else [text.scored, text.window]
        for score in text.scores(name):
            tokens = [] if score.metric == "bits_per_byte" else [vocabulary, text.tokens]
            yield RunScore(
                **score.model_dump(),
                kind=wanted[name].kind,
                step=step,
                basis=_digest(*basis, *tokens),
                residuals=text.residuals.get(score.metric, []),
            )


def _described(name: str, data: DataConfig, text: TextScore) -> ScoredText:
    source = data.dataset or data.prefix or without_secrets(data.source or "")
    figures = text.model_dump(include=set(ScoredText.model_fields))
    return ScoredText(name=name, source=source, **figures)


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


def _inputs(job: Job) -> list[Path]:
    """It reads the last checkpoint, and so need not wait for the export."""
    run, folder = job.run, job.folder
    is_finished = folder.evaluation.exists() and not (job.is_forced or job.is_stale())
    inputs = [folder.trained if run.trains else folder.model, *evaluation_inputs(job, is_finished)]
    if run.weights and run.evaluate.starting_weights and not is_finished:
        can_be_had = hub_name(run.weights) or local_weights(run.weights)
        inputs += [job.store.ready_weights(run.weights)] if can_be_had else []
    return inputs


def _settings(run: RunConfig, folder: RunFolder) -> dict[str, Any]:
    """The scores do not depend on the layout, so that of `inference` may change."""
    fetched = DataStore(Path()).evaluation(run).parent.name
    return {
        **evaluation_settings(run),
        **run.scoring.model_dump(include={"dtype", "quantize"}),
        "texts": fetched if run.evaluate.texts else None,
        "tasks": [task.key() for task in tasks_of(run)],
    }


def _is_brief(run: RunConfig) -> bool:
    section = run.evaluate
    return not (section.lists_anything or section.starting_weights or section.checkpoints)


def _memory_gb(run: RunConfig, has_devices: bool) -> float:
    if has_devices:
        return memory_for_a_few_tensors(run, has_devices)
    return BASE_MEMORY_GB + 8e-9 * expected_architecture(run).parameters / run.scoring.ranks


def _minutes(run: RunConfig) -> float:
    tokens = run.evaluate.test_tokens * len(run.parts) / run.layout_of("evaluate").ranks
    seconds = 2 * expected_architecture(run).active_parameters * tokens / _SLOWEST_FLOPS
    return minutes_to_read_the_model(run) + seconds / 60 if _is_brief(run) else math.inf


STEP = Step(
    run_step,
    place="device",
    outputs=[RUN.evaluation],
    inputs=_inputs,
    settings=_settings,
    resources=Resources(
        threads=ALL_CORES,
        spares_a_core=_is_brief,
        layouts=("evaluate",),
        memory_gb=_memory_gb,
        minutes=_minutes,
    ),
)
