"""The built-in environments, which supply each round's context and rewards to `pb.simulate`."""

from pp_bandits.envs.dose import Dose
from pp_bandits.envs.iwpc import IWPC
from pp_bandits.envs.labelled import Labelled
from pp_bandits.envs.synthetic import Bernoulli, FromPrior, Gaussian

__all__ = ["IWPC", "Bernoulli", "Dose", "FromPrior", "Gaussian", "Labelled"]
