# Downloads and token files, which runs share. A key stands for the settings behind the content.
# The run is a resource and no parameter, since it does not matter which one asks.


rule tokenizer:
    input:
        prerequisites_of("tokenizer"),
    output:
        DATA / "tokenizers/{key}/tokenizer_config.json",
    log:
        DATA / "logs/tokenizer-{key}.log",
    localrule: True
    conda:
        ENVIRONMENT
    resources:
        for_run=run_name,
    shell:
        "launch tokenizer {resources.for_run} {log:q}"


rule download:
    input:
        prerequisites_of("download"),
    output:
        DATA / "downloads/{key}/files.json",
    log:
        DATA / "logs/download-{key}.log",
    localrule: True
    conda:
        ENVIRONMENT
    resources:
        for_run=run_name,
    shell:
        "launch download {resources.for_run} {log:q} --entry {wildcards.key}"


rule decompress:
    input:
        lambda wildcards: store.downloaded(part_for(wildcards).data),
        prerequisites_of("decompress"),
    output:
        DATA / "corpora/{key}/files.json",
    log:
        DATA / "logs/decompress-{key}.log",
    conda:
        ENVIRONMENT
    resources:
        **resources_of("decompress"),
        for_run=run_name,
    shell:
        "launch decompress {resources.for_run} {log:q} --entry {wildcards.key}"


rule shard:
    input:
        tokenising_inputs,
        prerequisites_of("shard"),
    output:
        DATA / "tokens/{key}/shards/{shard}.json",
    log:
        DATA / "logs/shard-{key}-{shard}.log",
    wildcard_constraints:
        shard=SHARD_NAME,
    conda:
        ENVIRONMENT
    threads: min(4, ALL_CORES)
    resources:
        **resources_of("shard"),
        for_run=run_name,
    shell:
        "launch shard {resources.for_run} {log:q} --entry {wildcards.key} --shard {wildcards.shard}"


# It merges the shards and removes them, or else tokenises the corpus by itself.
rule preprocess:
    input:
        tokenising_inputs,
        shard_inputs,
        prerequisites_of("preprocess"),
    output:
        multiext(str(DATA / "tokens/{key}/text_document"), ".bin", ".idx"),
    log:
        DATA / "logs/preprocess-{key}.log",
    conda:
        ENVIRONMENT
    threads: min(16, ALL_CORES)
    resources:
        **resources_of("preprocess"),
        for_run=run_name,
    shell:
        "launch preprocess {resources.for_run} {log:q} --entry {wildcards.key}"
