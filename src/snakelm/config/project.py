"""config/config.yaml: the settings of a working folder, as opposed to those of one run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from snakelm.config.section import Section, read_yaml, validate

PROJECT_FILE = Path("config/config.yaml")


class TrackingConfig(Section):
    experiment: str = "snakelm"
    uri: str | None = None  # else MLFLOW_TRACKING_URI, else mlflow.db in the working folder


class ClusterConfig(Section):
    gres: str  # what Slurm calls a device


class ProjectConfig(Section):
    runs: list[str] | None = ["demo"]  # None: the recipes, as far as their files are there
    recipes: list[str] = []
    cluster: ClusterConfig | None = None  # set by a Slurm profile
    # Start a run that is predicted not to fit. Snakemake's --config hands `true` over as text.
    ignore_plan: Annotated[bool, Field(strict=False)] = False
    rehearse: Annotated[bool, Field(strict=False)] = True  # false: devices are not counted first
    tracking: TrackingConfig = TrackingConfig()


def load_project(overrides: Mapping[str, Any] | None = None) -> ProjectConfig:
    """`overrides` are what Snakemake has from `--config` and `--configfile`."""
    values = read_yaml(PROJECT_FILE) if PROJECT_FILE.exists() else {}
    if not overrides:
        return validate(ProjectConfig, values, PROJECT_FILE)
    merged = dict(values)
    for key, value in overrides.items():
        is_section = isinstance(value, dict) and isinstance(values.get(key), dict)
        merged[key] = values[key] | value if is_section else value
    validate(ProjectConfig, {k: v for k, v in values.items() if k not in overrides}, PROJECT_FILE)
    return validate(ProjectConfig, merged, f"{PROJECT_FILE} or --config")
