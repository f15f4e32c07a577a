"""Predictions that any framework saved, converted to the arguments of `audit`."""
