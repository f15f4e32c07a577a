"""Review decisions as evidence. docs/estimate.md explains the method."""
