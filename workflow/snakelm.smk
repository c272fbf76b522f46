# download -> decompress -> preprocess -> pretrain -> convert -> gemm_profile -> inference -> report
# A run that has anything to score is also evaluated, between pretrain and report.
# Project reads config/config.yaml itself: `configfile:` would let a repeated key pass.


include: "rules/common.smk"
include: "rules/runtime.smk"
include: "rules/data.smk"
include: "rules/train.smk"
include: "rules/sweep.smk"
include: "rules/infer.smk"
include: "rules/evaluate.smk"
include: "rules/report.smk"
