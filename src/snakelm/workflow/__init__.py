"""What the Snakefile needs to know of a working folder. Imports no torch."""
