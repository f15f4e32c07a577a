"""The probability that each label is wrong. docs/estimate.md explains the method."""
