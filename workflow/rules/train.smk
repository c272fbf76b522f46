# checkpoints/ is no declared output, because Snakemake deletes those when a job fails.


rule pretrain:
    input:
        training_data,
    output:
        RUN / "trained.json",
    log:
        RUN / "logs/pretrain.log",
    conda:
        ENVIRONMENT
    threads: workflow.cores
    params:
        settings=settings_of("pretrain"),
    shell:
        "snakelm step pretrain results/{wildcards.run}/config.yaml 2>&1 | tee {log:q}"


rule convert:
    input:
        RUN / "trained.json",
    output:
        directory(RUN / "model"),
    log:
        RUN / "logs/convert.log",
    conda:
        ENVIRONMENT
    shell:
        "snakelm step convert results/{wildcards.run}/config.yaml 2>&1 | tee {log:q}"
