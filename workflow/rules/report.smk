"""The report, and the way of every step's events into MLflow."""

from snakelm.report.summary import summarise
from snakelm.tracking.forward import Forwarder

forwarder = Forwarder(
    {runs.folder(name): store.events(runs[name]) for name in runs.wanted},
    project.tracking.experiment,
    project.tracking.uri,
)


rule report:
    input:
        config=ancient(RUN / "config.yaml"),
        trained=RUN / "trained.json",
        profile=RUN / "gemm/profile.json",
        generation=RUN / "generation/generation.json",
    output:
        RUN / "metrics.json",
        RUN / "report.html",
    log:
        RUN / "logs/report.log",
    conda:
        ENVIRONMENT
    params:
        settings=settings_of("report"),
    shell:
        "{STEP} {rule} {input.config:q} 2>&1 | tee {log:q}"


onstart:
    forwarder.start()


onsuccess:
    forwarder.stop()
    for folder in map(runs.folder, runs.wanted):
        if folder.metrics.exists():
            print(f"\n{summarise(folder)}\n", flush=True)


onerror:
    forwarder.stop()
