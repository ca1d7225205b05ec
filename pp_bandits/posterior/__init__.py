"""Posteriors of a log, as ArviZ data, and how two of them differ."""
