"""Other people's results, from config/published.yaml, with their MFU counted our way."""

from functools import cached_property

from pydantic import PositiveFloat, PositiveInt, model_validator

from snakelm.config import Precision
from snakelm.config.load import read_table
from snakelm.config.model import AnyModelConfig
from snakelm.config.section import Section, validate
from snakelm.hardware.mfu import Hardware, Peak, find_peak, utilisation
from snakelm.models import architecture_of
from snakelm.report.schema import Row, flatten
from snakelm.report.wording import scaled

PUBLISHED_KEYS = {"title": str, "run": str, "stated_mfu": float, "source": str, "note": str}


class Published(Section):
    name: str
    """The entry's key, which is not repeated inside it."""
    title: str
    """What the comparison calls it."""
    run: str | None = None
    """Your run of the same recipe."""
    model: AnyModelConfig
    """As in a run file, with `vocab_size`."""
    device: str
    """An entry of `config/devices.yaml`."""
    devices: PositiveInt
    """How many."""
    layout: str
    """As text, such as `DP 8`."""
    precision: Precision
    """Of the matmuls that really ran."""
    e2e_time: PositiveFloat | None = None
    """Seconds from start to end."""
    p_whole: PositiveFloat | None = None
    """Samples a second on all devices, with validation and checkpoints."""
    p_train: PositiveFloat | None = None
    """The same, without those."""
    p_core: PositiveFloat | None = None
    """The same, without fetching data either. This or `p_train` is required."""
    scores: dict[str, float] = {}
    """Such as `{rouge1: 40.5}`."""
    stated_mfu: PositiveFloat | None = None
    """The MFU by the source's own count, as a fraction."""
    source: str
    """Where the figures come from."""
    note: str | None = None
    """Anything else that a reader should know."""

    @model_validator(mode="after")
    def _check_that_it_can_be_counted(self) -> "Published":
        if self.model.vocab_size is None:
            raise ValueError("give model.vocab_size, which the count of FLOPs needs")
        if not (self.p_core or self.p_train):
            raise ValueError("give p_core or p_train, in samples a second on all devices together")
        return self

    @cached_property
    def peak(self) -> Peak | None:
        return find_peak(Hardware(self.device, self.precision, self.devices))

    def citation(self) -> str:
        peak = self.peak
        sentences = (
            self.source,
            self.note,
            peak and f"Peak {scaled(peak.flops_per_rank, 'FLOP/s')}, {peak.source}",
            self.run and f"The run {self.run} repeats it",
        )
        return " ".join(f"{sentence.rstrip('.')}." for sentence in sentences if sentence)

    def utilisations(self) -> tuple[float | None, float | None]:
        """By the exact count and by 6N; at p_core, or at p_train if that is all there is."""
        rate, peak, sizes = self.p_core or self.p_train, self.peak, architecture_of(self.model)
        if not (rate and peak):
            return None, None
        return (
            utilisation(sizes.flops_per_sample, rate, self.devices, peak),
            utilisation(sizes.flops_per_sample_6n, rate, self.devices, peak),
        )

    def row(self) -> Row:
        sizes, peak = architecture_of(self.model), self.peak
        mfu, mfu_6n = self.utilisations()
        rates = self.model_dump(include={"layout", "e2e_time", "p_whole", "p_train", "p_core"})
        return flatten(
            {
                "run": self.name,
                "mode": "published",
                "model": {
                    "family": self.model.family,
                    "parameters": sizes.parameters,
                    "active_parameters": sizes.active_parameters,
                    "flops_per_sample": sizes.flops_per_sample,
                    "flops_per_sample_6n": sizes.flops_per_sample_6n,
                },
                "device": {
                    "name": self.device,
                    "count": self.devices,
                    "precision": self.precision,
                    "peak_flops": peak and peak.flops_per_rank,
                    "peak_source": peak and peak.source,
                },
                "train": rates | {"mfu": mfu, "mfu_6n": mfu_6n, "scores": self.scores},
                "published": self.model_dump(include=set(PUBLISHED_KEYS)),
            }
        )


def read_published() -> list[Published]:
    return [
        validate(Published, entry | {"name": key}, "config/published.yaml", entry=key)
        for key, entry in read_table("published.yaml").items()
    ]
