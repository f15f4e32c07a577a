"""Writing a corrected copy of an image directory or a table, for `cj-lightning apply`."""
