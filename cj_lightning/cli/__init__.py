"""The `cj-lightning` command."""

from cj_lightning.cli.commands import main

__all__ = ["main"]
