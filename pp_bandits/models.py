"""The built-in reward models, for `pb.Bayes` and `pb.fit`.

Each instance is a NumPyro function `model(x, arm, reward=None)`, where `x` is `[n, n_features]`,
and `arm` and `reward` are `[n]`. None adds an intercept, so give `x` a column of ones.
"""

from pp_bandits.model.builtin import BetaBernoulli, Hierarchical, Linear, Logistic, Ordinal

__all__ = ["BetaBernoulli", "Hierarchical", "Linear", "Logistic", "Ordinal"]
