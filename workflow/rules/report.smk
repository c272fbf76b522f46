# metrics.json is written last: it says that the run is complete.


rule report:
    input:
        training_record,
        RUN / "gemm/profile.json",
        RUN / "generation/generation.json",
        prerequisites_of("report"),
    output:
        RUN / "metrics.json",
        RUN / "report.html",
    log:
        RUN / "logs/latest/report.log",
    localrule: True
    conda:
        ENVIRONMENT
    shell:
        "launch report {wildcards.run} {log:q}"
