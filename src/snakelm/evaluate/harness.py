"""Running lm-evaluation-harness on the host, before and after the model has answered.

Both times it goes through the whole task. The first time the answers are made up, which yields
the requests and shows that the metrics work. Imports no torch, and the harness only when called.
"""

import hashlib
import io
import json
import math
import os
import random
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import lru_cache, partial
from itertools import islice
from numbers import Real
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import orjson

from snakelm.core.console import say, warn
from snakelm.core.errors import UserError
from snakelm.core.files import atomic_folder, write_text
from snakelm.core.redaction import redact_addresses
from snakelm.evaluate.harness_index import resolve
from snakelm.evaluate.scores import Score
from snakelm.evaluate.tasks import (
    REQUESTS_FILE,
    TASK_FILE,
    TASKS_FOLDER,
    TEXTS_FILE,
    Answer,
    Answers,
    PreparedTask,
    Request,
    Task,
    read_requests,
)

_RESAMPLES = 1000  # give a standard error to 2%. The harness's 100,000 take minutes
_MADE_UP: dict[str, Answer] = {
    "loglikelihood": (-1.0, False),
    "loglikelihood_rolling": -1.0,
    "generate_until": "An answer",
}
_ACCURACIES = ("acc", "acc_norm", "acc_bytes", "acc_mutual_info")  # of picking one choice
_OF_WHOLE_TEXTS = ("word_perplexity", "byte_perplexity", "bits_per_byte")


def prepare_task(task: Task, store: Path) -> Path:
    """Fetch its data into the data store and write its requests, unless they are there.

    Returns `task.folder(store)`. The same folder serves every model.
    """
    folder, requests = task.folder(store), []
    if PreparedTask.read_if_sound(folder / TASK_FILE):
        return folder

    def make_up(asked: list[Request]) -> list[Answer]:
        requests.extend(asked)
        return [_MADE_UP[request.kind] for request in asked]

    task.check()
    say(f"preparing the task {task.name}", "detail")
    with _harness(task, store):
        tasks, _ = _evaluate(task, make_up, resamples=0)
        texts = [_text_of(each, doc) for each in tasks["tasks"].values() for doc in _docs(each)]
    lines = _lines(map(list, requests))
    write_text(folder / REQUESTS_FILE, lines)
    write_text(folder / TEXTS_FILE, _lines(texts))
    PreparedTask(
        name=task.name,
        chat=task.chat,
        examples=len(texts),
        requests=len(requests),
        digest=hashlib.sha256(lines.encode()).hexdigest(),
    ).write(folder / TASK_FILE)
    return folder


def score_task(task: Task, store: Path, answers: Answers) -> list[Score]:
    """Of a prepared task, with no network. A group's scores come before its members'."""
    folder = task.folder(store)
    prepared, requests = read_requests(folder)
    if answers.digest != prepared.digest or len(answers.answers) != len(requests):
        raise UserError(f"the task {task.name} has changed since it was answered. Evaluate again.")
    recorded = zip(requests, answers.answers, strict=True)

    def replay(asked: list[Request]) -> list[Answer]:
        pairs = list(islice(recorded, len(asked)))
        if [request for request, _ in pairs] != asked:
            raise UserError(
                f"the task {task.name} asks other questions than when it was prepared. If it draws "
                f"them at random, give it a seed. Delete {folder}, and evaluate again."
            )
        return [answer for _, answer in pairs]

    with _harness(task, store):
        scores = list(_scores(*_evaluate(task, replay, _RESAMPLES), task.chat))
    for score in (score for score in scores if not math.isfinite(score.value)):
        warn(f"leaving out {score.metric} of {score.name}, which is not a finite number")
    return [score for score in scores if math.isfinite(score.value)]


def _lines(values: Any) -> str:
    return b"".join(orjson.dumps(value) + b"\n" for value in values).decode()


@contextmanager
def _harness(task: Task, store: Path) -> Iterator[None]:
    """It prints nothing, reads each data set from the store, and fails with a user's error."""
    variables = {
        "DISABLE_MULTIPROC": "1",  # or a bootstrap takes every core of a login node
        "HF_ALLOW_CODE_EVAL": "0",
        # A metric of the `evaluate` library is a script from the hub.
        "HF_EVALUATE_OFFLINE": os.environ.get("HF_EVALUATE_OFFLINE", "1"),
    }
    data = store / TASKS_FOLDER / "data" / task.data_key()
    with patch.dict(os.environ, variables):
        import datasets
        from lm_eval.utils import env

        with (
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
            patch.object(datasets, "load_dataset", partial(_stored, data, datasets.load_dataset)),
            # Either would ask a host other than the hub, or than the site's mirror of it.
            patch.multiple(
                datasets.config, HF_UPDATE_DOWNLOAD_COUNTS=False, USE_PARQUET_EXPORT=False
            ),
            patch.object(datasets.fingerprint, "_CACHING_ENABLED", False),
            patch.object(env, "from_string", lru_cache(env.from_string)),  # not for each example
        ):
            try:
                yield
            except UserError:
                raise
            except Exception as error:  # a task is a program, which may raise anything
                if isinstance(error, OSError) and error.errno:
                    raise
                remedy = "Check its definition and its data"
                if "evaluate" in _packages_of(error):
                    remedy = "To let it run a metric's code from the hub, set HF_EVALUATE_OFFLINE=0"
                elif isinstance(error, ImportError):
                    remedy = "Install what it needs"
                raise UserError(
                    f"the task {task.name} fails in the harness ({_cause(error)}). {remedy}."
                ) from None


def _packages_of(error: Exception) -> set[str]:
    """Those that it was raised through."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return {frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames}


def _cause(error: BaseException) -> str:
    if type(error).__name__ == "DatasetGenerationError":  # which says nothing itself
        error = error.__cause__ or error
    text = " ".join(redact_addresses(str(error)).split())
    return f"{type(error).__name__}: {text[:300].rstrip('.')}"


def _stored(data: Path, load_dataset: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Takes the place of `load_dataset`, whose own cache asks the hub, and follows its changes."""
    import datasets

    call = json.dumps([args, kwargs], sort_keys=True, default=repr)
    folder = data / hashlib.sha256(call.encode()).hexdigest()[:16]
    if not folder.exists():
        source = args[0] if args else kwargs["path"]
        with atomic_folder(folder) as scratch, TemporaryDirectory(dir=scratch) as cache:
            try:
                found = load_dataset(*args, **kwargs | {"cache_dir": cache})
            except (ConnectionError, FileNotFoundError) as error:
                raise UserError(
                    f"cannot fetch the data set {source} ({_cause(error)}). Prepare tasks where "
                    "there is a network, or name a mirror with HF_ENDPOINT, or in a workflow with "
                    "mirrors.hub in config/site.yaml."
                ) from None
            found.save_to_disk(scratch)
    return datasets.load_from_disk(str(folder))


def _evaluate(
    task: Task, answer: Callable[[list[Request]], Sequence[Answer]], resamples: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The harness's tasks and groups, and its results. It sets them up as its own command does."""
    import numpy as np
    from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
    from lm_eval.evaluator import evaluate
    from lm_eval.tasks.manager import Entry, Kind, TaskManager

    from snakelm.evaluate.harness_lm import Relay

    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    definitions, manager = resolve(task.name), TaskManager(include_defaults=False)
    for name, (kind, file, members, _) in definitions.items():
        manager.task_index[name] = Entry(name, Kind[kind], file and Path(file), tags=set(members))
    loaded = manager.load(next(iter(definitions)))
    for each in loaded["tasks"].values():
        own = each.get_config("num_fewshot")  # a task that says 0 has no examples to show
        each.set_config("num_fewshot", own or 0 if task.shots is None or own == 0 else task.shots)
        each.set_fewshot_seed(DEFAULT_OTHER_SEED)
    results = evaluate(
        lm=Relay(answer),
        task_dict=loaded,
        limit=task.limit,
        bootstrap_iters=resamples,
        log_samples=False,
        apply_chat_template=task.chat,
        fewshot_as_multiturn=True,
    )
    return loaded, results


def _docs(task: Any) -> list[dict[str, Any]]:
    """Those that were evaluated."""
    return list({request.doc_id: request.doc for request in task.instances}.values())


def _text_of(task: Any, doc: dict[str, Any]) -> str:
    question, right = task.doc_to_text(doc), task.doc_to_target(doc)
    choices = task.doc_to_choice(doc) if task.get_config("doc_to_choice") is not None else []
    parts = [question, *(right if isinstance(right, list) else [right])]
    texts = (choices[p] if isinstance(p, int) and 0 <= p < len(choices) else p for p in parts)
    return " ".join(filter(None, (text.strip() for text in texts if isinstance(text, str))))


def _scores(loaded: dict[str, Any], results: dict[str, Any], chat: bool) -> Iterator[Score]:
    tasks, groups, found = loaded["tasks"], loaded["groups"], results["results"]
    chances = {name: _chances(task, found[name]) for name, task in tasks.items()}
    for name, task in tasks.items():
        found[name] |= _errors_of_whole_texts(task, found[name])
    for name in (*groups, *tasks):
        figures = found[name]
        chance = groups[name].aggregate(chances) if name in groups else chances[name]
        shots = results["n-shot"].get(name)
        prompting = [*([f"{shots}-shot"] if shots else []), *(["chat"] if chat else [])]
        for key, value in figures.items():
            metric, is_metric, filter_name = key.partition(",")
            if not is_metric or metric.endswith("_stderr"):
                continue
            examples = figures.get("sample_count", {}).get(key, figures["sample_len"])
            has_chance = chance.get("sample_count", {}).get(key, examples) == examples  # all do
            yield Score(
                name=name,
                metric=metric if filter_name == "none" else f"{metric}/{filter_name}",
                value=float(value) if isinstance(value, Real) else math.nan,
                standard_error=_finite(figures.get(f"{metric}_stderr,{filter_name}")),
                examples=examples,
                chance=chance.get(key) if has_chance else None,
                higher_is_better=_is_higher_better(results, name, metric),
                prompting=", ".join(prompting) or None,
            )


def _is_higher_better(results: dict[str, Any], name: str, metric: str) -> bool:
    """The harness tells a group only about the members that it has already been through."""
    if (said := results["higher_is_better"].get(name, {}).get(metric)) is not None:
        return bool(said)
    members = results["group_subtasks"].get(name, ())
    return all(_is_higher_better(results, member, metric) for member in members)


def _finite(value: object) -> float | None:
    return float(value) if isinstance(value, Real) and math.isfinite(value) else None


def _chances(task: Any, figures: dict[str, Any]) -> dict[str, Any]:
    """What picking a choice at random scores, in the form of the harness's `figures`."""
    chances: dict[str, Any] = {"sample_len": figures["sample_len"]}
    if task.get_config("output_type") != "multiple_choice" or task.get_config("process_results"):
        return chances
    level = fmean(
        (len(set(task.doc_to_target(doc))) if task.multiple_target else 1)
        / len(task.doc_to_choice(doc))
        for doc in _docs(task)
    )
    return chances | {key: level for key in figures if key.partition(",")[0] in _ACCURACIES}


def _errors_of_whole_texts(task: Any, figures: dict[str, Any]) -> dict[str, float]:
    """The harness gives none for these metrics, so its bootstrap is applied to the documents."""
    from lm_eval.api.metrics import bootstrap_stderr

    metrics = [name for name in _OF_WHOLE_TEXTS if f"{name},none" in figures]
    errors: dict[str, float] = {}
    if not metrics or len(task.instances) < 2 or task.OUTPUT_TYPE != "loglikelihood_rolling":
        return errors
    rows = [task.process_results(r.doc, [r.filtered_resps["none"]]) for r in task.instances]
    for name in metrics:
        with suppress(OverflowError):  # as a word's perplexity may, in text without spaces
            values, aggregate = [row[name] for row in rows], task.aggregation()[name]
            errors[f"{name}_stderr,none"] = bootstrap_stderr(aggregate, values, _RESAMPLES)
    return errors
