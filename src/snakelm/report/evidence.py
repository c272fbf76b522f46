"""A finished training's figures, as the findings and the answers weigh them."""

from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from snakelm.config import RunConfig
from snakelm.report.experts import EXPERT_SLOWNESS, rank_work, wait_spread
from snakelm.report.history import History, Setup
from snakelm.report.schema import DeviceMetrics, ExpertMetrics, ModelMetrics, TrainMetrics
from snakelm.report.wording import figure, percent

BAND = (0.2, 0.6)
BAND_WORDS = "the 20% to 60% expected of a decoder on one machine"
SLOW_RANK_FACTOR = 1.3  # over the ranks with the same work
SLOW_STAGE_FACTOR = 2.0  # over other stages, whose work differs in kind
SLOW_RANK_STEPS = 0.8  # the share of steps in which it must be that slow
FEWEST_STEPS_FOR_RANKS = 4
STEP_SPREAD = 0.3
CORE_WAIT_SHARE = 0.1
SHARING = "a shared machine"
MEASURE_ALONE = (
    "Measure again on a machine that runs nothing else: on a cluster, set `exclusive` in "
    "config/site.yaml."
)
_LOOP_PARTS = {
    "communication": "communication",
    "pipeline_idle": "the pipeline bubble",
    "optimizer": "the optimiser",
}


class SlowRank(NamedTuple):
    rank: int
    host: str
    seconds: float
    usual_seconds: float


def milliseconds(seconds: float) -> str:
    return f"{figure(1000 * seconds)} ms"


@dataclass(frozen=True)
class Evidence:
    run: RunConfig
    history: History
    model: ModelMetrics
    device: DeviceMetrics
    train: TrainMetrics
    experts: ExpertMetrics | None = None

    @property
    def setup(self) -> Setup:
        assert self.history.setup
        return self.history.setup

    @property
    def on_cpu(self) -> bool:
        return bool(self.setup.hardware.cpu_hosts)

    @property
    def is_below_band(self) -> bool:
        return self.train.mfu is not None and self.train.mfu < BAND[0]

    @property
    def band_words(self) -> str:
        """A maker's peak is above any ceiling, so what is low of a ceiling is low of that too."""
        if self.device.peak_measured:
            return f"{BAND[0]:.0%} of the measured ceiling"
        return BAND_WORDS

    @property
    def band_caveat(self) -> str:
        """Why the band may not be the right measure of this run, as sentences to append."""
        reasons = {
            "This model is an encoder-decoder.": self.run.model.has_encoder,
            "This model is a mixture of experts.": self.run.model.routed_experts,
            f"This run spans {self.device.hosts} machines.": self.device.hosts > 1,
        }
        return "".join(f" {reason}" for reason, applies in reasons.items() if applies)

    @property
    def is_unsteady(self) -> bool:
        """By more than changes in the experts' load may explain."""
        explained = EXPERT_SLOWNESS * wait_spread(self.history)
        return (self.train.step_spread or 0) - explained >= STEP_SPREAD

    @property
    def looks_shared(self) -> bool:
        return self.is_unsteady or (self.train.core_wait_share or 0) >= CORE_WAIT_SHARE

    @property
    def for_a_new_batch(self) -> str:
        """To append to a change of the global batch, which epochs cannot be resumed with."""
        return " (in a new run)" if self.run.train.epochs else ""

    def share(self, part: str) -> float:
        """Of a step's time, checkpoints aside. It is 0 if that part was not measured."""
        train = self.train
        assert train.p_train and train.p_core
        if train.step_parts is None:
            return 1 - train.p_train / train.p_core if part == "data" else 0.0
        return float(getattr(train.step_parts, part)) / self.step_seconds

    @property
    def step_seconds(self) -> float:
        assert self.train.p_train
        return self.setup.global_batch_size / self.train.p_train

    def spent(self, share: float) -> str:
        step = self.step_seconds
        return f"{milliseconds(share * step)} of a {milliseconds(step)} step ({percent(share)})"

    def slow_ranks(self) -> list[SlowRank]:
        """The slowest first. All ranks wait for them, so only their own work gives them away."""
        return self._lagging(rank_work(self.history))

    def overloaded_ranks(self) -> list[SlowRank]:
        """Those that only look slow, since their experts get more tokens."""
        slow = {each.rank for each in self.slow_ranks()}
        return [each for each in self._lagging(None) if each.rank not in slow]

    def _lagging(self, work: list[float] | None) -> list[SlowRank]:
        """A rank with more `work` than another may take that much longer. By default, its FLOPs."""
        ranks = self.history.ranks.get(self.setup)
        if not ranks or len(ranks.busy) < FEWEST_STEPS_FOR_RANKS or self.device.count == 1:
            return []
        seconds, flops = ranks.seconds(), ranks.basis["stage_flops"]
        width, found = len(seconds) // len(flops), []
        work = work or [flops[rank // width] for rank in range(len(seconds))]
        for rank, own in enumerate(seconds):
            if width > 1:
                first, factor = rank - rank % width, SLOW_RANK_FACTOR
                peers = range(first, first + width)
            else:
                factor, peers = SLOW_STAGE_FACTOR, range(len(seconds))
            usual = median(seconds[r] * max(1, work[rank] / work[r]) for r in peers if r != rank)
            slow_steps = sum(step[rank] > factor * usual for step in ranks.busy)
            if (
                slow_steps >= SLOW_RANK_STEPS * len(ranks.busy)
                and own - usual > self.step_seconds / 10
            ):
                found.append(SlowRank(rank, ranks.host(rank), own, usual))
        return sorted(found, key=lambda slow: slow.usual_seconds / slow.seconds)

    def cause(self) -> tuple[str, str] | None:
        """What holds the MFU down, and the evidence. None without a probe."""
        probe, mfu, rate = self.train.probe, self.train.mfu, self.train.p_core
        if not (probe and probe.mfu and mfu and rate):
            return None
        if self.device.peak_measured and self.looks_shared:
            return SHARING, (
                "Other work probably slowed the steps: the ceiling is a best moment, and training "
                f"a mean. {self.probe_words()}"
            )
        culprit = "the model" if probe.mfu < BAND[0] else "the loop"
        if culprit == "the model" and rate < probe.samples_per_second / 2:
            culprit = "both the model and the loop"
        return culprit, self.probe_words()

    @property
    def is_probe_left_out(self) -> bool:
        return self.train.probe is None and self.setup in self.history.probe_seconds

    @property
    def why_no_probe(self) -> str:
        if self.is_probe_left_out:
            return "The bare model's time is left out: training was faster than it would allow."
        return "The bare model was not timed: measure.probe does that."

    def probe_words(self) -> str:
        probe, parts, rate = self.train.probe, self.train.step_parts, self.train.p_core
        assert probe and rate
        worth = f", an MFU of {percent(probe.mfu)}" if probe.mfu else ""
        words = (
            f"The bare model takes {milliseconds(probe.forward_seconds)} for a micro-batch's "
            f"forward pass. At three such passes it would train {figure(probe.samples_per_second)} "
            f"samples/s{worth}. Training reached {figure(rate)}."
        )
        if parts is None:
            return words
        bare_seconds = self.setup.global_batch_size / probe.samples_per_second
        costs = {name: self.share(part) for part, name in _LOOP_PARTS.items()}
        beyond = "compute beyond those passes (backward, dropout, activation checkpointing)"
        costs[beyond] = (parts.compute - bare_seconds) / self.step_seconds
        name, cost = max(costs.items(), key=lambda item: item[1])
        if cost >= 0.05:
            words += f" The loop's largest cost is {name}, at {percent(cost)} of a step."
        return words
