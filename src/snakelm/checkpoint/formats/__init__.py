"""The checkpoint formats: for each, how to find and read it, and how to lay it out."""
