"""Bayesian bandits: any NumPyro model, inference method, rule and environment, in one loop."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from pp_bandits import envs, metrics, models, policies, rules, tables
from pp_bandits.analyse.compare import compare
from pp_bandits.analyse.fit import fit
from pp_bandits.core.contracts import (
    Belief,
    Choice,
    Environment,
    Observation,
    Policy,
    Problem,
    Round,
    Rule,
)
from pp_bandits.core.errors import HealthWarning
from pp_bandits.decide.bayes import Bayes
from pp_bandits.inference.base import Inference, Sample
from pp_bandits.inference.conjugate import Conjugate
from pp_bandits.inference.laplace import Laplace
from pp_bandits.inference.nuts import NUTS
from pp_bandits.io.logs import as_log
from pp_bandits.io.netcdf import load, save
from pp_bandits.model.rows import Rows
from pp_bandits.model.target import Target
from pp_bandits.run.agent import Agent
from pp_bandits.run.check import check
from pp_bandits.run.replay import replay
from pp_bandits.run.simulate import simulate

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
