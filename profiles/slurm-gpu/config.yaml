# Slurm, with GPUs. Partitions, images and folders are set in config/site.yaml.
executor: slurm
configfile: cluster.yaml # a `config:` block would be lost when the user gives --config
jobs: 32
keep-going: true # one run's failure holds up no other
latency-wait: 60
# sacct needs accounting, and shows a requeued job late.
slurm-status-command: squeue
slurm-init-seconds-before-status-checks: 5
seconds-between-status-checks: 5
slurm-pass-command-as-script: true # else a shell would expand what is in a path
