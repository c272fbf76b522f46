# The harness runs beside Snakemake, before and after the job in which the model answers.


rule download_evaluation:
    input:
        steps["download_evaluation"].inputs,
    output:
        steps["download_evaluation"].outputs,
    log:
        steps["download_evaluation"].log,
    conda:
        ENVIRONMENT
    threads: steps["download_evaluation"].threads
    resources:
        **steps["download_evaluation"].resources,
    shell:
        "launch download_evaluation {resources.for_run} {log:q}"


rule evaluate:
    input:
        steps["evaluate"].inputs,
    output:
        steps["evaluate"].outputs,
    log:
        steps["evaluate"].log,
    conda:
        ENVIRONMENT
    threads: steps["evaluate"].threads
    resources:
        **steps["evaluate"].resources,
    shell:
        "launch evaluate {wildcards.run} {log:q}"


rule score_tasks:
    input:
        steps["score_tasks"].inputs,
    output:
        steps["score_tasks"].outputs,
    log:
        steps["score_tasks"].log,
    conda:
        ENVIRONMENT
    threads: steps["score_tasks"].threads
    resources:
        **steps["score_tasks"].resources,
    shell:
        "launch score_tasks {wildcards.run} {log:q}"
