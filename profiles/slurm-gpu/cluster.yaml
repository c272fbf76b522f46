runs: null # the recipes in config/config.yaml
cluster: {gres: gpu}
