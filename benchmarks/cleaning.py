"""`dedup: near` on planted copies in English and Chinese, beside datatrove's MinHash.

    python benchmarks/cleaning.py [--megabytes 100 1000] [--rounds 3] [--small]

Words follow Zipf's law, and a third of the documents begin with one of a few boilerplates, so that
those which must stay are not all unrelated. "90% alike" is read in three ways: see `EDITS`. Both
contenders go from a JSONL file to the numbers of the documents to drop, on all cores, after their
imports and a warm-up. datatrove takes a minute, so it has one round. With --megabytes, ours alone
shows how time and memory grow.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean, median
from typing import Any

import harness
import numpy as np
import orjson
from harness import CORES, judged
from preprocess_scale import WATCHER

from snakelm.config.clean import CleanConfig
from snakelm.core.console import console
from snakelm.data.cleaning.corpus import Cleaning
from snakelm.data.markers import CorpusFile
from snakelm.data.store import DataStore
from snakelm.data.vocabulary import gpt2_files

ORIGINALS, COPIES = 3000, 400  # in a language; of each kind
LEAST_FOUND, MOST_LOST, LEAST_SPEED = 0.95, 0.001, 5
MOST_TIME, MOST_BYTES = 1.1, 400  # for a byte, against the smallest; for a further document
LOOSE = 0.3  # the lowest `similarity`
AS_COMMAND = """
import sys, pathlib
from snakelm.config.clean import CleanConfig
from snakelm.data.cleaning.corpus import Cleaning, CorpusFile
path = pathlib.Path(sys.argv[1])
Cleaning([CorpusFile(path, path.name)], CleanConfig(dedup="near")).write(path.with_suffix(""))
"""

Units = Sequence[str]  # English words, each after its space, or Chinese characters
Random = np.random.Generator


def evenly(size: int, random: Random) -> np.ndarray:
    """Each edit replaces 5 shingles. Rounding leaves the copy a little less alike than 0.9."""
    edits = int(np.ceil((size - 4) / 95))
    return np.linspace(0, size, edits + 2)[1:-1].astype(int)


def in_one_passage(size: int, random: Random) -> np.ndarray:
    return random.integers(size - size // 10) + np.arange(size // 10)


def anywhere(size: int, random: Random) -> np.ndarray:
    return random.choice(size, size // 10, replace=False)


# Which words a copy changes, and how many such copies must be found.
EDITS = {
    "Jaccard 0.9 of 5-grams": (evenly, LEAST_FOUND),
    "10% changed, in one passage": (in_one_passage, LEAST_FOUND),
    "10% changed, word by word": (anywhere, None),
}


def vocabularies(data_dir: Path) -> dict[str, np.ndarray]:
    """The most frequent words first, by datatrove's names of the languages."""
    entries = orjson.loads(gpt2_files(DataStore(data_dir))[0].read_bytes())
    english = [
        f" {w[1:]}" for w in entries if w[0] == "\u0120" and w[1:].isalpha() and w[1:].isascii()
    ]
    random = np.random.default_rng(0)
    codes = 0x4E00 + (5000 ** random.random((50_000, 3))).astype(int)
    sizes = random.choice([1, 2, 2, 2, 3], len(codes))
    chinese = ["".join(map(chr, each[:size])) for each, size in zip(codes, sizes, strict=True)]
    return {"eng": np.array(english, object), "cmn": np.array([*dict.fromkeys(chinese)], object)}


def draw(words: np.ndarray, count: int, random: Random) -> list[str]:
    return words[((len(words) + 1) ** random.random(count)).astype(int) - 1].tolist()


def documents(words: np.ndarray, random: Random) -> Iterator[str]:
    boilerplates = ["".join(draw(words, 60, random)) for _ in range(5)]
    while True:
        start = boilerplates[random.integers(5)] if random.random() < 1 / 3 else ""
        yield start + "".join(draw(words, 100 + int(random.lognormal(5, 0.8)), random))


def units(text: str) -> list[str]:
    return [f" {word}" for word in text.split()] if text.isascii() else list(text)


def jaccard(one: Units, other: Units) -> float:
    a, b = ({tuple(each[i : i + 5]) for i in range(len(each) - 4)} for each in (one, other))
    return len(a & b) / len(a | b)


def plant(path: Path, words: np.ndarray, originals: int, copies: int) -> list[float]:
    """The originals, and then the copies of each kind. Returns each kind's mean similarity."""
    random, similarities = np.random.default_rng(1), []
    texts = list(islice(documents(words, random), originals))
    others = units("".join(words[1000:]))
    for kind, (places, _) in enumerate(EDITS.values()):
        each = []
        for original in map(units, texts[kind * copies : (kind + 1) * copies]):
            copy = original.copy()
            for place in places(len(copy), random):
                copy[place] = others[random.integers(len(others))]
            texts.append("".join(copy))
            each.append(jaccard(original, copy))
        similarities.append(fmean(each))
    path.write_bytes(b"".join(orjson.dumps({"text": text}) + b"\n" for text in texts))
    return similarities


def run_ours(corpus: Path, folder: Path, **settings: float) -> set[int]:
    clean = CleanConfig(dedup="near", **settings)
    kept = Cleaning([CorpusFile(corpus, corpus.name)], clean, threads=CORES).write(folder)
    bits = np.unpackbits(np.frombuffer(kept.bits, np.uint8), bitorder="little")
    return set(np.flatnonzero(bits[: kept.cleaned.documents] == 0).tolist())


def peer_stage(stage: int, language: str, folder: Path, tasks: int, rank: int) -> None:
    from datatrove.pipeline.dedup import minhash
    from datatrove.pipeline.readers import JsonlReader

    source, signatures, buckets, dropped = (str(folder / name) for name in "isbd")
    if stage == 1:
        read = JsonlReader(source).run(None, rank, tasks)
        minhash.MinhashDedupSignature(signatures, language=language).run(read, rank, tasks)
    elif stage == 2:
        minhash.MinhashDedupBuckets(signatures, buckets).run(None, rank, tasks)
    else:
        minhash.MinhashDedupCluster(buckets, dropped).run(None, rank, tasks)


def run_peer(pool: Any, language: str, corpus: Path, folder: Path) -> set[int]:
    """Its three stages, at their defaults. A task takes whole files, so each core gets one."""
    lines = corpus.read_bytes().splitlines(keepends=True)
    (folder / "i").mkdir()
    for rank in range(CORES):
        (folder / "i" / f"{rank:05}.jsonl").write_bytes(b"".join(lines[rank::CORES]))
    for stage, tasks in enumerate([CORES, 14, 1], 1):
        pool.map(partial(peer_stage, stage, language, folder, tasks), range(tasks), 1)
    each = ((int(path.stem), np.fromfile(path, "<u4")) for path in folder.glob("d/*.remove"))
    return {rank + CORES * int(number) for rank, numbers in each for number in numbers}


def timed(run: Callable[[Path], set[int]], rounds: int) -> tuple[set[int], float]:
    seconds = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as scratch:
            started = time.perf_counter()
            dropped = run(Path(scratch))
            seconds.append(time.perf_counter() - started)
    return dropped, median(seconds)


def shares(dropped: set[int], originals: int, copies: int) -> list[float]:
    """Of the copies of each kind that were found, and of the rest that was lost.

    datatrove may keep the copy in place of its original.
    """
    planted = range(len(EDITS) * copies)
    found = [n in dropped or originals + n in dropped for n in planted]
    lost = sum(n in dropped for n in range(len(planted), originals))
    lost += sum(n in dropped and originals + n in dropped for n in planted)
    return [*np.reshape(found, (-1, copies)).mean(1), lost / originals]


def compare(language: str, words: np.ndarray, folder: Path, options: Any) -> None:
    from datatrove.utils.logging import logger

    counts = (ORIGINALS // 20, COPIES // 20) if options.small else (ORIGINALS, COPIES)
    corpus, warm_up = folder / f"{language}.jsonl", folder / "warm-up.jsonl"
    similarities = plant(corpus, words, *counts)
    plant(warm_up, words, 4 * len(EDITS) * CORES, 4)
    logger.remove()
    with multiprocessing.get_context("fork").Pool(CORES) as pool:
        timed(partial(run_peer, pool, language, warm_up), 1)
        peer, peer_seconds = timed(partial(run_peer, pool, language, corpus), 1)
    timed(partial(run_ours, warm_up), 1)
    ours, seconds = timed(partial(run_ours, corpus), options.rounds)
    loose, loose_seconds = timed(partial(run_ours, corpus, similarity=LOOSE), 1)
    *found, lost = zip(*(shares(each, *counts) for each in (ours, loose, peer)), strict=True)
    rows = [
        [f"{name} (Jaccard {similarity:.2f})", judged(own, goal, form=".1%")]
        + [f"{share:.1%}" for share in others]
        for (name, (_, goal)), similarity, (own, *others) in zip(
            EDITS.items(), similarities, found, strict=True
        )
    ]
    rows.append(["Others dropped", judged(lost[0], most=MOST_LOST, form=".2%")])
    rows[-1] += [f"{share:.2%}" for share in lost[1:]]
    megabytes, times = corpus.stat().st_size / 1e6, (seconds, loose_seconds, peer_seconds)
    rows.append(["MB/s", *(f"{megabytes / each:.1f}" for each in times)])
    rows.append(
        ["Times datatrove", judged(peer_seconds / seconds, LEAST_SPEED, form=".0f"), "", ""]
    )
    header = [f"{language}, {megabytes:.1f} MB", "snakelm", f"similarity: {LOOSE}", "datatrove"]
    harness.print_table(header, rows)


def scale(sizes: Sequence[int], languages: Sequence[np.ndarray], folder: Path) -> None:
    """Each corpus continues the one before. Every tenth document is a copy with one more word."""
    random, corpus, count, rows = np.random.default_rng(2), folder / "large.jsonl", 0, []
    sources, first = [documents(words, random) for words in languages], None
    for size in sorted(sizes):
        with corpus.open("ab") as stream:
            while stream.tell() < size * 10**6:
                texts = list(islice(sources[count // 10 % len(sources)], 9))
                stream.writelines(
                    orjson.dumps({"text": t}) + b"\n" for t in [*texts, f"a {texts[0]}"]
                )
                count += 10
        os.sync()
        command = [sys.executable, "-c", WATCHER, sys.executable, "-c", AS_COMMAND, corpus]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode or f"dropped {count // 10:,} (near duplicate)\n" not in done.stderr:
            sys.exit(f"{count // 10:,} copies were planted, but: {done.stderr}")
        (corpus.with_suffix("") / "cleaned.json").unlink()
        seconds, kilobytes = map(float, done.stdout.split())
        first = first or (seconds / size, 1024 * kilobytes, count)
        each = (1024 * kilobytes - first[1]) / max(1, count - first[2])
        rows.append([f"{size:,}", f"{count:,}", f"{seconds:.1f}", f"{kilobytes * 1024 / 1e6:.0f}"])
        rows[-1] += [judged(seconds / size / first[0], most=MOST_TIME)]
        rows[-1] += [judged(each, most=MOST_BYTES, form=".0f")]
    header = ["MB", "Documents", "Seconds", "Peak MB", "Time for a byte", "Bytes for a document"]
    harness.print_table(header, rows)


def main() -> None:
    parser = harness.common_parser(__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+")
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    options = parser.parse_args()
    harness.print_machine(options)
    console.quiet, languages = True, vocabularies(options.data_dir)
    with tempfile.TemporaryDirectory() as scratch:
        if options.megabytes:
            scale(options.megabytes, list(languages.values()), Path(scratch))
        else:
            for language, words in languages.items():
                compare(language, words, Path(scratch), options)


if __name__ == "__main__":
    main()
