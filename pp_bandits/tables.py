"""Users' tables as bandit problems and logs. docs/files.md gives the rules and the limits."""

from pp_bandits.envs.readers import read_labelled, read_log, read_rewards
from pp_bandits.io.tables.table import Format

__all__ = ["Format", "read_labelled", "read_log", "read_rewards"]
