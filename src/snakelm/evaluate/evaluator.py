"""Log-likelihoods of a model on any layout. Every rank makes each call, and gets all answers."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from snakelm.checkpoint.detect import FoundModel
from snakelm.config import InferenceConfig
from snakelm.infer.engine import Engine
from snakelm.infer.gemm.shapes import Workload
from snakelm.infer.request import prompting_of
from snakelm.infer.scheduler import Scheduler
from snakelm.infer.scoring import Scoring
from snakelm.infer.session import explain_full_memory, load_on_rank
from snakelm.models import architecture_of
from snakelm.models.architecture import Window
from snakelm.parallel.mesh import Mesh

# The tokens of a step, all of whose logits exist at once.
_CPU_CHUNK, _CHUNK = 768, 2048
_ENCODER_CHUNK = 256  # each target token gathers its whole source
_DEALT_TOGETHER = 8  # neighbours, which may share their prompt


class Likelihoods(NamedTuple):
    """Of a window's targets."""

    values: np.ndarray  # each one's log-probability
    is_greedy: np.ndarray  # whether each is the likeliest token, if that was asked


class Evaluator:
    """The data-parallel replicas share the work."""

    def __init__(
        self,
        found: FoundModel,
        settings: InferenceConfig,
        mesh: Mesh,
        tokenizer: Path | None = None,
    ) -> None:
        """Of `settings`, only the layout, the dtype and the quantisation count."""
        config, self.mesh = found.read_config(), mesh
        self.architecture = architecture_of(config)
        companions = found.load_companions(tokenizer)
        self.prompting, self.generation = prompting_of(config, companions), companions.generation
        self._chunk = _CPU_CHUNK if mesh.device.type == "cpu" else _CHUNK
        if config.has_encoder:
            self._chunk = _ENCODER_CHUNK
        self.model = load_on_rank(found, settings, Workload(1, self._chunk, 1), mesh)

    def score(
        self,
        windows: Sequence[Window],
        advance: Callable[[float], None] = lambda _: None,
        finds_greedy: bool = True,
    ) -> list[Likelihoods]:
        """Each has targets, and fits the model. A prompt that several share is fed once.

        After each step, `advance` is told which share of the work that was.
        """
        sizes = [len(window.targets) for window in windows]
        starts = np.cumsum([0, *sizes])
        order = sorted(range(len(windows)), key=lambda number: windows[number])
        replica, replicas = self.mesh.shard("samples")
        together = max(1, min(_DEALT_TOGETHER, len(order) // (_DEALT_TOGETHER * replicas)))
        own = [n for at, n in enumerate(order) if at // together % replicas == replica]
        number_of = {self._search(windows[number], int(finds_greedy)): number for number in own}
        table, total = np.zeros((2, starts[-1])), sum(sizes[number] for number in own)
        # Room for the longest, and for the prefix cache to keep the one before.
        slots = 2 * max((search.slots for search in number_of), default=0) + self._chunk
        engine = Engine(self.model, Scheduler(slots, self._chunk, self._chunk))
        with explain_full_memory("a window", "Lower --window, or raise --tp or --pp."):
            for step in engine.run(list(number_of)):
                for search in (turn.search for turn in step.turns if turn.search.is_over):
                    assert isinstance(search, Scoring)
                    number = number_of.pop(search)
                    rows = [(each.value, each.token in each.top) for each in search.scores]
                    table[:, starts[number] : starts[number + 1]] = np.transpose(rows)
                    search.scores.clear()
                advance(sum(turn.logits for turn in step.turns) / total)
        if replicas > 1:
            summed = torch.from_numpy(table).to(self.mesh.device)
            dist.all_reduce(summed)  # all ranks of a replica have the same
            table = summed.cpu().numpy() / (self.mesh.layout.ranks // replicas)
        return [Likelihoods(table[0, a:b], table[1, a:b] > 0) for a, b in pairwise(starts)]

    def _search(self, window: Window, top: int) -> Scoring:
        return Scoring(self.prompting.prefix_of_text(window.prompt), window.targets, top)
