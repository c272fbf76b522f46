"""The `measure` section: what training measures about itself."""

from snakelm.config.section import Section


class MeasureConfig(Section):
    probe: bool = True  # whether to time the bare model
