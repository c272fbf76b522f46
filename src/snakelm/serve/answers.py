"""From the engine's updates to OpenAI's responses, whole or in chunks."""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from snakelm.infer.scoring import LogProbability
from snakelm.serve.requests import ApiError, Body, CompletionBody
from snakelm.serve.served import Served
from snakelm.serve.text import Detokenizer, Stops, token_text
from snakelm.serve.worker import Finish, Job, Update

Json = dict[str, Any]
_IMPOSSIBLE = -9999.0  # JSON has no infinity


class Piece(NamedTuple):
    """Of a choice."""

    choice: int  # its index
    text: str
    scores: Sequence[LogProbability | int] = ()  # a prompt's first token has only its id
    finish: Finish | None = None


class _Choice:
    def __init__(self, index: int, job: Job, body: Body, served: Served) -> None:
        self.index, self.job = index, job
        self.prompting = served.processors(job.is_chat, job.ignores_end).prompting
        self.tokens = self.cached = self.offset = 0
        self.is_finished = False
        self._text, self._stops = Detokenizer(self.prompting, job.prompt), Stops(body.stop)

    def piece(self, update: Update) -> Piece:
        """Tokens that come after a stop string do not count."""
        if update.finish == "error":
            raise ApiError(
                "The model's logits are not finite. Serve it in bf16 or fp32.", None, 500
            )
        if update.tokens and not self.tokens:
            self.cached = min(update.cached, len(self.job.prompt))
        text, before = "", self.tokens
        for token in update.tokens:
            if not self._stops.is_met:
                text += self._stops.add(self._text.add(token))
                self.tokens += 1
        if update.finish and not self._stops.is_met:
            text += self._stops.add(self._text.finish(), is_final=True)
        finish = "stop" if self._stops.is_met else update.finish
        self.is_finished = finish is not None
        scores = update.scores[: self.tokens - before] if update.tokens else update.scores
        return Piece(self.index, text, scores, finish)


class Answer:
    """A whole response is made of the same pieces as a stream, so their texts are equal."""

    def __init__(self, body: Body, jobs: Sequence[Job], served: Served) -> None:
        self._body = body
        self.choices = {job.number: _Choice(n, job, body, served) for n, job in enumerate(jobs)}
        self._by_index = list(self.choices.values())
        self._head = {
            "id": f"{'chatcmpl' if body.is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": served.name,
        }

    @property
    def is_finished(self) -> bool:
        return all(choice.is_finished for choice in self._by_index)

    def echoes(self) -> Iterator[Piece]:
        body = self._body
        if not (isinstance(body, CompletionBody) and body.echo):
            return
        for choice in self._by_index:
            given, job = body.prompt[choice.index // body.n], choice.job
            text = given if isinstance(given, str) else choice.prompting.decode(given)
            yield Piece(choice.index, text, job.prompt[:1] if job.scores_prompt else ())

    def usage(self) -> Json:
        firsts = self._by_index[:: self._body.n]
        prompt = sum(len(choice.job.prompt) for choice in firsts)
        completion = sum(choice.tokens for choice in self._by_index)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cached for choice in firsts)},
        }

    def whole(self, pieces: Sequence[Piece]) -> Json:
        parts: list[list[Piece]] = [[] for _ in self._by_index]
        for piece in pieces:
            parts[piece.choice].append(piece)
        choices = []
        for index, own in enumerate(parts):
            text, scores = "".join(p.text for p in own), [s for p in own for s in p.scores]
            choice = self._choice(Piece(index, text, scores, own[-1].finish))
            message = {"message": {"role": "assistant", "content": text}}
            choices.append(choice | (message if self._body.is_chat else {"text": text}))
        kind = "chat.completion" if self._body.is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": self.usage()}

    def openings(self) -> Iterator[Json]:
        """A chat's stream begins with each choice's role."""
        for choice in self._by_index if self._body.is_chat else ():
            delta = {"role": "assistant", "content": ""}
            yield self._chunk([{"index": choice.index, "delta": delta, "finish_reason": None}])

    def chunk(self, piece: Piece) -> Json:
        delta = {"delta": {"content": piece.text} if piece.text else {}}
        own = delta if self._body.is_chat else {"text": piece.text}
        return self._chunk([self._choice(piece) | own])

    def closings(self) -> Iterator[Json]:
        if self._body.stream_options.include_usage:
            yield self._chunk([]) | {"usage": self.usage()}

    def _chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._body.is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices}

    def _choice(self, piece: Piece) -> Json:
        logprobs, choice = None, self._by_index[piece.choice]
        if self._body.top is not None:
            describe = _chat_logprobs if self._body.is_chat else _completion_logprobs
            logprobs = describe(choice, piece.scores)
        return {"index": piece.choice, "logprobs": logprobs, "finish_reason": piece.finish}


def _completion_logprobs(choice: _Choice, scores: Sequence[LogProbability | int]) -> Json:
    columns: Json = {
        name: [] for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    }
    for score in scores:
        token, value, top = score if isinstance(score, tuple) else (score, None, None)
        by_text: dict[str, float] | None = None
        if top is not None and value is not None:
            # The halves of characters all read alike, and the likeliest of them stands for all.
            worst_first = sorted((top | {token: value}).items(), key=lambda pair: pair[1])
            by_text = {token_text(choice.prompting, k): max(v, _IMPOSSIBLE) for k, v in worst_first}
            by_text = dict(sorted(by_text.items(), key=lambda pair: -pair[1]))
        text = token_text(choice.prompting, token)
        for column, entry in zip(
            columns.values(), (text, value, by_text, choice.offset), strict=True
        ):
            column.append(entry)
        choice.offset += len(text)
    return columns


def _chat_logprobs(choice: _Choice, scores: Sequence[LogProbability | int]) -> Json:
    def entry(token: int, value: float) -> Json:
        text = token_text(choice.prompting, token)
        whole = None if "\ufffd" in text else list(text.encode())
        return {"token": text, "logprob": max(value, _IMPOSSIBLE), "bytes": whole}

    return {
        "content": [
            entry(s.token, s.value) | {"top_logprobs": [entry(*each) for each in s.top.items()]}
            for s in scores
            if isinstance(s, LogProbability)
        ]
    }
