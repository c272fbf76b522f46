"""Both steps time themselves, so they take all cores and nothing runs beside them."""


rule gemm_profile:
    input:
        config=ancient(RUN / "config.yaml"),
        model=RUN / "model",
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
        "{STEP} {rule} {input.config:q} 2>&1 | tee {log:q}"


rule inference:
    input:
        config=ancient(RUN / "config.yaml"),
        model=RUN / "model",
        profile=RUN / "gemm/profile.json",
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
        "{STEP} {rule} {input.config:q} 2>&1 | tee {log:q}"
