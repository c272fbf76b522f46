# metrics.json is written last: it says that the run is complete.


rule report:
    input:
        RUN / "trained.json",
        RUN / "gemm/profile.json",
        RUN / "generation/generation.json",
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
        "snakelm step report results/{wildcards.run}/config.yaml 2>&1 | tee {log:q}"
