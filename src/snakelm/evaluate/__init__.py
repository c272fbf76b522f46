"""How good a model is: its loss on texts, and its scores on tasks."""
