"""Review decisions: reading, merging and applying them."""
