"""From a source to token files and training samples. Imports no torch."""
