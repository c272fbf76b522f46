"""What the workflow asks of the site's runtime."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from snakelm.config.site import SiteConfig


class Runtime:
    def __init__(self, site: SiteConfig) -> None:
        self.site = site

    def prerequisites(self) -> list[Path]:
        """The files that must be made before a step can start."""
        return []

    def prepare(self) -> None:
        """Make the prerequisites that are missing."""

    def check(self, *, on_cluster: bool = False) -> None:
        """Refuse a runtime that cannot work. A cluster's nodes may have what this host lacks."""

    def command(
        self,
        arguments: Sequence[str],
        *,
        devices: bool,
        visible: Iterable[Path],
        variables: Mapping[str, str],
    ) -> list[str]:
        """The argv of `python -m snakelm ARGUMENTS`, for the current working folder."""
        values = {**self.site.variables(), **self.site.runtime.variables, **variables}
        settings = ["env", *(f"{name}={value}" for name, value in values.items())]
        return [*(settings if values else []), sys.executable, "-m", "snakelm", *arguments]
