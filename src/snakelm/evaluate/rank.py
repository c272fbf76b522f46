"""What each rank of an evaluation does."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from snakelm.core.bars import progress_bar, short_duration
from snakelm.core.errors import UserError
from snakelm.evaluate.evaluator import Evaluator
from snakelm.evaluate.harness_answers import answer_task
from snakelm.evaluate.loss import score_text
from snakelm.evaluate.request import Candidate, Request
from snakelm.evaluate.scores import Evaluation
from snakelm.evaluate.windows import WindowedText
from snakelm.hardware.device import device_name
from snakelm.infer.session import open_ranks, precision_on
from snakelm.parallel.mesh import Mesh


def evaluate_on_rank(request: Request, device: str, shared_folder: Path) -> list[Evaluation]:
    evaluations: list[Evaluation] = []
    with open_ranks(request.settings, device, shared_folder, request.replicas) as mesh:
        for candidate in request.candidates:
            if evaluations:
                gc.collect()  # the weights of the one before
            try:
                evaluations.append(_evaluate(candidate, request, mesh))
            except UserError as error:
                if len(request.candidates) == 1:
                    raise
                raise UserError(f"{candidate.name}: {error}") from None
    return evaluations


def _evaluate(candidate: Candidate, request: Request, mesh: Mesh) -> Evaluation:
    started, settings, texts, answers = time.perf_counter(), request.settings, {}, {}
    evaluator = Evaluator(candidate.found, settings, mesh, request.tokenizer)
    for name, text in candidate.texts.items():
        windowed = WindowedText(text, evaluator.architecture, evaluator.prompting, candidate.window)
        with _progress(name, mesh, candidate.tokens[name]) as advance:
            texts[name] = score_text(evaluator, windowed, advance)
    for name, folder in request.tasks.items():
        with _progress(name, mesh) as advance:
            answers[name] = answer_task(evaluator, folder, advance)
    return Evaluation(
        model=candidate.name,
        texts=texts,
        answers=answers,
        dtype=precision_on(mesh, settings),
        quantize=evaluator.model.quantize,
        device_name=device_name(mesh.device),
        tensor=settings.tensor,
        pipeline=settings.pipeline,
        replicas=request.replicas,
        seconds=time.perf_counter() - started,
    )


@contextmanager
def _progress(name: str, mesh: Mesh, tokens: int = 0) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes some of the `tokens`, or else a share of the work."""
    if mesh.rank > 0:
        yield lambda _: None
        return
    started, done, total = time.perf_counter(), 0.0, tokens or 1

    def caption() -> str:
        rate = done / (time.perf_counter() - started)
        left = f"  ETA {short_duration(max(total - done, 0) / rate)}" if rate else ""
        amount = f"  {done:,.0f} of {tokens:,} tokens  {rate:,.0f}/s" if tokens else ""
        return f"{name}{amount}{left}"

    def advance(more: float) -> None:
        nonlocal done
        done += more
        update(done / total, caption)

    with progress_bar("Scoring") as update:
        yield advance
