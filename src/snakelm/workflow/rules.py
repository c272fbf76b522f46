"""What the rules declare: the registry of steps in Snakemake's terms, and the hooks around them."""

import re
import shlex
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from snakelm.config.paths import RESULTS, ResultsFolder, run_folder, shipped_project
from snakelm.core.errors import UserError
from snakelm.core.redaction import Redactor
from snakelm.report.comparison import is_current
from snakelm.steps.registry import RUN, Step, steps_with_rules
from snakelm.workflow.messages import CONSOLE_VARIABLE
from snakelm.workflow.project import Project
from snakelm.workflow.quiet import Quiet
from snakelm.workflow.refusals import checked
from snakelm.workflow.slurm.request import RESOURCES
from snakelm.workflow.stale import StaleMarker

COMPARISON = ResultsFolder(RESULTS)


class Rules:
    """`workflow` is Snakemake's. `steps` has what the rule of each step declares, by its name."""

    @checked
    def __init__(self, workflow: Any) -> None:
        given = workflow.config_settings
        self.workflow = workflow
        self.project = Project(given.config, workflow.is_main_process, given.configfiles)
        self.quiet = Quiet(workflow, Redactor(self.project.site.runtime.variables))
        self.stale = StaleMarker()
        self.steps = {name: StepRule(step, self) for name, step in steps_with_rules().items()}
        workflow.localrules(*(k for k, rule in self.steps.items() if not rule.step.is_submitted))
        self._handle("onstart", self.start)
        self._handle("onsuccess", partial(self.stop, succeeded=True))
        self._handle("onerror", partial(self.stop, succeeded=False))

    def _handle(self, event: str, ours: Callable[[], None]) -> None:
        """Snakemake keeps one handler for each. A Snakefile's own must follow ours, not oust it."""
        register = getattr(self.workflow, event)

        def register_after_ours(theirs: Callable[[Any], None]) -> None:
            def both(log: Any) -> None:
                ours()
                theirs(log)

            register(both)

        register(lambda log: ours())
        setattr(self.workflow, event, register_after_ours)

    @property
    def shell_prefix(self) -> str:
        """The commands that rules call. Snakemake formats it, so its braces are doubled."""
        launch = shlex.join([sys.executable, "-m", "snakelm", "launch", self.project.place])
        scripts = shlex.join([sys.executable, str(shipped_project() / "workflow/scripts")])
        functions = {
            "launch": f'exec {launch} "$@"',
            "on_host": f'{scripts}/"$@"',
            "logged": f'if [[ -v {CONSOLE_VARIABLE} ]]; then cat >"$1"; else tee "$1"; fi',
        }
        defined = (f"{name}() {{{{ {body}; }}}}; " for name, body in functions.items())
        return "".join(["set -euo pipefail; ", *defined])

    @checked
    def run_name(self, wildcards: Any) -> str:
        """For a step that runs share, one of them."""
        return wildcards.get("run") or self.project.runs.sharing(wildcards.key)

    @checked
    def listed_runs(self, wildcards: Any) -> list[Path]:
        return [run_folder(name).metrics for name in self.project.listed_runs()]

    def comparison_if_due(self, wildcards: Any) -> list[Path]:
        """A run that is yet to report will write it. Naming it would lock other workflows out."""
        are_reported = all(path.exists() for path in self.listed_runs(wildcards))
        return [COMPARISON.report] if are_reported else []

    @checked
    def comparison_inputs(self, wildcards: Any) -> list[Path]:
        """The runs' metrics are no inputs: Snakemake would bring them up to date, by training."""
        return self.stale.input_if(not is_current(COMPARISON))

    @checked
    def report_inputs(self, wildcards: Any) -> list[Path]:
        """The run's own results, or else its twin's, or none where the real run is elsewhere."""
        name, rehearsals = wildcards.run, self.project.rehearsals
        self._check_executor()
        marker = self.stale.input_if(rehearsals.is_due(name))
        if rehearsals.mode(name) == "real":
            return [*self.steps["report"].inputs(wildcards), *marker]
        return [*rehearsals.report_inputs(name), *marker]

    def report_step(self, wildcards: Any) -> str:
        return self.project.rehearsals.report_step(wildcards.run)

    @checked
    def point_inputs(self, wildcards: Any) -> list[Path]:
        """None for a point that has been measured as it is now described."""
        project, name = self.project, wildcards.run
        if not project.sweeps.is_due(name, wildcards.point):
            return []
        step = self.steps["sweep_point"].step
        inputs = list(step.inputs(project.runs.job(step, name)))
        if not project.is_main:
            return inputs
        return [*inputs, *project.runtime.prerequisites(), *self.stale.input_if(True)]

    @checked
    def point_records(self, wildcards: Any) -> list[Path]:
        targets = self.workflow.dag.targetfiles
        outcomes, is_stale = self.project.sweeps.table_inputs(wildcards.run, targets)
        return [*outcomes, *self.stale.input_if(is_stale)]

    @checked
    def start(self) -> None:
        self._check_executor()
        self.stale.backdate()
        jobs = list(self.workflow.dag.needrun_jobs())
        steps = [job for job in jobs if job.name in self.steps.keys() - {"sweep_point"}]
        self.project.start(
            [(job.name, self.run_name(job.wildcards)) for job in steps],
            {str(path) for job in jobs for path in job.output},
            [(job.wildcards.run, job.wildcards.point) for job in jobs if job.name == "sweep_point"],
        )
        self.quiet.start(self._run_of)

    def _run_of(self, job: Any) -> str:
        """A user's rule may have a wildcard `key` that means something else."""
        is_ours = job.name in self.steps
        return self.run_name(job.wildcards) if is_ours else job.wildcards.get("run", "")

    def stop(self, succeeded: bool) -> None:
        self.quiet.stop()
        self.project.stop(succeeded)

    def _check_executor(self) -> None:
        if self.workflow.non_local_exec and not self.project.config.cluster:
            raise UserError(
                "to use a cluster, give --profile slurm-dcu or slurm-gpu, and no --configfile"
            )


class StepRule:
    """A step, as the directives of its rule."""

    def __init__(self, step: Step, rules: Rules) -> None:
        self.step, self._rules, self._project = step, rules, rules.project

    @checked
    def inputs(self, wildcards: Any) -> list[Path]:
        step, project, name = self.step, self._project, self._rules.run_name(wildcards)
        output, dag = Path(self.outputs[0].format(**wildcards)), self._rules.workflow.dag
        is_forced = str(output) in dag.forcefiles or step.name in map(str, dag.forcerules)
        job = project.runs.job(step, name, wildcards.get("key", ""), is_forced)
        is_stale = output.exists() and step.is_outdated(job)
        waited_for = project.prerequisites(step, name, output)
        return [*step.inputs(job), *waited_for, *self._rules.stale.input_if(is_stale)]

    @property
    def outputs(self) -> list[str]:
        root = self._project.store.root if self.step.is_shared else Path()
        return [str(root / output) for output in self.step.outputs]

    @property
    def log(self) -> Path:
        """Of the latest attempt, since Snakemake empties it."""
        if not self.step.is_shared:
            return RUN.root / "logs/latest" / f"{self.step.name}.log"
        title = "-".join([self.step.name, *re.findall(r"\{\w+\}", str(self.step.outputs[0]))])
        return self._project.store.root / "logs" / f"{title}.log"

    @property
    def threads(self) -> int | Callable[[Any], int]:
        """A Slurm job has cores of its own."""
        cores = 1 if self._project.config.cluster else self._rules.workflow.cores
        most, spares = (
            int(min(self.step.resources.threads, cores)),
            self.step.resources.spares_a_core,
        )
        if spares is None or most == 1:
            return most

        @checked
        def of_run(wildcards: Any) -> int:
            return most - spares(self._project.runs[self._rules.run_name(wildcards)])

        return of_run

    @property
    def resources(self) -> dict[str, Any]:
        """The run of a shared step is one of them, since it does not matter which run asks."""
        resources: dict[str, Any] = {"for_run": self._rules.run_name} if self.step.is_shared else {}
        if self._project.place == "submit-host" and self.step.is_submitted:
            resources |= {"tasks_per_gpu": 0} | {
                key: self._slurm_resource(key) for key in RESOURCES
            }
        return resources

    def _slurm_resource(self, key: str) -> Callable[[Any], Any]:
        @checked
        def value(wildcards: Any) -> Any:
            name, point = self._rules.run_name(wildcards), wildcards.get("point")
            if point:
                return self._project.sweeps.request(name, point).resources()[key]
            return self._project.request(self.step.name, name).resources()[key]

        return value
