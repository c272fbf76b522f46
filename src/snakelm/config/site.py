"""config/site.yaml: the machines that the steps run on, and the software that they run in."""

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from snakelm.config.nodes import NodeClass, Placement, SlurmName
from snakelm.config.section import Section, read_yaml, suggest, validate

SITE_FILE = Path("config/site.yaml")
VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class RuntimeConfig(Section):
    container: Literal["none", "docker", "apptainer"] = "none"
    image: str | None = None  # taken as it is: a SIF file or URI, or a Docker image's name
    build: Literal["cpu", "cuda", "dcu"] | None = None  # or built from containers/
    base: str | None = None  # what that build starts from
    python: str | None = None  # the vendor's interpreter, in the image or without one
    devices: Literal["auto", "dcu", "cuda", "none"] = "auto"  # what a container is given
    mounts: list[str] = []  # PATH, or HOST_PATH:PATH[:ro]
    modules: list[str] = []
    env_script: str | None = None  # sourced before Python starts, inside the image if there is one
    variables: dict[VariableName, str | int] = {}

    @model_validator(mode="after")
    def _check_image(self) -> "RuntimeConfig":
        if self.container == "none" and (self.image or self.build):
            raise ValueError("an image needs container: apptainer or container: docker")
        if self.container != "none" and (self.image is None) == (self.build is None):
            raise ValueError(f"container: {self.container} needs either image or build")
        return self


class Mirrors(Section):
    pypi: str | None = None
    hub: str | None = None


class Folders(Section):
    data: str = "data"
    results: str = "results"
    cache: str | None = None


class SiteConfig(Section):
    partition: SlurmName | None = None
    account: SlurmName | None = None
    qos: SlurmName | None = None
    nodes: dict[str, NodeClass] = {"cpu": NodeClass(), "default": NodeClass(count=4)}
    placement: Placement = Placement()
    stop_margin_minutes: PositiveFloat = 15.0
    doctor_from_nodes: PositiveInt = 4
    runtime: RuntimeConfig = RuntimeConfig()
    mirrors: Mirrors = Mirrors()
    folders: Folders = Folders()

    @model_validator(mode="after")
    def _check_placement(self) -> "SiteConfig":
        placement = self.placement
        for name in (placement.cpu_steps, placement.device_steps, *placement.runs.values()):
            if name not in self.nodes:
                raise ValueError(
                    f"placement: nodes has no class {name}. {suggest(name, self.nodes)}"
                )
        return self

    @property
    def data_folder(self) -> Path:
        return expand_path(os.environ.get("SNAKELM_DATA_DIR", self.folders.data))

    @property
    def cache_folder(self) -> Path:
        """Images, the workers' packages and, if `folders.cache` is set, other programs' caches."""
        return expand_path(self.folders.cache) if self.folders.cache else self.data_folder / "cache"

    def variables(self) -> dict[str, str]:
        """The environment that points other programs at the site's mirrors and cache."""
        variables = {"PIP_INDEX_URL": self.mirrors.pypi, "HF_ENDPOINT": self.mirrors.hub}
        if self.folders.cache:
            caches = {
                "XDG_CACHE_HOME": "other",
                "HF_HUB_CACHE": "hub",
                "PIP_CACHE_DIR": "pip",
                "APPTAINER_CACHEDIR": "apptainer",
            }
            variables |= {k: str(self.cache_folder.absolute() / v) for k, v in caches.items()}
        return {name: value for name, value in variables.items() if value}


def expand_path(text: str) -> Path:
    return Path(os.path.expandvars(text)).expanduser()


def load_site() -> SiteConfig:
    return validate(SiteConfig, read_yaml(SITE_FILE) if SITE_FILE.exists() else {}, SITE_FILE)
