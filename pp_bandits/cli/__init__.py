"""The `pp-bandits` command."""

from pp_bandits.cli import interrupt

__all__ = ["main"]


def main(argv: list[str] | None = None) -> int:
    """Run a command. The status is 0, or 2 for bad input. Ctrl-C ends the process with 130."""
    with interrupt.ends_the_process():
        from pp_bandits.cli import commands  # Takes seconds, during which Ctrl-C must work.

        return commands.run(argv)
