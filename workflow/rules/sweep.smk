# A sweep needs the token files alone, so RUN/sweep.json can be built without the long training.


wildcard_constraints:
    point=POINT_NAME,


rule sweep_point:
    input:
        point_inputs,
    output:
        RUN / "sweep/{point}/point.json",
    log:
        RUN / "sweep/{point}/logs/latest/sweep_point.log",
    conda:
        ENVIRONMENT
    threads: ALL_CORES
    resources:
        **resources_of("sweep_point"),
    shell:
        "launch sweep_point {wildcards.run}/sweep/{wildcards.point} {log:q}"


rule sweep:
    input:
        point_records,
        prerequisites_of("sweep"),
    output:
        RUN / "sweep.json",
    log:
        RUN / "logs/latest/sweep.log",
    localrule: True
    conda:
        ENVIRONMENT
    shell:
        "launch sweep {wildcards.run} {log:q}"
