"""config/config.yaml: the settings of a working folder, as opposed to those of one run."""

from pathlib import Path
from typing import Annotated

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


def load_project() -> ProjectConfig:
    values = read_yaml(PROJECT_FILE) if PROJECT_FILE.exists() else {}
    return validate(ProjectConfig, values, PROJECT_FILE)
