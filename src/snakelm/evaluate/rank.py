"""What each rank of an evaluation does."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from snakelm.core.bars import progress_bar, short_duration
from snakelm.core.errors import UserError
from snakelm.evaluate.evaluator import Evaluator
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
    started, settings, texts = time.perf_counter(), request.settings, {}
    evaluator = Evaluator(candidate.found, settings, mesh, request.tokenizer)
    for name, text in candidate.texts.items():
        windowed = WindowedText(
            text, evaluator.architecture, evaluator.prompting, candidate.window, request.max_tokens
        )
        with _token_progress(name, candidate.tokens[name], mesh) as advance:
            texts[name] = score_text(evaluator, windowed, advance)
    return Evaluation(
        model=candidate.name,
        texts=texts,
        tasks=request.tasks.score(evaluator, candidate.window) if request.tasks else [],
        dtype=precision_on(mesh, settings),
        quantize=evaluator.model.quantize,
        device_name=device_name(mesh.device),
        tensor=settings.tensor,
        pipeline=settings.pipeline,
        replicas=request.replicas,
        seconds=time.perf_counter() - started,
    )


@contextmanager
def _token_progress(name: str, total: int, mesh: Mesh) -> Iterator[Callable[[float], None]]:
    if mesh.rank > 0:
        yield lambda _: None
        return
    started, done = time.perf_counter(), 0.0

    def caption() -> str:
        rate = done / (time.perf_counter() - started)
        left = f"  ETA {short_duration(max(total - done, 0) / rate)}" if rate else ""
        return f"{name}  {done:,.0f} of {total:,} tokens  {rate:,.0f}/s{left}"

    def advance(tokens: float) -> None:
        nonlocal done
        done += tokens
        update(done / total, caption)

    with progress_bar("Scoring") as update:
        yield advance
