"""Bayesian bandits: any NumPyro model, inference method, rule and environment, in one loop."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from pp_bandits import envs, metrics, models, policies, rules, tables
from pp_bandits.contracts import (
    Belief,
    Choice,
    Environment,
    Observation,
    Policy,
    Problem,
    Round,
    Rule,
)
from pp_bandits.errors import HealthWarning
from pp_bandits.inference.base import Inference, Sample
from pp_bandits.inference.conjugate import Conjugate
from pp_bandits.inference.laplace import Laplace
from pp_bandits.inference.nuts import NUTS
from pp_bandits.inference.rows import Rows
from pp_bandits.inference.target import Target
from pp_bandits.logs import as_log
from pp_bandits.policies.bayes import Bayes
from pp_bandits.posterior.compare import compare
from pp_bandits.posterior.fit import fit
from pp_bandits.runners.agent import Agent
from pp_bandits.runners.check import check
from pp_bandits.runners.replay import replay
from pp_bandits.runners.simulate import simulate
from pp_bandits.storage import load, save

if TYPE_CHECKING:
    from pp_bandits import plots

__all__ = [
    "NUTS",
    "Agent",
    "Bayes",
    "Belief",
    "Choice",
    "Conjugate",
    "Environment",
    "HealthWarning",
    "Inference",
    "Laplace",
    "Observation",
    "Policy",
    "Problem",
    "Round",
    "Rows",
    "Rule",
    "Sample",
    "Target",
    "as_log",
    "check",
    "compare",
    "envs",
    "fit",
    "load",
    "metrics",
    "models",
    "plots",
    "policies",
    "replay",
    "rules",
    "save",
    "simulate",
    "tables",
]


def __getattr__(name: str) -> ModuleType:
    # A simulation needs no matplotlib, so it is imported on first use.
    if name == "plots":
        return importlib.import_module("pp_bandits.plots")
    raise AttributeError(f"module 'pp_bandits' has no attribute {name!r}")
