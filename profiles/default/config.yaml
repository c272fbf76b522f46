# Snakemake reads this profile by itself, and lets it override any other.
__use_yte__: true
__definitions__:
  - import os, sys
  - has_profile = "SNAKEMAKE_PROFILE" in os.environ or "--profile" in " ".join(sys.argv)

?if not has_profile: # a login node's cores must not limit a cluster's jobs
  cores: all
rerun-incomplete: true
# A new release of snakelm is no reason to train again. Settings have a record of their own.
rerun-triggers: [mtime]
scheduler: greedy
