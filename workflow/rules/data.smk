# What runs share, in the data store. A key stands for the settings behind the content.


rule tokenizer:
    input:
        steps["tokenizer"].inputs,
    output:
        steps["tokenizer"].outputs,
    log:
        steps["tokenizer"].log,
    conda:
        ENVIRONMENT
    threads: steps["tokenizer"].threads
    resources:
        **steps["tokenizer"].resources,
    shell:
        "launch tokenizer {resources.for_run} {log:q}"


rule vocabulary:
    input:
        steps["vocabulary"].inputs,
    output:
        steps["vocabulary"].outputs,
    log:
        steps["vocabulary"].log,
    conda:
        ENVIRONMENT
    threads: steps["vocabulary"].threads
    resources:
        **steps["vocabulary"].resources,
    shell:
        "launch vocabulary {resources.for_run} {log:q}"


rule download:
    input:
        steps["download"].inputs,
    output:
        steps["download"].outputs,
    log:
        steps["download"].log,
    conda:
        ENVIRONMENT
    threads: steps["download"].threads
    resources:
        **steps["download"].resources,
    shell:
        "launch download {resources.for_run} {log:q} --entry {wildcards.key}"


rule decompress:
    input:
        steps["decompress"].inputs,
    output:
        steps["decompress"].outputs,
    log:
        steps["decompress"].log,
    conda:
        ENVIRONMENT
    threads: steps["decompress"].threads
    resources:
        **steps["decompress"].resources,
    shell:
        "launch decompress {resources.for_run} {log:q} --entry {wildcards.key}"


rule clean_shard:
    input:
        steps["clean_shard"].inputs,
    output:
        steps["clean_shard"].outputs,
    log:
        steps["clean_shard"].log,
    wildcard_constraints:
        shard=SHARD_NAME,
    conda:
        ENVIRONMENT
    threads: steps["clean_shard"].threads
    resources:
        **steps["clean_shard"].resources,
    shell:
        "launch clean_shard {resources.for_run} {log:q} --entry {wildcards.key} --shard {wildcards.shard}"


rule clean_corpus:
    input:
        steps["clean_corpus"].inputs,
    output:
        steps["clean_corpus"].outputs,
    log:
        steps["clean_corpus"].log,
    conda:
        ENVIRONMENT
    threads: steps["clean_corpus"].threads
    resources:
        **steps["clean_corpus"].resources,
    shell:
        "launch clean_corpus {resources.for_run} {log:q} --entry {wildcards.key}"


rule shard:
    input:
        steps["shard"].inputs,
    output:
        steps["shard"].outputs,
    log:
        steps["shard"].log,
    wildcard_constraints:
        shard=SHARD_NAME,
    conda:
        ENVIRONMENT
    threads: steps["shard"].threads
    resources:
        **steps["shard"].resources,
    shell:
        "launch shard {resources.for_run} {log:q} --entry {wildcards.key} --shard {wildcards.shard}"


# It merges the shards and removes them, or else tokenises the corpus by itself.
rule preprocess:
    input:
        steps["preprocess"].inputs,
    output:
        steps["preprocess"].outputs,
    log:
        steps["preprocess"].log,
    conda:
        ENVIRONMENT
    threads: steps["preprocess"].threads
    resources:
        **steps["preprocess"].resources,
    shell:
        "launch preprocess {resources.for_run} {log:q} --entry {wildcards.key}"


rule download_weights:
    input:
        steps["download_weights"].inputs,
    output:
        steps["download_weights"].outputs,
    log:
        steps["download_weights"].log,
    conda:
        ENVIRONMENT
    threads: steps["download_weights"].threads
    resources:
        **steps["download_weights"].resources,
    shell:
        "launch download_weights {resources.for_run} {log:q}"


rule decompress_weights:
    input:
        steps["decompress_weights"].inputs,
    output:
        steps["decompress_weights"].outputs,
    log:
        steps["decompress_weights"].log,
    conda:
        ENVIRONMENT
    threads: steps["decompress_weights"].threads
    resources:
        **steps["decompress_weights"].resources,
    shell:
        "launch decompress_weights {resources.for_run} {log:q}"
