"""config/config.yaml: the settings of a working folder, as opposed to those of one run."""

from pathlib import Path

from snakelm.config.section import Section, read_yaml, validate

PROJECT_FILE = Path("config/config.yaml")


class TrackingConfig(Section):
    experiment: str = "snakelm"
    uri: str | None = None  # else MLFLOW_TRACKING_URI, else mlflow.db in the working folder


class ProjectConfig(Section):
    runs: list[str] = ["demo"]
    tracking: TrackingConfig = TrackingConfig()


def load_project() -> ProjectConfig:
    values = read_yaml(PROJECT_FILE) if PROJECT_FILE.exists() else {}
    return validate(ProjectConfig, values, PROJECT_FILE)
