# The runs that `snakemake all` builds. Each is a file in config/runs/.
runs: [demo]

tracking:
  experiment: snakelm
  uri: null # null: MLFLOW_TRACKING_URI if it is set, else mlflow.db in this folder
