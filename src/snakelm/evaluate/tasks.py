"""Tasks of lm-evaluation-harness, and their files. Imports neither the harness nor torch.

The harness runs only on the host that has the network and the extra. A compute node needs neither:

1. `Task.check` refuses a mistake before any job.
2. On the host, `harness.prepare_task` fetches the data and writes the harness's requests.
3. On the ranks, `harness_answers.answer_task` reads those, and nothing else, and gives `Answers`.
4. On the host again, and with no network, `harness.score_task` has the harness score the answers.

The first two and the last run in the host's own Python, never in a runtime's image.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import orjson

from snakelm.core.errors import UserError
from snakelm.core.files import sha256_of_each
from snakelm.core.records import Record
from snakelm.data.store import stamp
from snakelm.evaluate.harness_index import HARNESS_VERSION, is_file_name, own_files, resolve

TASKS_FOLDER = "tasks"  # in the data store
TASK_FILE, REQUESTS_FILE, TEXTS_FILE = "task.json", "requests.jsonl", "texts.jsonl"
# Requests serve any model, so a chat is kept as JSON between two of these, for its template.
CHAT_MARK = "\0"
_VERSION = 1  # raise it when the same task would give other files


@dataclass(frozen=True)
class Task:
    """A task, group or tag of the harness, or a YAML file, and how it is put to the model."""

    name: str
    shots: int | None = None  # examples in each prompt. None leaves it to the task
    limit: int | None = None  # only so many examples of each task, from the first
    chat: bool = False  # through the model's chat template

    def check(self) -> None:
        """Refuse a missing extra, an unknown task or a bad file. It needs no network.

        The first call for a name lists the harness's tasks, in seconds. Later ones, in any
        process, take milliseconds.
        """
        resolve(self.name)

    def files(self) -> list[Path]:
        """The user's own that it reads. This and the keys need no extra."""
        return own_files(self.name)

    def key(self) -> str:
        """It changes with whatever changes the requests or their scoring, but not the model."""
        return self._key(self.shots, self.limit, self.chat)

    def data_key(self) -> str:
        """The same for any `shots`, `limit` and `chat`."""
        return self._key()

    def folder(self, store: Path) -> Path:
        """Where it is prepared. TASK_FILE appears there last, and other files are left alone."""
        return store / TASKS_FOLDER / self.key()

    def _key(self, *options: object) -> str:
        files, name = self.files(), self.name
        if is_file_name(name):
            name = Path(name).stem
        # By content, so that touching a definition reruns nothing. Data may be too large for that.
        code = [path for path in files if path.suffix in (".yaml", ".yml", ".py")]
        data = [stamp(path) for path in files if path not in code]
        settings = [_VERSION, HARNESS_VERSION, name, sha256_of_each(code), data, *options]
        digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()
        return f"{re.sub(r'[^A-Za-z0-9]+', '-', name)[:40].strip('-') or 'task'}-{digest[:12]}"


class Request(NamedTuple):
    kind: Literal["loglikelihood", "loglikelihood_rolling", "generate_until"]
    # A context and its continuation; a text; or a prompt and keys of the `inference` section.
    arguments: list[Any]


Answer = tuple[float, bool] | float | str  # in the order of those kinds


class PreparedTask(Record):
    REMEDY = "Delete it, and the task is prepared again."

    name: str
    chat: bool
    examples: int
    requests: int
    digest: str  # of the requests


class Answers(Record):
    """One model's, to each request of a prepared task."""

    digest: str  # of those requests
    answers: list[Answer]


def read_requests(folder: Path) -> tuple[PreparedTask, list[Request]]:
    prepared = PreparedTask.read(folder / TASK_FILE)
    content = (folder / REQUESTS_FILE).read_bytes()
    if hashlib.sha256(content).hexdigest() != prepared.digest:
        raise UserError(f"{folder / REQUESTS_FILE} is damaged. Delete {folder}, and run again.")
    return prepared, [Request(*orjson.loads(line)) for line in content.splitlines()]


def task_texts(folder: Path) -> Iterator[str]:
    """Each evaluated document of a prepared task: its question and right answer, without shots.

    To decontaminate, prepare `Task(name)`. That has them all, and keeps its key when the run's
    `shots`, `limit` or `chat` change.
    """
    with (folder / TEXTS_FILE).open("rb") as lines:
        yield from map(orjson.loads, lines)
