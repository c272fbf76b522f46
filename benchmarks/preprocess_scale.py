"""`snakelm preprocess` beside tiktoken with GPT-2's tokenizer, and `tokenizers` with SmolLM2's.

    python benchmarks/preprocess_scale.py [--megabytes 100 300 1000] [--rounds 3] [--small]

The text follows Zipf's law over GPT-2's words, and one word in a hundred is a random compound,
so that a cache of words keeps meeting new ones. The peers get the same cores and only encode:
ours is timed as a whole command, with start-up, reading and writing. Further sizes show whether
time and memory grow as they should.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import median

import harness
import numpy as np
import orjson
import tiktoken
import tokenizers
from harness import CORES, judged
from huggingface_hub import hf_hub_download
from tiktoken.load import data_gym_to_mergeable_bpe_ranks
from tiktoken_ext.openai_public import r50k_pat_str

from snakelm.data.store import DataStore
from snakelm.data.tokens.indexed import TokenFile
from snakelm.data.vocabulary import gpt2_files

NEW_WORDS = 0.01
WORDS_AT_ONCE = 1 << 19
MARKS = [",", ".", ",", ".", "\n\n", "'s", "?", " \u2014", " 2024", " caf\u00e9", " \u4e2d\u6587"]
MOST_TIME, MOST_MEMORY = 1.1, 1.5  # for a byte, and at the peak, against the smallest input
DOCUMENTS_AT_ONCE = 2000
# A process inherits the peak of the one that starts it, so a small one stands between.
WATCHER = """
import os, subprocess, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(time.perf_counter() - started, usage.ru_maxrss)
sys.exit(bool(status))
"""


def write_corpus(path: Path, size: int, vocab: Path) -> None:
    random, entries = np.random.default_rng(size), orjson.loads(vocab.read_bytes())
    known = [f" {word[1:]}" for word in entries if word[0] == "\u0120" and word[1:].isalpha()]
    words = np.array([*MARKS[:4], *known[:200], *MARKS[4:], *known[200:]], object)
    endings = np.array([word for word in entries if word.isascii() and word.isalnum()], object)
    with path.open("wb") as stream:
        while stream.tell() < size:
            ranks = (len(words) + 1) ** random.random(WORDS_AT_ONCE)
            text = words[ranks.astype(int) - 1]
            new = np.flatnonzero(random.random(len(text)) < NEW_WORDS)
            text[new] = random.choice(words[300:], len(new)) + random.choice(endings, len(new))
            ends = np.cumsum(random.lognormal(6, 1, len(text) // 100).astype(int) + 1)
            for document in np.split(text, ends[ends < len(text)]):
                stream.write(orjson.dumps({"text": "".join(document.tolist())}) + b"\n")


@dataclass(frozen=True)
class Case:
    name: str
    flags: Sequence[str | Path]  # that choose our tokenizer
    peer: str
    encode: Callable[[list[str]], list[list[int]]]  # the peer's way
    end_id: int
    stride: int  # a slow peer gets only every so-manyth document
    goal: Callable[[float], float]  # our MB/s, from the peer's


def gpt2_case(data_dir: Path) -> Case:
    os.environ["TIKTOKEN_CACHE_DIR"] = ""
    vocab, merges = gpt2_files(DataStore(data_dir))
    ranks = data_gym_to_mergeable_bpe_ranks(str(merges), str(vocab))
    peer = tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})
    return Case(
        "GPT-2",
        ["--data-dir", data_dir],
        "tiktoken",
        lambda texts: peer.encode_ordinary_batch(texts, num_threads=CORES),
        end_id=len(ranks),
        stride=1,
        goal=lambda rate: min(110, 6 * rate),
    )


def smollm2_case() -> Case:
    file = hf_hub_download("HuggingFaceTB/SmolLM2-135M", "tokenizer.json")
    peer = tokenizers.Tokenizer.from_file(file)
    return Case(
        "SmolLM2",
        ["--tokenizer-model", file],
        "tokenizers",
        lambda texts: [row.ids for row in peer.encode_batch_fast(texts)],
        end_id=peer.token_to_id("<|endoftext|>"),
        stride=10,
        goal=lambda rate: 20 * rate,
    )


def run_ours(case: Case, corpus: Path) -> tuple[float, float]:
    """Seconds, and the peak of resident memory in MB."""
    command = [sys.executable, "-m", "snakelm", "preprocess", "--append-eod", "--input", corpus]
    command += ["--output-prefix", corpus.with_suffix(""), *case.flags]
    done = subprocess.run([sys.executable, "-c", WATCHER, *command], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    seconds, kilobytes = map(float, done.stdout.split())
    return seconds, kilobytes * 1024 / 1e6


def run_peer(case: Case, corpus: Path) -> float:
    """MB of JSONL a second, in the encoder alone. Its ids must be those that ours wrote."""
    ours, seconds, size = TokenFile(Path(f"{corpus.with_suffix('')}_text_document")), 0.0, 0
    with corpus.open("rb") as stream:
        if (documents := sum(1 for _ in stream)) != len(ours):
            sys.exit(f"{corpus.name} has {documents} documents, and ours {len(ours)}")
        stream.seek(0)
        lines = islice(enumerate(stream), 0, None, case.stride)
        while batch := dict(islice(lines, DOCUMENTS_AT_ONCE)):
            texts = [orjson.loads(line)["text"] for line in batch.values()]
            started = time.perf_counter()
            rows = case.encode(texts)
            seconds += time.perf_counter() - started
            size += sum(map(len, batch.values()))
            for number, row in zip(batch, rows, strict=True):
                if ours[number].tolist() != [*row, case.end_id]:
                    sys.exit(f"document {number} of {corpus.name} differs from {case.peer}'s")
    return size / 1e6 / seconds


def compare(case: Case, corpora: Sequence[Path], rounds: int) -> tuple[list[list[str]], bool]:
    """A row for each corpus, and whether the largest costs no more than it should."""
    one_line = corpora[0].with_name("line.jsonl")
    one_line.write_text('{"text": "Start-up alone."}\n')
    run_ours(case, one_line)  # Python compiles what it has not imported before
    runs: dict[Path, list[tuple[float, float]]] = {path: [] for path in (one_line, *corpora)}
    peer_rates = []
    for _ in range(rounds):
        for corpus, figures in runs.items():
            figures.append(run_ours(case, corpus))
        peer_rates.append(run_peer(case, corpora[0]))
    start_up, peer_rate = median(seconds for seconds, _ in runs[one_line]), median(peer_rates)
    rows, costs = [], []
    for corpus in corpora:
        times, peaks = zip(*runs[corpus], strict=True)
        size, seconds = corpus.stat().st_size / 1e6, median(times)
        costs.append((seconds / size, max(peaks)))
        rows.append(
            [
                case.name,
                f"{size:.0f}",
                f"{seconds:.2f} ({min(times):.2f}-{max(times):.2f})",
                f"{start_up:.2f}",
                judged(size / seconds, least=case.goal(peer_rate), form=".0f"),
                f"{case.peer}, {peer_rate:.1f}",
                judged(size / seconds / peer_rate, case.goal(peer_rate) / peer_rate, form=".1f"),
                f"{max(peaks):.0f}",
            ]
        )
    slower, larger = (last / first for first, last in zip(costs[0], costs[-1], strict=True))
    return rows, slower <= MOST_TIME and larger <= MOST_MEMORY


def main() -> None:
    parser = harness.common_parser(__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100])
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    options = parser.parse_args()
    harness.print_machine(options)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each start would compile the source
    cases = [gpt2_case(options.data_dir), smollm2_case()]
    sizes = [1] if options.small else sorted(options.megabytes)
    with tempfile.TemporaryDirectory() as scratch:
        corpora = [Path(scratch, f"{size}.jsonl") for size in sizes]
        for size, corpus in zip(sizes, corpora, strict=True):
            write_corpus(corpus, size * 10**6, gpt2_files(DataStore(options.data_dir))[0])
        os.sync()
        results = [compare(case, corpora, options.rounds) for case in cases]
    header = ["Tokenizer", "MB", "Seconds", "Of which start-up", "MB/s", "Peer, MB/s"]
    harness.print_table(
        [*header, "Times the peer", "Peak MB"], (row for rows, _ in results for row in rows)
    )
    if not all(scales for _, scales in results):
        sys.exit("The largest corpus takes more time for a byte, or more memory, than it should.")


if __name__ == "__main__":
    main()
