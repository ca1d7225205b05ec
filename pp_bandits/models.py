"""The built-in arm models."""

from pp_bandits.model.builtin import BetaBernoulli, Hierarchical, Linear, Logistic, Ordinal

__all__ = ["BetaBernoulli", "Hierarchical", "Linear", "Logistic", "Ordinal"]
