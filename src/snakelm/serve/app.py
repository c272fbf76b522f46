"""The HTTP routes. They run in an event loop, beside the thread that steps the engine."""

import asyncio
import itertools
import secrets
import time
from collections.abc import AsyncIterator, Iterable
from functools import partial

import orjson
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from snakelm.serve import limits
from snakelm.serve.answers import Answer, Json, Piece
from snakelm.serve.jobs import check_name, jobs_of
from snakelm.serve.metrics import Metrics
from snakelm.serve.requests import ApiError, Body, ChatBody, CompletionBody, parse
from snakelm.serve.served import Served
from snakelm.serve.worker import Update, Worker

_CLIENT_LEFT = 499  # as nginx logs it

Inbox = asyncio.Queue[Update | ApiError]


class App:
    def __init__(self, served: Served, worker: Worker) -> None:
        self._served, self._worker, self._started = served, worker, int(time.time())
        self._metrics, self._numbers = Metrics(worker.scheduler), itertools.count()
        self._inboxes: dict[int, Inbox] = {}  # by the number of each job that is not finished
        self._watchers: set[asyncio.Task[None]] = set()  # the loop holds them only weakly
        routes = [
            Route("/health", self._health),
            Route("/metrics", self._show_metrics),
            Route("/v1/models", self._list_models),
            Route("/v1/models/{name:path}", self._show_model),
            Route("/v1/completions", partial(self._complete, CompletionBody), methods=["POST"]),
            Route("/v1/chat/completions", partial(self._complete, ChatBody), methods=["POST"]),
        ]
        handlers = dict.fromkeys((ApiError, HTTPException, Exception), _refusal)
        self._routes = Starlette(routes=routes, exception_handlers=handlers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.responses.labels(message["status"]).inc()
            await send(message)

        if scope["path"] == "/health" or self._has_key(HTTPConnection(scope)):
            await self._routes(scope, receive, counting)
        else:
            words = "Give the server's key, as in `Authorization: Bearer KEY`."
            refusal = _json(ApiError(words, None, 401, "invalid_api_key").body, 401)
            refusal.headers["WWW-Authenticate"] = "Bearer"
            await refusal(scope, receive, counting)

    def deliver(self, updates: Iterable[Update]) -> None:
        for update in updates:
            if inbox := self._inboxes.get(update.number):
                inbox.put_nowait(update)
                if update.finish:
                    del self._inboxes[update.number]

    def fail(self) -> None:
        for inbox in self._inboxes.values():
            inbox.put_nowait(ApiError("The server has failed. Its log has the cause.", None, 500))

    def _has_key(self, request: HTTPConnection) -> bool:
        if (key := self._served.options.key) is None:
            return True
        scheme, _, offered = request.headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and secrets.compare_digest(offered.encode(), key.encode())

    async def _health(self, request: Request) -> Response:
        return _json({"status": "ok"})

    async def _show_metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _list_models(self, request: Request) -> Response:
        return _json({"object": "list", "data": [self._model()]})

    async def _show_model(self, request: Request) -> Response:
        check_name(request.path_params["name"], self._served)
        return _json(self._model())

    def _model(self) -> Json:
        own = {"id": self._served.name, "max_model_len": self._served.config.context_length}
        return own | {"object": "model", "created": self._started, "owned_by": "snakelm"}

    async def _complete(self, kind: type[Body], request: Request) -> Response:
        arrived, served = time.perf_counter(), self._served
        body = parse(
            kind, await _content(request, limits.most_body_bytes(served.config.context_length))
        )
        jobs = jobs_of(body, served, self._worker.scheduler.slots.count, self._numbers)
        if len(jobs) > (most := served.settings.batch_size + served.options.queue):
            raise ApiError(f"This server takes {most:,} choices at a time.", "n")
        if len(self._inboxes) + len(jobs) > most:
            raise ApiError("The queue is full. Try again soon.", None, 429, "rate_limit_exceeded")
        answer, inbox = Answer(body, jobs, served), Inbox()
        self._inboxes |= dict.fromkeys(answer.choices, inbox)
        self._worker.orders.put(jobs)
        self._watchers.add(watcher := asyncio.create_task(self._watch(request, answer, inbox)))
        watcher.add_done_callback(self._watchers.discard)
        pieces = self._pieces(answer, inbox, arrived)
        if body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(_events(answer, pieces), 200, headers, "text/event-stream")
        return _json(answer.whole([piece async for piece in pieces]))

    async def _watch(self, request: Request, answer: Answer, inbox: Inbox) -> None:
        """The server reports a disconnection when the client leaves, or else after the response."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        for number in answer.choices:
            self._cancel(number)
        inbox.put_nowait(ApiError("The client has left.", None, _CLIENT_LEFT))
        usage, metrics = answer.usage(), self._metrics
        metrics.prompt_tokens.inc(usage["prompt_tokens"])
        metrics.cached_tokens.inc(usage["prompt_tokens_details"]["cached_tokens"])
        metrics.completion_tokens.inc(usage["completion_tokens"])

    def _cancel(self, number: int) -> None:
        if self._inboxes.pop(number, None):
            self._worker.orders.put(number)

    async def _pieces(self, answer: Answer, inbox: Inbox, arrived: float) -> AsyncIterator[Piece]:
        for echo in answer.echoes():
            yield echo
        has_begun = False
        while not answer.is_finished:
            if isinstance(update := await inbox.get(), ApiError):
                raise update
            if update.tokens and not has_begun:
                has_begun = True
                self._metrics.first_token_seconds.observe(time.perf_counter() - arrived)
            if (choice := answer.choices[update.number]).is_finished:
                continue
            piece = choice.piece(update)
            if piece.finish:  # perhaps at a stop string, of which the engine knows nothing
                self._cancel(update.number)
            if piece.text or piece.scores or piece.finish:
                yield piece


async def _content(request: Request, most: int) -> bytes:
    too_large = ApiError(f"A request may have {most:,} bytes at most.", None, 413)

    async def read() -> bytes:
        content = bytearray()
        async for block in request.stream():
            content += block
            if len(content) > most:
                raise too_large
        return bytes(content)

    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    try:
        return await asyncio.wait_for(read(), limits.BODY_SECONDS)
    except asyncio.TimeoutError:
        raise ApiError(f"The body took over {limits.BODY_SECONDS} seconds.", None, 408) from None
    except ClientDisconnect:
        raise ApiError("The client has left.", None, _CLIENT_LEFT) from None


async def _events(answer: Answer, pieces: AsyncIterator[Piece]) -> AsyncIterator[bytes]:
    def event(values: Json) -> bytes:
        return b"data: " + orjson.dumps(values) + b"\n\n"

    for opening in answer.openings():
        yield event(opening)
    try:
        async for piece in pieces:
            yield event(answer.chunk(piece))
    except ApiError as error:
        yield event(error.body)
        return
    yield b"".join([*map(event, answer.closings()), b"data: [DONE]\n\n"])


def _json(values: Json, status: int = 200) -> Response:
    return Response(orjson.dumps(values), status, media_type="application/json")


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(f"{error.detail}. OpenAI's API is under /v1.", None, error.status_code)
    if not isinstance(error, ApiError):
        error = ApiError("The request has failed. The server's log has the cause.", None, 500)
    return _json(error.body, error.status)
