"""`data.clean`: which documents of a corpus to leave out."""
