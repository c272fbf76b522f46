# The runs that `snakemake all` builds. Each is a file in config/runs/.
runs: [demo]
# The same, under a Slurm profile. One whose files are not there yet is left out with a notice.
recipes: [gpt2, gpt2_345m, gpt2_13b, t5_small, glm_130b]

tracking:
  experiment: snakelm
  uri: null # null: MLFLOW_TRACKING_URI if it is set, else mlflow.db in this folder
