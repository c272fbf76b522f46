from snakelm.config.paths import ResultsFolder
from snakelm.report.comparison import is_current

COMPARISON = ResultsFolder(RESULTS)


report: "../report/workflow.rst"


def comparison_if_due(wildcards):
    """A run that is yet to report will write it. Naming it would lock other workflows out."""
    return [COMPARISON.report] if all(path.exists() for path in listed_runs(wildcards)) else []


@checked
def refresh_comparison(wildcards):
    """The runs' metrics are no inputs: Snakemake would bring them up to date, by training."""
    if not is_current(COMPARISON):
        workflow.dag.forcefiles.add(str(COMPARISON.report))
    return []


def shown(path, category, what):
    """In `snakemake --report`."""
    return report(path, category=category, labels={"shows": what})


# metrics.json says that the run is complete. The step also brings the comparison up to date.
rule report:
    input:
        training_record,
        sweep_record,
        RUN / "gemm/profile.json",
        RUN / "generation/generation.json",
        prerequisites_of("report"),
    output:
        shown(RUN / "metrics.json", "Run {run}", "The figures, as JSON"),
        shown(RUN / "report.html", "Run {run}", "The report"),
        RUN / "metrics.parquet",
        RUN / "steps.parquet",
    log:
        RUN / "logs/latest/report.log",
    localrule: True
    conda:
        ENVIRONMENT
    shell:
        "launch report {wildcards.run} {log:q}"


rule comparison:
    input:
        refresh_comparison,
    output:
        shown(COMPARISON.report, "All runs", "The comparison"),
        shown(COMPARISON.metrics_table, "All runs", "The figures, as Parquet"),
    log:
        ".snakemake/snakelm/comparison.log",
    localrule: True
    conda:
        ENVIRONMENT
    resources:
        python=sys.executable,
    shell:
        "{resources.python:q} -m snakelm.report results 2>&1 | tee {log:q}"
