"""The score_tasks step: lm-evaluation-harness marks the answers that the evaluate step left."""

from pathlib import Path

from snakelm.config import RunConfig, RunFolder
from snakelm.core.console import say, some_of
from snakelm.core.events import log_step
from snakelm.data.store import DataStore
from snakelm.evaluate.record import Evaluated, RunScore, TaskScores, answers_file
from snakelm.evaluate.tasks import Answers
from snakelm.steps.download_evaluation import evaluation_inputs, tasks_of
from snakelm.steps.registry import RUN, Job, Step


def run_step(run: RunConfig, folder: RunFolder, store: DataStore) -> None:
    from snakelm.evaluate.harness import score_task

    steps = Evaluated.read(folder.evaluation).steps
    scores: dict[object, RunScore] = {}
    with log_step(folder.events("score_tasks"), tags={"tasks": run.evaluate.tasks}) as log:
        for step in steps:
            for number, task in enumerate(tasks_of(run), 1):
                answers = Answers.read(answers_file(folder, step, number))
                own = {"kind": "task", "step": step, "basis": answers.digest[:16]}
                for score in score_task(task, store.root, answers):
                    # A task may be listed, and also belong to a group that is.
                    placed = RunScore.model_validate(score.model_dump() | own)
                    scores.setdefault((step, score.name, score.metric), placed)
        TaskScores(scores=[*scores.values()]).write(folder.task_scores)
        last = [score for score in scores.values() if score.step == steps[-1]]
        log.metrics |= {score.key: score.value for score in last}
    say(some_of([f"{score.name}: {score.metric} {score.value:.4g}" for score in last]), "result")


def _inputs(job: Job) -> list[Path]:
    return [job.folder.evaluation, *evaluation_inputs(job, job.folder.task_scores.exists())]


STEP = Step(run_step, place="host", outputs=[RUN.task_scores], inputs=_inputs)
