"""FasterTransformer's `gpt_gemm`: its arguments, its 11 shapes, and its file `gemm_config.in`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from snakelm.config import Precision
from snakelm.core.errors import UserError
from snakelm.hardware.device import DTYPES
from snakelm.hardware.gemm_profile import GemmProfile, GemmTiming
from snakelm.infer.gemm.shapes import Gemm, Shape, Workload
from snakelm.kernels.linear import method_numbers

DTYPE_CODES: tuple[Precision, ...] = ("fp32", "fp16", "bf16")
_HEADER = (
    "batch_size, seq_len, head_num, size_per_head dataType ### batchCount, n, m, k, algoId, "
    "customOption, tile, numSplitsK, swizzle, reductionScheme, workspaceSize, stages, exec_time"
)
_CUBLASLT_FIELDS = (-1,) * 7
_LAYERS = 24  # gpt_gemm is not told. The number only says whether the model fits in a cache
_GLM_130B = {"hidden": 12288, "vocabulary": 150528, "inner": 32768}


@dataclass(frozen=True)
class Problem:
    """What the file describes: a batch, on one tensor-parallel rank of a model."""

    workload: Workload
    heads: int
    head_size: int
    tensor_ranks: int
    gemms: Sequence[Gemm]  # a layer's, beginning with QKV, and then the logits
    layers: int  # on that rank, which a decoding step passes through

    @property
    def _of_a_step(self) -> list[Gemm]:
        return [each for each in self.gemms if each.side != "source"]

    def lines(self) -> list[tuple[int, Shape]]:
        """(sequence length, shape), in the order of the file."""
        layer = [each for each in self.gemms[:-1] if each.side != "target"]
        length, size = self.workload.longest_prompt, self.head_size
        count = self.workload.prompts * self.heads // self.tensor_ranks
        prompt = [each.shape(each.spread(self.workload.prompts * length)[0]) for each in layer]
        out = next(n for n, each in enumerate(layer) if each.name.endswith("attention.out"))
        prompt[out:out] = [
            Shape("attention.scores", length, size, length, count=count, batched=True),
            Shape("attention.values", length, length, size, count=count, batched=True),
        ]
        step = [each.shape(each.spread(self.workload.sequences)[0]) for each in self._of_a_step]
        return [(length, shape) for shape in prompt] + [(1, shape) for shape in step]

    def shapes(self) -> list[Shape]:
        return [shape for _, shape in self.lines()]

    def weight_bytes(self, dtype: Precision) -> int:
        """That the rank reads for each token."""
        (*layer, logits), itemsize = self._of_a_step, DTYPES[dtype].itemsize

        def in_the_mean_layer(gemm: Gemm) -> float:
            held = len(gemm.modules) / len(layer[0].modules) if gemm.modules else 1
            read = held * gemm.per_token / gemm.experts if gemm.experts else held
            return read * gemm.shape(1).weight_bytes(itemsize)

        in_layers = round(self.layers * sum(map(in_the_mean_layer, layer)))
        return in_layers + logits.shape(1).weight_bytes(itemsize)

    def timings(self, profile: GemmProfile) -> list[GemmTiming]:
        """The profile's entry for each line."""
        timed = {(each.name, each.m): each for each in profile.products}
        return [timed[shape.name, shape.m] for shape in self.shapes()]


def gpt_gemm_problem(
    batch: int, beam: int, length: int, heads: int, head_size: int, inner: int, vocab: int, tp: int
) -> Problem:
    for name, size in (("HEADS", heads), ("INTER", inner)):
        if size % tp:
            raise UserError(
                f"{name} ({size}) is not divisible by TP ({tp}). Give a TP that divides HEADS "
                "and INTER."
            )
    hidden, rows = heads * head_size, 8 * math.ceil(vocab / 8)
    gemms = [
        Gemm("attention.qkv", hidden, 3 * hidden // tp),
        Gemm("attention.out", hidden // tp, hidden, bias=tp == 1),
        Gemm("mlp.up", hidden, inner // tp),
        Gemm("mlp.down", inner // tp, hidden, bias=tp == 1),
        Gemm("logits", hidden, max(1, rows // tp), bias=False, last_position_only=True),
    ]
    # gpt_gemm counts the prompt once for each beam.
    return Problem(Workload(batch * beam, length, 2), heads, head_size, tp, gemms, _LAYERS)


def inner_size_notice(hidden: int, inner: int, vocab: int) -> str | None:
    """GLM-130B's published command has GPT-3's inner size."""
    if (hidden, vocab, inner) != (_GLM_130B["hidden"], _GLM_130B["vocabulary"], 4 * hidden):
        return None
    return (
        f"these are the sizes of GLM-130B, but its INTER is {_GLM_130B['inner']}, not {inner}. "
        f"The MLP is timed at a width that the model does not have. Give {_GLM_130B['inner']}, or "
        "let the workflow take the shapes from the model."
    )


def format_config(problem: Problem, profile: GemmProfile) -> str:
    numbers = method_numbers()
    lines, extrapolated = [], []
    timings = problem.timings(profile)
    for number, ((length, _), each) in enumerate(zip(problem.lines(), timings, strict=True)):
        fields = (
            *(problem.workload.sequences, length, problem.heads, problem.head_size),
            *(DTYPE_CODES.index(profile.dtype), "###", each.count, each.n, each.m, each.k),
            *(numbers.get(each.winner, -1), *_CUBLASLT_FIELDS),
            f"{each.milliseconds[each.winner]:.6f}",
        )
        lines.append(" ".join(map(str, fields)))
        if each.winner in each.extrapolated:
            extrapolated.append(str(number))
    # Readers skip the first line and count the fields of the others, so the mark goes there.
    mark = (
        f" (extrapolated from a slice: products {' '.join(extrapolated)})" if extrapolated else ""
    )
    return "".join(f"{line}\n" for line in [_HEADER + mark, *lines])


def describe_timings(timings: Sequence[GemmTiming]) -> str:
    """A table for the terminal."""

    def time(timing: GemmTiming, method: str) -> str:
        return f"{'~' if method in timing.extrapolated else ''}{timing.milliseconds[method]:.3f}"

    rows = [("no", "GEMM", "count", "m", "k", "n", "winner", "ms", "others")]
    for number, each in enumerate(timings):
        others = [f"{way} {time(each, way)}" for way in each.milliseconds if way != each.winner]
        sizes = str(each.count), str(each.m), str(each.k), str(each.n)
        best = each.winner, time(each, each.winner)
        rows.append((str(number), each.name, *sizes, *best, ", ".join(others)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map("{:{}{}}".format, row, "><>>>><><", widths)).rstrip() for row in rows]
    if any(each.extrapolated for each in timings):
        lines.append("~ extrapolated from a slice of the GEMM")
    return "\n".join(lines)
