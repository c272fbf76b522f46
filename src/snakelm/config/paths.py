"""Where things lie."""

from dataclasses import dataclass
from pathlib import Path

STEPS = (
    "download",
    "decompress",
    "preprocess",
    "pretrain",
    "convert",
    "gemm_profile",
    "inference",
    "report",
)
# Earlier ones may have run long ago, for another run. Only some runs have anything to evaluate.
OWN_STEPS = (*STEPS[STEPS.index("pretrain") : -1], "evaluate", "score_tasks", "report")
ALL_STEPS = (*STEPS[: STEPS.index("pretrain")], *OWN_STEPS)
RESULTS = Path("results")
RUN_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
TWIN = "rehearsal"  # the folder of a run's small twin, inside the run's own


def shipped_project() -> Path:
    """The folder with the Snakefile and config/ that came with this installation."""
    package = Path(__file__).resolve().parents[1]
    in_wheel = package / "_project"
    return in_wheel if in_wheel.exists() else package.parents[1]


def own_or_shipped(name: str | Path) -> Path:
    """The working folder's file of this name if it has one, and else this installation's."""
    return Path(name).absolute() if Path(name).exists() else shipped_project() / name


@dataclass(frozen=True)
class RunFolder:
    """results/RUN, or the `--out` of `snakelm train`."""

    root: Path

    @property
    def name(self) -> str:
        return f"{self.twin_of.name}/{TWIN}" if self.twin_of else self.root.absolute().name

    @property
    def twin(self) -> "RunFolder":
        return RunFolder(self.root / TWIN)

    @property
    def twin_of(self) -> "RunFolder | None":
        """The real run's folder, if this is a twin's."""
        is_twin = self.root.absolute().match(f"results/*/{TWIN}")
        return RunFolder(self.root.parent) if is_twin else None

    @property
    def plan(self) -> Path:
        """What was predicted before the run was queued."""
        return self.root / "plan.json"

    @property
    def config(self) -> Path:
        """The settings that its results were made with."""
        return self.root / "config.yaml"

    @property
    def requested(self) -> Path:
        """What the steps read, since the run file may be edited while they wait."""
        return self.root / ".settings" / "run.yaml"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def doctor(self) -> Path:
        return self.root / "doctor.json"

    @property
    def trained(self) -> Path:
        return self.root / "trained.json"

    @property
    def model(self) -> Path:
        return self.root / "model"

    @property
    def gemm_profile(self) -> Path:
        return self.root / "gemm" / "profile.json"

    @property
    def generation(self) -> Path:
        return self.root / "generation" / "generation.json"

    @property
    def evaluation(self) -> Path:
        return self.root / "evaluation" / "evaluation.json"

    @property
    def task_scores(self) -> Path:
        return self.root / "evaluation" / "tasks.json"

    @property
    def metrics(self) -> Path:
        return self.root / "metrics.json"

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    @property
    def metrics_table(self) -> Path:
        return self.root / "metrics.parquet"

    @property
    def steps_table(self) -> Path:
        return self.root / "steps.parquet"

    @property
    def results(self) -> "ResultsFolder | None":
        """The results/ that it lies in, if it does."""
        return ResultsFolder(self.root.parent) if self.root.parent.name == "results" else None

    def log(self, step: str) -> Path:
        """Of all attempts."""
        return self.root / "logs" / f"{step}.log"

    def events(self, step: str) -> Path:
        return self.root / "events" / f"{step}.jsonl"


@dataclass(frozen=True)
class ResultsFolder:
    """results/, with the files that compare its runs."""

    root: Path

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    @property
    def metrics_table(self) -> Path:
        return self.root / "metrics.parquet"

    def reported_runs(self) -> list[RunFolder]:
        return [RunFolder(path.parent) for path in sorted(self.root.glob("*/metrics.json"))]


def run_folder(name: str) -> RunFolder:
    return RunFolder(RESULTS / name)
