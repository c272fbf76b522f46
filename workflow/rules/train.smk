"""From a run file to a Hugging Face folder.

A step reads the resolved config.yaml, but only its `params` make it run again.
"""


rule configure:
    output:
        RUN / "config.yaml",
    log:
        RUN / "logs/configure.log",
    conda:
        ENVIRONMENT
    params:
        run_file=lambda wildcards: str(runs.file(wildcards.run)),
        settings=lambda wildcards: dump_run(runs[wildcards.run]),
    shell:
        "{STEP} {rule} {params.run_file:q} --out {RESULTS:q}/{wildcards.run} 2>&1 | tee {log:q}"


# checkpoints/ is no declared output, because Snakemake deletes those when a job fails.
rule pretrain:
    input:
        config=ancient(RUN / "config.yaml"),
        tokens=lambda wildcards: runs.token_files(wildcards.run),
        tokenizer=lambda wildcards: store.tokenizer(runs[wildcards.run].tokenizer) / "tokenizer.json",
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
        "{STEP} {rule} {input.config:q} 2>&1 | tee {log:q}"


rule convert:
    input:
        config=ancient(RUN / "config.yaml"),
        trained=RUN / "trained.json",
    output:
        directory(RUN / "model"),
    log:
        RUN / "logs/convert.log",
    conda:
        ENVIRONMENT
    shell:
        "{STEP} {rule} {input.config:q} 2>&1 | tee {log:q}"
