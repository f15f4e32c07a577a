"""User input as validated probability rows, ids and class names."""
