# Snakemake reads this profile by itself, and lets it override any other.
__use_yte__: true
__definitions__:
  - import os, sys
  - has_profile = "SNAKEMAKE_PROFILE" in os.environ or "--profile" in " ".join(sys.argv)

?if not has_profile: # a login node's cores must not limit a cluster's jobs
  cores: all
rerun-incomplete: true
# A new release of snakelm, or of an environment, is no reason to train again.
rerun-triggers: [mtime, params]
scheduler: greedy
