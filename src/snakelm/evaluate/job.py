"""The Python interface. This process needs no torch until it is, or starts, a rank."""

import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from snakelm.checkpoint.detect import FoundModel, find_model
from snakelm.config import InferenceConfig
from snakelm.core.errors import UserError
from snakelm.core.ranks import current_rank
from snakelm.evaluate.request import Candidate, Request
from snakelm.evaluate.scores import Evaluation
from snakelm.evaluate.texts import FileText, Text, TokenText, tokenised
from snakelm.evaluate.windows import WindowedText
from snakelm.infer.request import check_layout, prompting_of
from snakelm.launch.torchrun import run_on_ranks
from snakelm.models import architecture_of
from snakelm.tokenizers.tokenizer import AnyTokenizer

_PRELOAD = ("snakelm.evaluate.rank", "snakelm.parallel.tensor")
SHORTEST_WINDOW = 3  # a token and two markers

_Tokenised = dict[tuple[object, ...], TokenText]  # by name and tokenizer


def evaluate(
    models: Sequence[str | Path | FoundModel],
    texts: Mapping[str, Text],
    tasks: Mapping[str, Path] = {},
    settings: InferenceConfig | None = None,
    *,
    replicas: int | None = None,
    window: int | None = None,
    tokenizer: Path | None = None,
    heads: int | None = None,
    device: str = "auto",
    shared_folder: Path = Path(),
) -> list[Evaluation]:
    """Score each of `models` in turn, on one set of ranks. They are what `find_model` takes.

    Of `settings`, only the layout, the dtype and the quantisation count. `replicas` of that layout
    share the work: by default one, or as many as a launcher has started. `window`, for the texts,
    is by default a model's trained length.

    `tasks` are folders from `harness.prepare_task`. `harness.score_task` scores their answers.
    """
    settings = settings or InferenceConfig()
    replicas = replicas or max(1, current_rank().count // settings.ranks)
    with tempfile.TemporaryDirectory(prefix="snakelm-texts-") as scratch:
        made: _Tokenised = {}
        candidates = []
        for model in models:
            found = _checked_model(model, settings, window, heads)
            config, companions = found.read_config(), found.load_companions(tokenizer)
            if not companions.tokenizer and (tasks or FileText in map(type, texts.values())):
                raise UserError(f"{found.folder} has no tokenizer. Name one with --tokenizer.")
            ready = _as_tokens(texts, companions.tokenizer, Path(scratch), made)
            length = window or config.seq_length
            reader = architecture_of(config), prompting_of(config, companions), length
            counts = {name: _count(name, WindowedText(ready[name], *reader)) for name in ready}
            name = found.folder if isinstance(model, FoundModel) else model
            candidates.append(Candidate(str(name), found, length, ready, counts))
        request = Request(candidates, dict(tasks), settings, replicas, tokenizer)
        on_rank = partial(_on_rank, request, device, shared_folder)
        return run_on_ranks(on_rank, replicas * settings.ranks, _PRELOAD)


def _checked_model(
    model: str | Path | FoundModel, settings: InferenceConfig, window: int | None, heads: int | None
) -> FoundModel:
    found = model if isinstance(model, FoundModel) else find_model(model, {"heads": heads})
    config = found.read_config()
    check_layout(found, config, settings, heads)
    if window is not None and window < SHORTEST_WINDOW:
        raise UserError(f"a window of {window} is too short. Give {SHORTEST_WINDOW} or more.")
    if window and window > config.context_length and not config.has_encoder:
        raise UserError(
            f"a window of {window:,} tokens is longer than the {config.context_length:,} "
            f"positions of {found.folder}. Lower it, or leave it out."
        )
    return found


def _as_tokens(
    texts: Mapping[str, Text],
    tokenizer: AnyTokenizer | None,
    folder: Path,
    made: _Tokenised,
) -> dict[str, TokenText]:
    """Models with the same tokenizer share what has been `made`."""
    ready = {}
    for name, text in texts.items():
        if isinstance(text, FileText):
            assert tokenizer is not None
            if (key := (name, *tokenizer.contents().values())) not in made:
                made[key] = tokenised(text, tokenizer, folder / str(len(made)))
            text = made[key]
        ready[name] = text
    return ready


def _count(name: str, text: WindowedText) -> int:
    """Reading it all also finds damage, and ids that the model lacks."""
    if count := sum(len(window.targets) for document in text for window in document.windows):
        return count
    raise UserError(f"{name} is too short: it has no token to score. Give a longer text.")


def _on_rank(*arguments: Any) -> list[Evaluation]:
    from snakelm.evaluate.rank import evaluate_on_rank

    return evaluate_on_rank(*arguments)
