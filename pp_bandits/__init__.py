"""Bayesian bandits: any NumPyro model, inference method, rule and environment, in one loop."""

import importlib
from typing import TYPE_CHECKING

# Names are imported on first use, so that the command can answer Ctrl-C before JAX has loaded.
# A public name has a line here, and one below for type checkers.
_HOMES = {
    "compare": "analyse.compare",
    "estimate": "analyse.estimate",
    "fit": "analyse.fit",
    "Belief": "core.contracts",
    "Choice": "core.records",
    "Context": "core.records",
    "Environment": "core.contracts",
    "Observation": "core.records",
    "Policy": "core.contracts",
    "Problem": "core.records",
    "Round": "core.records",
    "Rule": "core.contracts",
    "HealthWarning": "core.errors",
    "Bayes": "decide.bayes",
    "Trial": "decide.trial",
    "Inference": "inference.base",
    "Sample": "inference.base",
    "Conjugate": "inference.conjugate",
    "Laplace": "inference.laplace",
    "NUTS": "inference.nuts",
    "Auto": "inference.auto",
    "EP": "inference.ep",
    "NestedLaplace": "inference.nested",
    "SVI": "inference.svi",
    "Variational": "inference.variational",
    "as_log": "io.logs",
    "load": "run.stored",
    "save": "io.netcdf",
    "Rows": "model.rows",
    "Target": "model.target",
    "Agent": "run.agent",
    "check": "run.check",
    "replay": "run.replay",
    "simulate": "run.simulate",
    "sweep": "run.sweep",
}
_MODULES = ("envs", "metrics", "models", "plots", "policies", "rules", "tables")
__all__ = sorted([*_HOMES, *_MODULES])

if TYPE_CHECKING:
    from pp_bandits import envs as envs
    from pp_bandits import metrics as metrics
    from pp_bandits import models as models
    from pp_bandits import plots as plots
    from pp_bandits import policies as policies
    from pp_bandits import rules as rules
    from pp_bandits import tables as tables
    from pp_bandits.analyse.compare import compare as compare
    from pp_bandits.analyse.estimate import estimate as estimate
    from pp_bandits.analyse.fit import fit as fit
    from pp_bandits.core.contracts import Belief as Belief
    from pp_bandits.core.contracts import Environment as Environment
    from pp_bandits.core.contracts import Policy as Policy
    from pp_bandits.core.contracts import Rule as Rule
    from pp_bandits.core.errors import HealthWarning as HealthWarning
    from pp_bandits.core.records import Choice as Choice
    from pp_bandits.core.records import Context as Context
    from pp_bandits.core.records import Observation as Observation
    from pp_bandits.core.records import Problem as Problem
    from pp_bandits.core.records import Round as Round
    from pp_bandits.decide.bayes import Bayes as Bayes
    from pp_bandits.decide.trial import Trial as Trial
    from pp_bandits.inference.auto import Auto as Auto
    from pp_bandits.inference.base import Inference as Inference
    from pp_bandits.inference.base import Sample as Sample
    from pp_bandits.inference.conjugate import Conjugate as Conjugate
    from pp_bandits.inference.ep import EP as EP
    from pp_bandits.inference.laplace import Laplace as Laplace
    from pp_bandits.inference.nested import NestedLaplace as NestedLaplace
    from pp_bandits.inference.nuts import NUTS as NUTS
    from pp_bandits.inference.svi import SVI as SVI
    from pp_bandits.inference.variational import Variational as Variational
    from pp_bandits.io.logs import as_log as as_log
    from pp_bandits.io.netcdf import save as save
    from pp_bandits.model.rows import Rows as Rows
    from pp_bandits.model.target import Target as Target
    from pp_bandits.run.agent import Agent as Agent
    from pp_bandits.run.check import check as check
    from pp_bandits.run.replay import replay as replay
    from pp_bandits.run.simulate import simulate as simulate
    from pp_bandits.run.stored import load as load
    from pp_bandits.run.sweep import sweep as sweep
else:

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
