"""Other projects' checkpoint formats."""
