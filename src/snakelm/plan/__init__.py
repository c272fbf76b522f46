"""What a run will take, worked out beforehand: memory, time and disk. Imports no torch."""
