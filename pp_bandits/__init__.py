"""Bayesian bandits: any NumPyro model, inference method, rule and environment, in one loop."""

from pp_bandits import envs, models, policies, rules
from pp_bandits.contracts import Belief, Choice, Environment, Observation, Policy, Problem, Round, Rule
from pp_bandits.errors import HealthWarning
from pp_bandits.inference.base import Inference
from pp_bandits.inference.conjugate import Conjugate
from pp_bandits.inference.laplace import Laplace
from pp_bandits.inference.nuts import NUTS
from pp_bandits.policies.bayes import Bayes
from pp_bandits.runners.simulate import simulate
