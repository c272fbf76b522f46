"""The `measure` section: what training measures about itself."""

from pydantic import NonNegativeInt

from snakelm.config.section import Section


class MeasureConfig(Section):
    probe: bool = True  # whether to time the bare model
    trace_steps: NonNegativeInt = 0  # to run under the profiler, after each attempt's warm-up
    trace_ranks: list[NonNegativeInt] = [0]
