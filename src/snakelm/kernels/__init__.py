"""Fused operations, each beside its plain reference."""

IGNORED_LABEL = -100  # a position without a loss
