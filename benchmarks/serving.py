"""`snakelm serve` with 16 clients, beside llama.cpp's server and our own offline batch.

python benchmarks/serving.py [--weights fp32 int8] [--llama-server FILE] [--rounds 3] [--small]
"""

import itertools
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple

import harness
import numpy as np
import orjson
from harness import Contender, Turns, judged
from quantization import demo_corpus, windows_of

from snakelm.checkpoint.convert import convert
from snakelm.checkpoint.detect import find_model
from snakelm.config import InferenceConfig
from snakelm.data.store import DataStore
from snakelm.infer.decoding import Decoder, Timing
from snakelm.infer.engine import Engine
from snakelm.infer.gemm.shapes import Workload
from snakelm.infer.sampling import Sampling
from snakelm.infer.scheduler import Scheduler
from snakelm.infer.session import load_on_rank, open_ranks
from snakelm.serve.served import Options, Served

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLIENTS, REQUESTS = 16, 32
PROMPT_TOKENS, NEW_TOKENS = (8, 160), (16, 112)  # their ranges
ALONE_TOKENS, HISTORY_TOKENS, CHECKED_TOKENS = 128, 1000, 4
OURS, PEER, OFFLINE = "snakelm serve", "llama.cpp's server", "snakelm, offline batch"

Ask = tuple[str, int]  # a user's message, and how many tokens to write


@dataclass(frozen=True)
class Task:
    text: list[list[int]]  # passages, as ids
    weights: str
    scale: float

    def asks(self, turn: int) -> list[Ask]:
        """Each turn has other texts, so that no prefix cache has seen them."""
        chance, decode = random.Random(0), find_model(MODEL).load_tokenizer().decode
        sizes = [
            [self.size(chance.randint(*r)) for r in (PROMPT_TOKENS, NEW_TOKENS)]
            for _ in range(REQUESTS)
        ]
        passages = self.text[turn * (REQUESTS + 3) :]
        asks = [(decode(ids[:n]), new) for ids, (n, new) in zip(passages, sizes, strict=False)]
        others = ((16, ALONE_TOKENS), (HISTORY_TOKENS - 64, 16), (HISTORY_TOKENS - 64, 16))
        pairs = zip(passages[REQUESTS:], others, strict=False)
        return asks + [(decode(ids[: self.size(n)]), self.size(new)) for ids, (n, new) in pairs]

    def size(self, tokens: int) -> int:
        return max(2, round(self.scale * tokens))


class Reply(NamedTuple):
    text: str
    first_seconds: float
    seconds: float


def chat(port: int, turns: Sequence[str], tokens: int) -> Reply:
    """Streamed and greedy. `turns` are the user's and the assistant's."""
    roles = itertools.cycle(("user", "assistant"))
    messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
    body = {"messages": messages, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    started, first, text, written = time.perf_counter(), None, "", 0
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/v1/chat/completions", orjson.dumps(body))
    for line in connection.getresponse():
        if line.startswith(b"data: {"):
            chunk = orjson.loads(line[6:])
            written = (chunk.get("usage") or {}).get("completion_tokens", written)
            if piece := "".join(c["delta"].get("content") or "" for c in chunk["choices"]):
                first, text = first or time.perf_counter(), text + piece
    connection.close()
    if written != tokens or first is None:
        raise RuntimeError(f"the server wrote {written} tokens, and {tokens} were asked for")
    return Reply(text, first - started, time.perf_counter() - started)


@contextmanager
def running(command: Sequence[Any]) -> Iterator[int]:
    """Its port, once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen([*map(str, command), "--port", str(port)], stdout=log, stderr=log)
        try:
            while server.poll() is None:
                with suppress(OSError):
                    (connection := HTTPConnection("127.0.0.1", port)).request("GET", "/health")
                    if connection.getresponse().status == 200:
                        break
                time.sleep(0.2)
            else:
                sys.exit(log.seek(0) or log.read())
            yield port
        finally:
            server.terminate()
            server.wait()


def server_turns(task: Task, command: Sequence[Any], is_ours: bool) -> Turns:
    with running(command) as port, ThreadPoolExecutor(CLIENTS) as clients:
        # Of unequal lengths, so that it also warms up each size of batch.
        warming = [([text[:80]], CHECKED_TOKENS + n) for n, (text, _) in enumerate(task.asks(0))]
        yield [r.text for r in clients.map(lambda ask: chat(port, *ask), warming[:CLIENTS])]
        for turn in itertools.count(1):
            *asks, alone, history, unseen = task.asks(turn)
            started = time.perf_counter()
            replies = list(clients.map(lambda ask: chat(port, ask[:1], ask[1]), asks))
            rate = sum(new for _, new in asks) / (time.perf_counter() - started)
            waits = np.percentile([reply.first_seconds for reply in replies], [50, 99])
            figures = {"rate": rate, "median": waits[0], "p99": waits[1]}
            if is_ours:
                one = chat(port, alone[:1], alone[1])
                figures["alone"] = (alone[1] - 1) / (one.seconds - one.first_seconds)
                answer = chat(port, history[:1], history[1]).text
                for key, (text, _) in (("cached", history), ("uncached", unseen)):
                    figures[key] = chat(port, [text, answer, "Go on."], 2).first_seconds
            yield figures


def offline_turns(task: Task) -> Turns:
    quantize = None if task.weights == "fp32" else task.weights
    settings = InferenceConfig(
        greedy=True, max_new_tokens=task.size(ALONE_TOKENS), quantize=quantize
    )
    served = Served(MODEL, settings, Options())
    processors, encode = served.processors(True, ignores_end=True), served.chatting.encode
    with open_ranks(settings, "cpu") as mesh:
        model = load_on_rank(served.found, settings, Workload(CLIENTS, 128, 64), mesh)
        decoder = Decoder(model, settings, processors)
        engine = Engine(model, Scheduler(8192, CLIENTS), uses_graph=True)

        def complete(asks: Sequence[Ask]) -> list[list[int]]:
            prefixes = [(processors.prompting.prefix(encode(text)), new) for text, new in asks]
            searches = [Sampling(*each, settings, processors) for each in prefixes]
            for _ in engine.run(searches, decoder.pruner):
                pass
            return [search.completion for search in searches]

        warming = [(text[:80], CHECKED_TOKENS + n) for n, (text, _) in enumerate(task.asks(0))]
        decoder.complete([encode("Hello.")])
        ends = served.chatting.end_ids  # which no server writes out
        starts = (ids[:CHECKED_TOKENS] for ids in complete(warming[:CLIENTS]))
        yield [
            served.chatting.decode([*itertools.takewhile(lambda t: t not in ends, ids)])
            for ids in starts
        ]
        for turn in itertools.count(1):
            *asks, alone, _, _ = task.asks(turn)
            started, decoder.timing = time.perf_counter(), Timing()
            rate = sum(map(len, complete(asks))) / (time.perf_counter() - started)
            decoder.complete([encode(alone[0])])
            yield {"rate": rate, "alone": decoder.timing.tokens / decoder.timing.decode_seconds}


def check(task: Task, name: str, texts: list[str], expected: list[str]) -> str | None:
    """Two ways of quantising need not agree on every token."""
    pairs = zip(texts, expected, strict=True)
    others = [(text, start) for text, start in pairs if not text.startswith(start)]
    allowed = len(texts) // 2 if name == PEER and task.weights != "fp32" else 0
    return f"answers begin otherwise than offline: {others}" if len(others) > allowed else None


def compare(task: Task, llama_server: Path, scratch: Path, rounds: int) -> bool:
    quantize = None if task.weights == "fp32" else task.weights
    convert(
        MODEL,
        file := scratch / f"{task.weights}.gguf",
        "gguf",
        dtype="fp32" if not quantize else None,
        quantize=quantize,
    )
    ours = [sys.executable, "-m", "snakelm", "serve", MODEL, "--no-key", "--device=cpu"]
    ours += [f"--quantize={quantize}"] if quantize else []
    peer = [llama_server, "--model", file, "--parallel", CLIENTS, "--ctx-size", 512 * CLIENTS]
    peer += ["--threads", harness.CORES, "--load-mode", "none", "--cache-ram", 0]
    contenders = [
        Contender(OFFLINE, partial(offline_turns, task)),
        Contender(OURS, partial(server_turns, task, ours, True)),
        Contender(PEER, partial(server_turns, task, peer, False), harness.OUR_ALLOCATOR),
    ]
    results = harness.race(contenders, rounds, partial(check, task))
    print(f"`{MODEL}` in {task.weights}: {REQUESTS} requests from {CLIENTS} clients.\n")
    harness.print_table(
        ["Engine", "Tokens/s", "First token, median s", "99th percentile"],
        (
            [
                name,
                each.spread("rate"),
                *(each.spread(k, ".2f") if name != OFFLINE else "" for k in ("median", "p99")),
            ]
            for name, each in results.items()
        ),
    )
    if len(results) < len(contenders):
        return False
    own, offline = results[OURS].median, results[OFFLINE].median
    goals = {
        "Tokens/s, of the offline batch's": (own("rate") / offline("rate"), 0.85),
        "Tokens/s, times llama.cpp's server": (own("rate") / results[PEER].median("rate"), 1.2),
        "One client, of `generate`'s speed": (own("alone") / offline("alone"), 0.9),
        "A second turn starts sooner by": (own("uncached") / own("cached"), 5),
    }
    harness.print_table(["Work", "Figure"], ([name, judged(*each)] for name, each in goals.items()))
    return True


def main() -> None:
    parser = harness.common_parser(__doc__)
    parser.add_argument("--weights", nargs="+", choices=["fp32", "int8"], default=["fp32", "int8"])
    parser.add_argument(
        "--llama-server", type=Path, default=Path(".venv-llama-server/bin/llama-server")
    )
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    options = parser.parse_args()
    harness.print_machine(options)
    corpus = demo_corpus(DataStore(options.data_dir), MODEL)
    text = windows_of(corpus, (options.rounds + 1) * (REQUESTS + 3), HISTORY_TOKENS).tolist()
    task = Task(text, "fp32", 0.05 if options.small else 1)
    with tempfile.TemporaryDirectory() as scratch:
        are_right = [
            compare(
                replace(task, weights=weights), options.llama_server, Path(scratch), options.rounds
            )
            for weights in options.weights
        ]
    sys.exit(not all(are_right))


if __name__ == "__main__":
    main()
