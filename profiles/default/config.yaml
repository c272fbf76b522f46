# Snakemake reads this profile by itself.
cores: all
rerun-incomplete: true
# A new release of snakelm, or of an environment, is no reason to train again.
rerun-triggers: [mtime, params]
scheduler: greedy
