# Both steps time themselves, so they take all cores and nothing runs beside them.


rule gemm_profile:
    input:
        RUN / "model",
    output:
        RUN / "gemm/profile.json",
    log:
        RUN / "logs/gemm_profile.log",
    conda:
        ENVIRONMENT
    threads: workflow.cores
    params:
        settings=settings_of("gemm_profile"),
    shell:
        "snakelm step gemm_profile results/{wildcards.run}/config.yaml 2>&1 | tee {log:q}"


rule inference:
    input:
        RUN / "model",
        RUN / "gemm/profile.json",
    output:
        RUN / "generation/generation.json",
    log:
        RUN / "logs/inference.log",
    conda:
        ENVIRONMENT
    threads: workflow.cores
    params:
        settings=settings_of("inference"),
    shell:
        "snakelm step inference results/{wildcards.run}/config.yaml 2>&1 | tee {log:q}"
