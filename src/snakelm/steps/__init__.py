"""The workflow's steps: each reads a run's settings, does one job and records it."""
