"""Downloads and token files. Runs share them: a key stands for the settings behind the content."""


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
        "{STEP} {rule} {resources.run_file:q} 2>&1 | tee {log:q}"


use rule tokenizer as download with:
    output:
        DATA / "downloads/{key}/files.json",
    log:
        DATA / "logs/download-{key}.log",


use rule tokenizer as decompress with:
    input:
        lambda wildcards: store.downloaded(sharing_run(wildcards).data),
    output:
        DATA / "corpora/{key}/files.json",
    log:
        DATA / "logs/decompress-{key}.log",


use rule tokenizer as preprocess with:
    input:
        lambda wildcards: store.decompressed(sharing_run(wildcards).data),
        lambda wildcards: store.tokenizer(sharing_run(wildcards).tokenizer) / "tokenizer.json",
    output:
        multiext(str(DATA / "tokens/{key}/text_document"), ".bin", ".idx"),
    log:
        DATA / "logs/preprocess-{key}.log",
    threads: 16
