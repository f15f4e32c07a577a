"""Fixed-width summaries of predictions, and their average over passes."""
