# A vocabulary that is trained on a corpus. The rule for any other tokenizer is in data.smk.


rule vocabulary:
    input:
        lambda wildcards: [store.decompressed(p.data) for p in runs[run_name(wildcards)].parts],
        prerequisites_of("vocabulary"),
    output:
        DATA / "vocabularies/{key}/tokenizer_config.json",
    log:
        DATA / "logs/vocabulary-{key}.log",
    conda:
        ENVIRONMENT
    threads: min(16, ALL_CORES)
    resources:
        **resources_of("vocabulary"),
        for_run=run_name,
    shell:
        "launch vocabulary {resources.for_run} {log:q}"
