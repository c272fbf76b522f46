# Downloads and token files, which runs share. A key stands for the settings behind the content.
# The run file is a resource and no parameter, since it does not matter which run asks.


rule tokenizer:
    output:
        DATA / "tokenizers/{key}/tokenizer.json",
    log:
        DATA / "logs/tokenizer-{key}.log",
    conda:
        ENVIRONMENT
    resources:
        run_file=sharing_run_file,
    shell:
        "snakelm step tokenizer {resources.run_file:q} 2>&1 | tee {log:q}"


rule download:
    output:
        DATA / "downloads/{key}/files.json",
    log:
        DATA / "logs/download-{key}.log",
    conda:
        ENVIRONMENT
    resources:
        run_file=sharing_run_file,
    shell:
        "snakelm step download {resources.run_file:q} 2>&1 | tee {log:q}"


rule decompress:
    input:
        lambda wildcards: store.downloaded(sharing_run(wildcards).data),
    output:
        DATA / "corpora/{key}/files.json",
    log:
        DATA / "logs/decompress-{key}.log",
    conda:
        ENVIRONMENT
    resources:
        run_file=sharing_run_file,
    shell:
        "snakelm step decompress {resources.run_file:q} 2>&1 | tee {log:q}"


rule preprocess:
    input:
        lambda wildcards: store.decompressed(sharing_run(wildcards).data),
        lambda wildcards: runs.tokenizer_file(runs.sharing(wildcards.key)),
    output:
        multiext(str(DATA / "tokens/{key}/text_document"), ".bin", ".idx"),
    log:
        DATA / "logs/preprocess-{key}.log",
    conda:
        ENVIRONMENT
    threads: 16
    resources:
        run_file=sharing_run_file,
    shell:
        "snakelm step preprocess {resources.run_file:q} 2>&1 | tee {log:q}"
