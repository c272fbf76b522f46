"""A chat, turn by turn, on each rank."""

import io
import os
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from snakelm.core.console import say, warn
from snakelm.hardware.gemm_profile import GemmProfile
from snakelm.infer.chat import Chatting
from snakelm.infer.generated import GeneratedText
from snakelm.infer.prompts import Prompt
from snakelm.infer.rank import as_text, open_decoder
from snakelm.infer.request import Request
from snakelm.infer.streaming import Streamer
from snakelm.parallel.mesh import Mesh
from snakelm.tokenizers.chat import Message

_HEARTBEAT_SECONDS = 5  # so that the other ranks do not time out while the user thinks


def converse_on_rank(
    request: Request,
    lines: Connection,
    stream: Callable[[str], None],
    profile: GemmProfile | None,
    device: str,
) -> list[GeneratedText]:
    """The first rank reads `lines`. All keep the same history, and so make the same prompts."""
    chatting, turns = request.processors.prompting, []
    assert isinstance(chatting, Chatting)
    history: list[Message] = []
    with open_decoder(request, profile, device, Path()) as (mesh, model, _, decoder):
        speaks = mesh.rank == 0
        at_terminal = speaks and os.isatty(lines.fileno())
        if at_terminal:
            say("Type a message on each line. Ctrl-D ends the chat.")
        # An answer keeps room for all that it may write, up to half of the context.
        room = model.positions - min(request.settings.max_new_tokens, model.positions // 2)
        while line := _next_line(lines, mesh, at_terminal):
            if not (text := line.rstrip("\r\n")).strip():
                continue
            kept = history
            while len(ids := chatting.encode(text, kept)) > room and kept:
                kept = kept[2:]
            if len(ids) >= model.positions:
                if speaks:
                    warn(f"this takes {len(ids):,} of {model.positions:,} positions. Say less.")
                continue
            if speaks and (forgotten := (len(history) - len(kept)) // 2):
                warn(
                    f"the context is full, so the model forgets the oldest {forgotten} exchange(s)"
                )
            streamer = Streamer([ids], chatting, stream) if speaks else None
            (answer,) = decoder.complete([ids], streamer, resumes=True)
            if speaks:
                stream("\n")
            turns.append(as_text(Prompt(text, ids), answer, chatting))
            history = [*kept, Message("user", text), Message("assistant", turns[-1].completion)]
    return turns


def _next_line(lines: Connection, mesh: Mesh, at_terminal: bool) -> str:
    """On every rank. Empty at the end of the input."""
    if at_terminal:
        print("> ", end="", file=sys.stderr, flush=True)
    while not mesh.sum([mesh.rank == 0 and lines.poll(_HEARTBEAT_SECONDS)])[0]:
        pass
    # Unbuffered, or `poll` would miss the lines that were read ahead.
    line = io.FileIO(lines.fileno(), closefd=False).readline() if mesh.rank == 0 else b""
    return mesh.broadcast(line).decode("utf-8-sig", "replace")
