"""Reports to the Trainer's metrics, loggers and files."""
