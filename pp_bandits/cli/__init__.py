"""The `pp-bandits` command."""

from pp_bandits.cli.commands import main

__all__ = ["main"]
