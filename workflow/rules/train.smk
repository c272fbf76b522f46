rule doctor:
    input:
        prerequisites_of("doctor"),
    output:
        RUN / "doctor.json",
    log:
        RUN / "logs/latest/doctor.log",
    conda:
        ENVIRONMENT
    threads: ALL_CORES
    resources:
        **resources_of("doctor"),
    shell:
        "launch doctor {wildcards.run} {log:q}"


# checkpoints/ is no declared output, because Snakemake deletes those when a job fails.
rule pretrain:
    input:
        training_inputs,
        prerequisites_of("pretrain"),
    output:
        RUN / "trained.json",
    log:
        RUN / "logs/latest/pretrain.log",
    conda:
        ENVIRONMENT
    threads: ALL_CORES
    resources:
        **resources_of("pretrain"),
    shell:
        "launch pretrain {wildcards.run} {log:q}"


rule convert:
    input:
        model_inputs,
        prerequisites_of("convert"),
    output:
        directory(RUN / "model"),
    log:
        RUN / "logs/latest/convert.log",
    conda:
        ENVIRONMENT
    resources:
        **resources_of("convert"),
    shell:
        "launch convert {wildcards.run} {log:q}"
