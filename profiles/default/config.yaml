# Snakemake reads this profile by itself.
cores: all
rerun-incomplete: true
