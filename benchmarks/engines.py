"""What decoding.py asks of an engine, and snakelm, transformers and CTranslate2 as such."""

import json
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

from snakelm.config import InferenceConfig, ParallelConfig
from snakelm.infer.decoding import Decoder
from snakelm.infer.rank import _load
from snakelm.infer.request import make_request
from snakelm.parallel.mesh import open_mesh

SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}  # as llama.cpp does by default

Rows = list[list[int]]
Watch = Callable[[int], object]  # is told the tokens so far, once every prompt has one


class Job(NamedTuple):
    prompts: Rows
    new_tokens: int  # all of which are generated, past any end token
    greedy: bool = True
    speculate: bool = False


class Engine(ABC):
    """It is made from a model's folder, a scratch folder, its weights' type and its main job."""

    title: str
    weight_bytes: float | None = None  # that a step of decoding reads
    cache_bytes = 0.0  # that it reads of the KV cache, on average

    @abstractmethod
    def complete(self, job: Job, watch: Watch) -> Rows: ...

    @abstractmethod
    def losses(self, window: list[int]) -> list[float]:
        """Of each token but the first, given those before it."""


def losses_of(logits: torch.Tensor, window: list[int]) -> list[float]:
    return F.cross_entropy(logits.float(), torch.tensor(window[1:]), reduction="none").tolist()


class Snakelm(Engine):
    title = "snakelm"

    def __init__(self, model: Path, scratch: Path, weights: str, job: Job) -> None:
        dtype, quantize = ("fp32", weights) if weights.startswith("int") else (weights, None)
        self._precision = {"dtype": dtype, "quantize": quantize}
        self._request = make_request(model, self._settings(job), job.prompts)
        self._request.processors.prompting.end_ids.clear()
        self._open = ExitStack()
        mesh = self._open.enter_context(open_mesh(ParallelConfig(), "cpu"))
        self._model = _load(self._request, None, mesh)
        self._decoders: dict[str, Decoder] = {}

    def _settings(self, job: Job) -> InferenceConfig:
        return InferenceConfig(
            max_new_tokens=job.new_tokens,
            batch_size=len(job.prompts),
            **self._precision,
            **{"greedy": True} if job.greedy else SAMPLING,
            **{"speculate": True} if job.speculate else {},
        )

    def complete(self, job: Job, watch: Watch) -> Rows:
        settings = self._settings(job)
        if (key := settings.model_dump_json()) not in self._decoders:
            self._decoders[key] = Decoder(self._model, settings, self._request.processors)
        decoder = self._decoders[key]
        rows = decoder.complete(
            job.prompts, lambda rows, _: all(rows) and watch(sum(map(len, rows)))
        )
        if (timing := decoder.timing).steps:
            self.weight_bytes = timing.weight_bytes / timing.steps
            self.cache_bytes = timing.cache_bytes / timing.steps
        return rows

    @torch.no_grad()
    def losses(self, window: list[int]) -> list[float]:
        stage = self._model.stage
        return losses_of(stage.logits(stage(torch.tensor([window[:-1]])))[0], window)


class Transformers(Engine):
    title = "transformers"

    def __init__(self, model: Path, scratch: Path, weights: str, job: Job, **options: str) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._model = transformers.AutoModelForCausalLM.from_pretrained(
            model, dtype=torch.float32, **options
        )
        self._model.generation_config.eos_token_id = None

    def complete(self, job: Job, watch: Watch) -> Rows:
        ids = torch.tensor(job.prompts)

        def tell(lines: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            watch(lines.numel() - ids.numel() + len(ids))
            return scores

        lines = self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=not job.greedy,
            max_new_tokens=job.new_tokens,
            logits_processor=[tell],
            **{} if job.greedy else SAMPLING,
        )
        return lines[:, ids.size(1) :].tolist()

    @torch.no_grad()
    def losses(self, window: list[int]) -> list[float]:
        return losses_of(self._model(torch.tensor([window[:-1]])).logits[0], window)


class CTranslate2(Engine):
    title = "CTranslate2"

    def __init__(self, model: Path, scratch: Path, weights: str, job: Job) -> None:
        import ctranslate2

        if not (folder := scratch / "ctranslate2").exists():
            converter = [sys.executable, "-m", "ctranslate2.converters.transformers"]
            command = [*converter, "--model", model, "--output_dir", folder]
            if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                sys.exit(done.stderr)
        compute_type = {"fp32": "float32", "int8": "int8"}[weights]
        self._generator = ctranslate2.Generator(
            str(folder), compute_type=compute_type, intra_threads=torch.get_num_threads()
        )
        self._vocabulary = json.loads((folder / "vocabulary.json").read_bytes())

    def _spelt(self, rows: Rows) -> list[list[str]]:
        return [[self._vocabulary[token] for token in row] for row in rows]

    def complete(self, job: Job, watch: Watch) -> Rows:
        sampling = {f"sampling_{k.replace('_', '')}": value for k, value in SAMPLING.items()}
        counts = iter(range(1, sys.maxsize))
        results = self._generator.generate_batch(
            self._spelt(job.prompts),
            max_length=job.new_tokens,
            end_token=[],
            include_prompt_in_result=False,
            callback=lambda _: bool(watch(next(counts))),
            **{} if job.greedy else sampling,
        )
        return [result.sequences_ids[0] for result in results]

    def losses(self, window: list[int]) -> list[float]:
        (scored,) = self._generator.score_batch(self._spelt([window]))
        return [-score for score in scored.log_probs]
