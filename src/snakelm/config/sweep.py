"""The `sweep` section: short jobs that show how a run scales."""

from snakelm.config.section import Section


class SweepConfig(Section):
    layouts: list[str] = []  # nodes x devices, as in 2x8
