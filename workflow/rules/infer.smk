rule gemm_profile:
    input:
        RUN / "model",
        prerequisites_of("gemm_profile"),
    output:
        RUN / "gemm/profile.json",
    log:
        RUN / "logs/latest/gemm_profile.log",
    conda:
        ENVIRONMENT
    threads: ALL_CORES
    resources:
        **resources_of("gemm_profile"),
    shell:
        "launch gemm_profile {wildcards.run} {log:q}"


rule inference:
    input:
        RUN / "model",
        RUN / "gemm/profile.json",
        prerequisites_of("inference"),
    output:
        RUN / "generation/generation.json",
    log:
        RUN / "logs/latest/inference.log",
    conda:
        ENVIRONMENT
    threads: ALL_CORES
    resources:
        **resources_of("inference"),
    shell:
        "launch inference {wildcards.run} {log:q}"
