"""Finding out in seconds whether a machine, or an allocation, can train."""
