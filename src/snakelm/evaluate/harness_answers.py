"""Answering a prepared task on the ranks, as the harness's Hugging Face back end would.

It imports neither the harness nor `datasets`, and reads only the task's folder.
"""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from snakelm.config import InferenceConfig
from snakelm.core.console import warn
from snakelm.core.errors import UserError
from snakelm.evaluate.evaluator import Evaluator
from snakelm.evaluate.tasks import CHAT_MARK, Answer, Answers, PreparedTask, Request, read_requests
from snakelm.infer.decoding import Decoder
from snakelm.infer.processors import LogitsProcessors
from snakelm.infer.request import with_model_defaults
from snakelm.infer.session import explain_full_memory
from snakelm.models.architecture import Window
from snakelm.tokenizers.chat import ChatFormat
from snakelm.tokenizers.chat_template import ChatTemplate, TemplateProblem
from snakelm.tokenizers.tokenizer import Tokenizer

Advance = Callable[[float], None]


def answer_task(evaluator: Evaluator, folder: Path, advance: Advance = lambda _: None) -> Answers:
    """Every rank calls it, and gets the same. `advance` is told each share of the work done."""
    prepared, requests = read_requests(folder)
    answering = _Answering(evaluator, prepared)
    answers = answering.answer(requests, advance)
    if answering.truncated and evaluator.mesh.rank == 0:
        warn(
            f"{answering.truncated:,} of the {len(requests):,} prompts of {prepared.name} lose "
            f"their beginning, to fit the model's {evaluator.model.positions:,} positions"
        )
    return Answers(digest=prepared.digest, answers=answers)


class _Answering:
    def __init__(self, evaluator: Evaluator, task: PreparedTask) -> None:
        self._evaluator, self._name, self.truncated = evaluator, task.name, 0
        prompting = evaluator.prompting
        if (tokenizer := prompting.tokenizer) is None:
            raise UserError("a task needs a tokenizer, and the model has none. Give --tokenizer.")
        self._tokenizer = tokenizer
        named = tokenizer.named_tokens() if isinstance(tokenizer, Tokenizer) else {}
        start = tokenizer.vocabulary().get(named["bos_token"]) if "bos_token" in named else None
        self._start = tokenizer.end_id if start is None else start
        self._start_name = tokenizer.spell([self._start])
        self._hidden = tokenizer.special_ids() | prompting.silent_ids
        self._stop_words = [tokenizer.spell([tokenizer.end_id])] if tokenizer.has_end else []
        self._template: ChatTemplate | None = None
        if task.chat:
            if not (isinstance(tokenizer, Tokenizer) and tokenizer.chat_template):
                raise UserError(f"the model has no chat template. Evaluate {task.name} without it.")
            self._template = ChatTemplate(tokenizer.chat_template, named)
            self._stop_words += filter(None, [ChatFormat(tokenizer).end_token])
        prefix = prompting.prefix(prompting.prepare([self._start]))
        self._has_encoder = bool(prefix.source)
        self._length = evaluator.model.positions - (len(prefix.ids) - 1)  # less a family's markers

    def answer(self, requests: Sequence[Request], advance: Advance) -> list[Answer]:
        encode = cache(self._encode)  # each choice has the context again
        windows: dict[int, list[Window]] = {}
        prompts: dict[str, dict[int, list[int]]] = {}  # by their settings
        for number, (kind, (text, *rest)) in enumerate(requests):
            if kind == "loglikelihood_rolling":
                windows[number] = self._rolling(self._encode(text))
            elif kind == "loglikelihood":
                windows[number] = self._fitted(self._pair(self._rendered(text), rest[0], encode))
            else:
                prompt = self._prompt(self._rendered(text), rest[0]["max_new_tokens"])
                prompts.setdefault(json.dumps(rest[0]), {})[number] = prompt

        answers: dict[int, Answer] = {}
        every = [window for own in windows.values() for window in own]
        share = len(windows) / len(requests)
        scored = iter(self._evaluator.score(every, lambda p: advance(p * share)) if every else ())
        for number, own in windows.items():
            parts = list(islice(scored, len(own)))
            total = float(sum(part.values.sum() for part in parts))
            is_greedy = all(part.is_greedy.all() for part in parts)
            is_pair = requests[number].kind == "loglikelihood"
            answers[number] = (total, is_greedy) if is_pair else total
        for keys, alike in prompts.items():
            texts = self._generate(
                list(alike.values()), json.loads(keys), lambda done: advance(done / len(requests))
            )
            answers.update(zip(alike, texts, strict=True))
        return [answers[number] for number in range(len(requests))]

    def _rendered(self, text: str) -> str:
        """With each chat in it put through the model's template."""
        if self._template is None:
            return text
        parts = text.split(CHAT_MARK)
        parts[1::2] = [self._chat(*json.loads(chat)) for chat in parts[1::2]]
        return "".join(parts)

    def _chat(self, messages: list[dict[str, str]], opens_turn: bool) -> str:
        assert self._template is not None
        try:
            text = self._template.render(messages, opens_turn)
        except TemplateProblem as problem:
            if (others := [each for each in messages if each["role"] != "system"]) != messages:
                return self._chat(others, opens_turn)
            raise UserError(f"the model's chat template {problem} on {self._name}.") from None
        if opens_turn:
            return text
        begun = messages[-1]["content"]  # which the model goes on with. A template may trim it
        begun = begun if begun.lstrip() in text else begun.rstrip()
        return text[: text.rfind(begun.lstrip()) + len(begun.lstrip())]

    def _encode(self, text: str) -> list[int]:
        before, after = self._tokenizer.template
        ids = self._tokenizer.encode(text)
        return ids if text.startswith(self._start_name) else [*before, *ids, *after]

    def _pair(self, context: str, continuation: str, encode: Callable[[str], list[int]]) -> Window:
        if not context:
            ids = self._tokenizer.encode(continuation)
            return Window([self._start], ids[1:] if ids[:1] == [self._start] else ids)
        kept = context.rstrip()  # a space belongs to the word after it
        prompt, continuation = encode(kept), context[len(kept) :] + continuation
        targets = [] if self._has_encoder else self._encode(kept + continuation)[len(prompt) :]
        # Also where the context's last token swallows it whole, on which the harness fails.
        return Window(prompt or [self._start], targets or self._tokenizer.encode(continuation))

    def _fitted(self, window: Window) -> list[Window]:
        prompt, targets = window
        if len(targets) > self._length:
            raise UserError(
                f"an answer in {self._name} has {len(targets):,} tokens, and the model takes "
                f"{self._length:,}. Choose another task."
            )
        room = self._length if self._has_encoder else self._length + 1 - len(targets)
        self.truncated += len(prompt) > room
        return [Window(prompt[-room:], targets)] if targets else []

    def _rolling(self, ids: list[int]) -> list[Window]:
        """Each token once. The last window reaches back as far as the others are long."""
        line, length = [self._start, *ids], self._length
        bounds = ((at, min(at + length, len(line))) for at in range(1, len(line), length))
        return [Window(line[max(0, b - length - 1) : a], line[a:b]) for a, b in bounds]

    def _prompt(self, text: str, new_tokens: int) -> list[int]:
        room = self._length if self._has_encoder else self._length - new_tokens
        if room < 1:
            raise UserError(
                f"{self._name} asks for {new_tokens:,} new tokens, and the model takes "
                f"{self._length:,} with the prompt. Name a copy of the task's YAML file with a "
                "lower max_gen_toks."
            )
        ids = self._encode(text) or [self._start]
        self.truncated += len(ids) > room
        return self._evaluator.prompting.prepare(ids[-room:])

    def _generate(
        self, prompts: list[list[int]], keys: dict[str, Any], advance: Advance
    ) -> list[str]:
        """A prompt that is repeated gets other samples, the same on any layout."""
        evaluator, mesh = self._evaluator, self._evaluator.mesh
        stop_words = [*keys["stop_words"], *filter(None, self._stop_words)]
        settings = InferenceConfig.model_validate(keys | {"stop_words": stop_words})
        if evaluator.generation:
            settings = with_model_defaults(settings, evaluator.generation)
        processors = LogitsProcessors.of(settings, evaluator.prompting, evaluator.generation)
        counts = Counter(map(tuple, prompts))
        samples = 1 if settings.greedy or settings.beams > 1 else max(counts.values())
        distinct, (replica, replicas) = sorted(counts), mesh.shard("samples")
        own = [list(prompt) for prompt in distinct[replica::replicas] for _ in range(samples)]
        done = 0

        def watch(_: object, finished: Sequence[bool]) -> None:
            nonlocal done
            before, done = done, sum(finished)
            advance((done - before) * len(prompts) / len(own))

        table = torch.full((len(distinct), samples, settings.max_new_tokens), -1)
        with explain_full_memory("the task's prompts", "Use fewer shots, or raise --tp or --pp."):
            settings = settings.model_copy(update={"samples": samples})
            completions = Decoder(evaluator.model, settings, processors).complete(own, watch)
        for row, ids in enumerate(completions):
            table[replica::replicas][row // samples, row % samples, : len(ids)] = torch.tensor(ids)
        if replicas > 1:
            table = table.to(mesh.device)
            dist.all_reduce(table, dist.ReduceOp.MAX)
        drawn = dict(zip(distinct, map(cycle, table.tolist()), strict=True))
        return [self._text(next(drawn[tuple(prompt)]), stop_words) for prompt in prompts]

    def _text(self, ids: list[int], stop_words: Sequence[str]) -> str:
        known = range(self._tokenizer.vocab_size)
        text = self._tokenizer.decode(t for t in ids if t in known and t not in self._hidden)
        for word in stop_words:
            text = text.partition(word)[0]
        return text
