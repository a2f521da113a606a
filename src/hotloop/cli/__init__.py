"""The `hotloop` command."""

from hotloop.cli.entry import main

__all__ = ["main"]
