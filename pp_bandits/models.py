"""The built-in reward models, for `pb.Bayes` and `pb.fit`.

Each instance is a NumPyro function `model(x, arm, reward=None)`, where `x` is `[n, n_features]`,
and `arm` and `reward` are `[n]`. Give `x` a column of ones for an intercept. A regression with no
features has an intercept alone.
"""

from pp_bandits.model.builtin import BetaBernoulli, Hierarchical, Linear, Logistic, Normal, Ordinal

__all__ = ["BetaBernoulli", "Hierarchical", "Linear", "Logistic", "Normal", "Ordinal"]
