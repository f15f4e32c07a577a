"""Determines which dataset sample each row of a batch holds, without changing the user's loader."""
