"""Users' tables as bandit problems and logs. docs/data.md gives the rules and the limits."""

from pp_bandits.envs.readers import read_labelled, read_log
from pp_bandits.io.tables.table import Format

__all__ = ["Format", "read_labelled", "read_log"]
