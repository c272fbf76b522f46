# The weights that a run starts from. Runs share them, as they do corpora.


rule download_weights:
    input:
        prerequisites_of("download_weights"),
    output:
        DATA / "weights/{key}/downloaded.json",
    log:
        DATA / "logs/download_weights-{key}.log",
    localrule: True
    conda:
        ENVIRONMENT
    resources:
        for_run=run_name,
    shell:
        "launch download_weights {resources.for_run} {log:q}"


rule decompress_weights:
    input:
        DATA / "weights/{key}/downloaded.json",
        prerequisites_of("decompress_weights"),
    output:
        DATA / "weights/{key}/unpacked.json",
    log:
        DATA / "logs/decompress_weights-{key}.log",
    conda:
        ENVIRONMENT
    resources:
        **resources_of("decompress_weights"),
        for_run=run_name,
    shell:
        "launch decompress_weights {resources.for_run} {log:q}"
